"""What a model predicts, and how a cohort's columns become its labels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from histovault.cohort import labels
from histovault.cohort.cohort import Cohort
from histovault.errors import InputError, listing

MOST_CLASSES = 500


@dataclass(frozen=True)
class Target:
    """One thing to predict.

    Attributes:
        name: Its column. A survival target is called `survival`.
        task: `binary`, `multiclass` or `survival`.
        classes: In the order of the outputs; of a binary target, the negative and then the positive.
        positive: The class that a high score stands for, or the value that marks an event.
        time: The column of a survival target's times.
        event: The column of its events.
    """

    name: str
    task: Literal["binary", "multiclass", "survival"]
    classes: tuple[str, ...] = ()
    positive: str | None = None
    time: str | None = None
    event: str | None = None

    @property
    def score_columns(self) -> tuple[str, ...]:
        """The name of each output: probabilities, or a log relative hazard."""
        if self.task == "multiclass":
            return tuple(f"P_{self.name}_{level}" for level in self.classes)
        return (f"P_{self.name}" if self.task == "binary" else f"risk_{self.name}",)

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The cohort columns that hold its labels."""
        return (str(self.time), str(self.event)) if self.task == "survival" else (self.name,)

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Each row's class number, or its time and event. What is not known is NaN."""
        if self.task == "survival":
            return labels.survival(table[self.time], table[self.event], self.positive, table).to_numpy(float)
        column = table[self.name]
        numbers = {level.casefold(): number for number, level in enumerate(self.classes)}
        codes = column.astype("str").str.casefold().map(numbers).astype(float)
        if self.task == "binary" and self.classes[0] == f"not {self.positive}":
            codes = codes.fillna(0).where(column.notna())
        if len(others := column[codes.isna() & column.notna()]):
            raise InputError(
                f"'{self.name}' has {listing(others.unique())}, and the model knows {listing(self.classes)}. "
                "Write the classes as it does, or leave these out with --missing VALUE."
            )
        return codes.to_numpy(float)


def class_target(cohort: Cohort, name: str, positive: str | None) -> Target:
    """The binary or multi-class target that a column holds."""
    column = cohort.column(name)
    kind = labels.kind_of(column)
    if kind == "numbers":
        raise InputError(
            f"'{column.name}' holds measurements, not classes. Add a column that cuts it into classes, "
            "or give survival times as --time COLUMN --event COLUMN."
        )
    if kind == "binary" or positive is not None:
        found = labels.binary(column, positive)
        return Target(str(column.name), "binary", found.classes, found.positive)
    classes = labels.classes(column).classes
    if len(classes) > min(MOST_CLASSES, column.count() / 2):
        raise InputError(
            f"'{column.name}' has {len(classes):,} classes among {column.count():,} patients. Name a column "
            f"with at most {MOST_CLASSES} classes and several patients in each."
        )
    return Target(str(column.name), "multiclass", classes)


def survival_target(cohort: Cohort, time: str, event: str, positive: str | None) -> Target:
    """The target of these times and events."""
    columns = (str(cohort.column(name).name) for name in (time, event))
    return Target("survival", "survival", (), positive, *columns)


def known(codes: np.ndarray) -> np.ndarray:
    """Which rows of `Target.encode` have a label."""
    return ~np.isnan(outcome(codes))


def outcome(codes: np.ndarray) -> np.ndarray:
    """The class, or whether the event happened."""
    return codes if codes.ndim == 1 else codes[:, 1]
