"""A target and a variable as the arrays that analyses take."""

from collections.abc import Iterator

import numpy as np

from histovault.plugin.analysis import Case, Target, Variable
from histovault.stats.association import independence_test
from histovault.stats.calibration import is_probability
from histovault.stats.ranking import Estimate, auroc_interval, macro_interval
from histovault.stats.roles import TECHNICAL
from histovault.stats.testing import count_table, crossed

FOLDS_TIED_P = 0.05
TIME_BINS = 4, 200
PATIENTS_PER_TIME_BIN = 10


def against_the_rest(target: Target) -> Iterator[tuple[str | None, np.ndarray, np.ndarray]]:
    """The class (`None` unless multi-class), scores and labels of each two-sided question in a target."""
    if target.task != "multiclass":
        yield None, target.scores, target.labels
        return
    for index in np.unique(target.labels):
        yield target.classes[index], target.scores[:, index], target.labels == index


def overall_auroc(target: Target) -> Estimate:
    """The pooled AUROC, its mean over many classes, or the concordance."""
    if target.task == "multiclass":
        return macro_interval(target.scores, target.labels)
    return auroc_interval(target.scores, target.labels, target.times)


def outcome_blocks(labels: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """Groups of patients with the same outcome, who are exchangeable under an ideal model."""
    # The rest is a mix of classes with scores of their own, so blocks keep to the true class.
    blocks = np.unique(labels, return_inverse=True)[1]
    return crossed(blocks, _time_bins(times, blocks)) if times is not None and len(labels) else blocks


def cases_of(target: Target, variable: Variable, least_p: float = 1.0) -> Iterator[tuple[str | None, Case]]:
    """The case of each class. Patients come in an order that their values fix, whatever the table's was."""
    known = np.flatnonzero(variable.levels >= 0)
    present, levels = np.unique(variable.levels[known], return_inverse=True)
    times = None if target.times is None else target.times[known]
    numbers = None if variable.numbers is None else variable.numbers[known]
    folds = None if target.folds is None else np.unique(target.folds[known], return_inverse=True)[1]
    blocks = outcome_blocks(target.labels[known], times)
    tied = folds is not None and independence_test(folds, levels) < FOLDS_TIED_P
    held_out = folds is not None and tied and _is_held_out(levels, folds, target.comparable_folds)
    within_folds = tied and not held_out
    if folds is not None and within_folds:
        blocks = crossed(blocks, folds)
    shared = {"levels": levels, "numbers": numbers, "folds": folds, "times": times, "blocks": blocks}
    for name, scores, labels in against_the_rest(target):
        arrays = {key: array for key, array in shared.items() if array is not None}
        arrays |= {"labels": labels[known], "scores": scores[known]}
        order = np.lexsort(list(arrays.values()))
        case = Case(
            target=target.name if name is None else f"{target.name} {name}",
            by=variable.name,
            level_names=tuple(variable.level_names[index] for index in present),
            within_folds=within_folds,
            held_out=held_out,
            technical=variable.role in TECHNICAL,
            least_p=least_p,
            probabilities=times is None and is_probability(scores),
            audit=target.audit,
            **{key: read_only(array[order]) for key, array in arrays.items()},  # type: ignore[arg-type]
        )
        yield name, case


def _is_held_out(levels: np.ndarray, folds: np.ndarray, comparable_folds: bool) -> bool:
    """Whether each level lies in one fold, and is to be compared with the levels of other folds.

    Another tool's folds may differ in scale, so they are compared only if a level has a fold to itself.
    """
    occurs = count_table(folds, levels) > 0
    return bool((occurs.sum(axis=0) == 1).all() and (comparable_folds or (occurs.sum(axis=1) == 1).any()))


def read_only(array: np.ndarray) -> np.ndarray:
    """The array, guarded so that one analysis cannot change what the next one sees."""
    array.flags.writeable = False
    return array


def _time_bins(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Quantiles of time among the events, and among the censored.

    Quartiles leave enough of the time inside a block to pass for confounding in a large cohort, so the
    bins get finer as it grows.
    """
    bins = np.zeros(len(times), np.int64)
    for status in np.unique(events):
        own = times[events == status]
        count = int(np.clip(len(own) // PATIENTS_PER_TIME_BIN, *TIME_BINS))
        bins[events == status] = np.searchsorted(np.quantile(own, np.arange(1, count) / count), own)
    return bins
