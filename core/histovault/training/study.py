"""The patients that one or more models are trained on, their folds, and who was lost on the way."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from histovault.cohort import folds
from histovault.cohort.cohort import Cohort
from histovault.cohort.labels import uneven_loss
from histovault.errors import DamagedError, InputError, listing
from histovault.training.request import DEFAULT_FOLDS, TrainOptions
from histovault.training.targets import Target, known, outcome
from histovault_stores.bag import SlideRecord

FEWEST_TO_LEARN_FROM = 3
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Study:
    """The patients of one set of targets. Arrays have a row for each of `patients`.

    Attributes:
        cohort: Everybody who was asked for, the lost too.
        targets: What is predicted.
        patients: Those who take part.
        slides: For each of them, the records of the slides that have tiles.
        labels: For each target, as `Target.encode` gives them.
        twins: Equal for patients who share a slide.
        splits: The folds.
        scheme: How the folds came about, in words.
        lost: The reason for each patient who takes no part.
    """

    cohort: Cohort
    targets: tuple[Target, ...]
    patients: pd.Index
    slides: Sequence[Mapping[str, SlideRecord]]
    labels: Sequence[np.ndarray]
    twins: np.ndarray
    splits: folds.Splits
    scheme: str
    lost: pd.Series

    def within(self, members: pd.Index) -> Study:
        """These patients of the cohort, in the same folds."""
        rows = np.flatnonzero(self.patients.isin(members))
        return replace(
            self,
            cohort=self.cohort.subset(members),
            patients=self.patients[rows],
            slides=[self.slides[row] for row in rows.tolist()],
            labels=[codes[rows] for codes in self.labels],
            twins=self.twins[rows],
            splits=self.splits.take(rows),
            lost=self.lost[self.lost.index.isin(members)],
        )

    def shortage(self) -> str | None:
        """What keeps some fold from learning, if anything does."""
        if not self.splits.names:
            return "no patient is tested"
        for target, codes in zip(self.targets, self.labels, strict=True):
            for fold, name in enumerate(self.splits.names):
                seen = outcome(codes)[self.splits.training(fold)]
                counts = np.bincount(seen[~np.isnan(seen)].astype(int), minlength=len(target.classes) or 2)
                # Of many classes some may be rare, or at one site only. Two must be there to learn from.
                level = 1 if target.task == "survival" else np.argsort(counts)[-2]
                if counts[level] < FEWEST_TO_LEARN_FROM:
                    kind = (
                        "an event"
                        if target.task == "survival"
                        else f"{target.name} '{target.classes[level]}'"
                    )
                    return (
                        f"fold {name} has {counts[level]} training patients with {kind}, "
                        f"and needs {FEWEST_TO_LEARN_FROM}"
                    )
        return None


def strata_of(labels: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each combination of classes and events."""
    outcomes = np.stack([np.nan_to_num(outcome(codes), nan=-1) for codes in labels], axis=1)
    return np.unique(outcomes, axis=0, return_inverse=True)[1].ravel()


def make_study(
    cohort: Cohort, records: Mapping[str, SlideRecord], targets: tuple[Target, ...], options: TrainOptions
) -> Study:
    """Choose the patients of a matched cohort, and split them."""
    labels = [target.encode(cohort.table) for target in targets]
    reasons = pd.Series(
        [_without_tiles(cohort.slides[name], records) for name in cohort.table.index], dtype="str"
    )
    reasons.index = cohort.table.index
    title = listing(target.name for target in targets)
    reasons[reasons.isna() & ~np.any([known(codes) for codes in labels], axis=0)] = f"no label for {title}"
    fold_columns = _fold_columns(cohort, options)
    if fold_columns.shape[1]:
        reasons[reasons.isna() & fold_columns.isna().all(axis=1)] = f"no value in {listing(fold_columns, 2)}"
    rows, lost = np.flatnonzero(reasons.isna()), reasons.dropna()
    losses = "; ".join(f"{why} ({listing(who.index, 3)})" for why, who in list(lost.groupby(lost))[:8])
    if not len(rows):
        raise InputError(
            f"No patient is left to train {title} on: {losses}. Check the table and the features."
        )
    if len(lost):
        logger.warning("%s: %d of %d patients are left out: %s.", title, len(lost), len(cohort), losses)
    for target, codes in zip(targets, labels, strict=True):
        _warn_of_uneven_loss(target, outcome(codes), reasons.notna().to_numpy())

    patients, labels = cohort.table.index[rows], [codes[rows] for codes in labels]
    slides = [_usable_slides(cohort.slides[patient], records) for patient in patients]
    twins = folds.linked_groups([contents(own) for own in slides])
    splits, scheme = _split(fold_columns.iloc[rows], strata_of(labels), twins, options)
    _check_twins(splits, twins, patients)
    study = Study(cohort, targets, patients, slides, labels, twins, splits, scheme, lost)
    if shortage := study.shortage():
        raise InputError(f"There are too few patients: {shortage}. Add patients, or choose other folds.")
    return study


