"""Cohort columns that an aggregator takes as inputs, such as organ or sex."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from histovault.cohort.columns import matching_columns
from histovault.errors import InputError, listing
from histovault.training.targets import known, outcome

if TYPE_CHECKING:
    from histovault.training.study import Study

USUAL_COLUMNS = {"sex": ("gender",)}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Covariate:
    """One input: its column, or None if its one level holds for everybody."""

    column: str | None
    levels: tuple[str, ...]

    def encode(self, table: pd.DataFrame | None, rows: int) -> np.ndarray:
        """Each row's level, or -1 where it is missing or new."""
        if self.column is None:
            return np.zeros(rows, int)
        if table is None or not (found := matching_columns(table.columns, self.column)):
            if len(self.levels) == 1:
                return np.zeros(rows, int)
            raise InputError(
                f"The model takes '{self.column}' ({listing(self.levels)}) as an input. "
                "Give a table with that column as --cohort."
            )
        values = table[found[0]].astype("str")
        codes = pd.Index([level.casefold() for level in self.levels]).get_indexer(values.str.casefold())
        if len(new := values[(codes < 0) & values.notna()]):
            logger.warning(
                "The model knows no %s %s, and scores without it.", self.column, listing(new.unique())
            )
        return codes


def choose_covariates(names: tuple[str, ...], given: Mapping[str, str], study: Study) -> dict[str, Covariate]:
    """Those of an aggregator's inputs that the cohort has, or the user gave, and that give no label away."""
    chosen = {}
    for name in names:
        wanted = [given[name]] if name in given else [name, *USUAL_COLUMNS.get(name, ())]
        found = [column for one in wanted for column in matching_columns(study.cohort.table.columns, one)]
        if found:
            values = study.cohort.column(found[0]).loc[study.patients]
            if any(found[0] in target.label_columns for target in study.targets) or _tells(values, study):
                logger.warning(
                    "'%s' gives the label away, so the model does not get it as an input.", found[0]
                )
            elif values.notna().any():
                chosen[name] = Covariate(found[0], tuple(sorted(values.dropna().unique())))
        elif name in given:
            logger.info("There is no column '%s', so that is every patient's %s.", given[name], name)
            chosen[name] = Covariate(None, (given[name],))
    return chosen


def _tells(values: pd.Series, study: Study) -> bool:
    """Whether a target and the covariate are one a function of the other, as the origin and the organ are."""
    for codes in study.labels:
        rows = known(codes) & values.notna().to_numpy()
        together = pd.crosstab(values.to_numpy()[rows], outcome(codes)[rows]).to_numpy() > 0
        if min(together.shape) > 1 and 1 in (together.sum(0).max(), together.sum(1).max()):
            return True
    return False
