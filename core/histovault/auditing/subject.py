"""What is audited, whether it comes from a table or from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histovault.auditing.cases import read_only
from histovault.auditing.runner import Exhibit
from histovault.cohort.cohort import Cohort
from histovault.errors import InputError
from histovault.plugin.analysis import AuditSettings, Target
from histovault.stats.ranking import tiers

MOST_PATIENTS = 1_000_000


@dataclass(frozen=True)
class Truth:
    """A target's labels for every patient of a cohort: the class's index or the event, NaN where unknown."""

    name: str
    task: Any
    classes: tuple[str, ...]
    labels: np.ndarray
    times: np.ndarray | None
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Subject:
    """Targets with their scores, and what the audit of a model adds about them."""

    title: str
    cohort: Cohort
    targets: Sequence[Target]
    registered: bool = False
    external: bool = False
    findings: Sequence[dict[str, Any]] = ()
    exhibits: Sequence[Exhibit] = ()
    remarks: Sequence[str] = ()


def short_name(cohort: Cohort) -> str:
    """The names of a cohort's files, without their folders."""
    return " and ".join(Path(table).name for table in cohort.sources)


def scored_target(
    truth: Truth,
    scores: pd.DataFrame,
    folds: pd.Series | None,
    cohort: Cohort,
    settings: AuditSettings,
    unscored_because: pd.Series | None = None,
    comparable_folds: bool = False,
) -> Target:
    """The patients who have a label and scores, with the others as lost. Tables are by patient."""
    table = cohort.table.drop(columns=[*truth.columns, *scores.columns], errors="ignore")
    if len(table) > MOST_PATIENTS:
        raise InputError(
            f"An audit takes at most {MOST_PATIENTS:,} patients, not {len(table):,}. Audit a sample."
        )
    values = scores.reindex(table.index).to_numpy(float)
    labelled, scored = ~np.isnan(truth.labels), ~np.isnan(values).any(axis=1)
    kept = labelled & scored
    labels = truth.labels[kept].astype(np.int64 if truth.task == "multiclass" else bool)
    times = None if truth.times is None else read_only(truth.times[kept])
    if not (len(np.unique(labels)) > 1 if times is None else tiers(labels, times).any()):
        lacking = "two classes" if times is None else "an event that anyone outlived"
        raise InputError(
            f"The {kept.sum():,} patients of {cohort.source} with both a score and '{truth.name}' lack "
            f"{lacking}. Check the columns, and that the tables name the same patients."
        )
    because = pd.Series(np.where(labelled, "no score", "no label or score"), table.index, object)
    if unscored_because is not None:
        because = unscored_because.reindex(table.index).astype(object).fillna(because)
    names = dict(enumerate(truth.classes or ("censored", "event")))
    lost = table[~kept].assign(
        lost_because=because.mask(scored, "no label")[~kept],
        lost_label=pd.Series(truth.labels, table.index)[~kept].map(names),
    )
    return Target(
        name=truth.name,
        task=truth.task,
        scores=read_only(values[kept] if truth.task == "multiclass" else values[kept, 0]),
        labels=read_only(labels),
        classes=truth.classes,
        times=times,
        folds=None if folds is None else read_only(_fold_codes(folds.reindex(table.index)[kept])),
        comparable_folds=comparable_folds,
        covariates=table[kept],
        lost=lost,
        audit=settings,
    )


def _fold_codes(folds: pd.Series) -> np.ndarray:
    # Patients without a fold were scored by some other model, and so make a fold of their own.
    return pd.factorize(folds, sort=True, use_na_sentinel=False)[0]