def contents(slides: Mapping[str, SlideRecord]) -> set[str]:
    """The hashes by which these slides are known under any name."""
    return {key for record in slides.values() for key in (record.fingerprint, record.features_digest) if key}


def _warn_of_uneven_loss(target: Target, outcomes: np.ndarray, lost: np.ndarray) -> None:
    if (level := uneven_loss(outcomes, lost)) is not None:
        own, others = lost[outcomes == level], lost[(outcomes != level) & ~np.isnan(outcomes)]
        logger.warning(
            "%s: %d of the %d patients with the outcome '%s' are left out, against %d of the other %d. "
            "The metrics may not hold for them.",
            *(target.name, own.sum(), len(own), (target.classes or ("censored", "event"))[level]),
            *(others.sum(), len(others)),
        )


def _without_tiles(slides: Sequence[str], records: Mapping[str, SlideRecord]) -> str | None:
    if not slides:
        return "no slide in the feature set"
    # The patient's other slides do not stand in for a stale one, which may hold the tumour.
    if stale := next((records[slide].stale for slide in slides if records[slide].stale), None):
        return f"stale features: {stale.rstrip('.')}"
    if all(records[slide].status == "empty" for slide in slides):
        return f"no tiles: {(records[slides[0]].reason or 'the slide is empty').rstrip('.')}"
    return None


def _usable_slides(slides: Sequence[str], records: Mapping[str, SlideRecord]) -> dict[str, SlideRecord]:
    if damage := [records[slide].damage for slide in slides if records[slide].status == "damaged"]:
        raise DamagedError(damage[0])
    return {slide: records[slide] for slide in slides if records[slide].status == "stored"}


def _fold_columns(cohort: Cohort, options: TrainOptions) -> pd.DataFrame:
    """What the folds go by. A cohort that is itself a Patho-Bench split file brings its own."""
    names = [name] if (name := options.fold_column or options.hold_out) else []
    if not names and options.folds is None:
        names = folds.split_columns(cohort.table.columns)
    if options.splits is not None and not names:
        raise InputError(
            "The file of --splits has no columns fold_0, fold_1… For one column, use --fold-column."
        )
    return cohort.table[[cohort.column(name).name for name in names]]


def _split(
    columns: pd.DataFrame, strata: np.ndarray, twins: np.ndarray, options: TrainOptions
) -> tuple[folds.Splits, str]:
    if options.fold_column:
        return folds.splits_of_column(columns.iloc[:, 0]), f"column {columns.columns[0]}"
    if columns.shape[1] and not options.hold_out:
        return folds.splits_of_roles(columns), "split file"
    groups, unit, scheme = twins, "patients", "stratified by patient"
    if options.hold_out:
        groups = folds.linked_groups(list(zip(twins, columns.iloc[:, 0], strict=True)))
        unit, scheme = f"groups of '{columns.columns[0]}'", f"{columns.columns[0]} held out"
    available = groups.max() + 1
    count = options.folds or max(2, min(DEFAULT_FOLDS, available))
    if available < count:
        raise InputError(
            f"{count} folds need {count} {unit}, and there are {available}. Use fewer folds, or more data."
        )
    drawn = folds.balanced_folds(strata, groups, count, np.random.default_rng(options.seed))
    return folds.Splits.of_folds(drawn, range(count)).take(np.arange(len(drawn))), scheme


def _check_twins(splits: folds.Splits, twins: np.ndarray, patients: pd.Index) -> None:
    def named(rows: np.ndarray) -> str:
        return listing((" = ".join(group) for _, group in patients[rows].to_series().groupby(twins[rows])), 4)

    if len(crossing := splits.crossing(twins)):
        raise InputError(
            f"The same slide is stored under the names of different patients, on both sides of a split: "
            f"{named(crossing)}. Remove the copies from the table, or put them in one fold."
        )
    if len(shared := np.flatnonzero(np.bincount(twins)[twins] > 1)):
        logger.warning("These patients have a slide in common, and stay in one fold: %s.", named(shared))
