"""A target and a variable as the arrays that analyses take."""

from collections.abc import Iterator

import numpy as np

from histovault.auditing.variables import Variable
from histovault.plugin.analysis import Case, Target
from histovault.stats.association import independence_test
from histovault.stats.calibration import is_probability
from histovault.stats.testing import crossed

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


def cases_of(target: Target, variable: Variable) -> Iterator[tuple[str | None, Case]]:
    """The case of each class. Patients come in an order that their values fix, whatever the table's was."""
    known = np.flatnonzero(variable.levels >= 0)
    present, levels = np.unique(variable.levels[known], return_inverse=True)
    times = None if target.times is None else target.times[known]
    numbers = None if variable.numbers is None else variable.numbers[known]
    folds = None if target.folds is None else np.unique(target.folds[known], return_inverse=True)[1]
    # The rest is a mix of classes with scores of their own, so blocks keep to the true class.
    blocks = np.unique(target.labels[known], return_inverse=True)[1]
    if times is not None and len(known):
        blocks = crossed(blocks, _time_bins(times, blocks))
    within_folds = folds is not None and independence_test(folds, levels) < FOLDS_TIED_P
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
            probabilities=times is None and is_probability(scores),
            audit=target.audit,
            **{key: read_only(array[order]) for key, array in arrays.items()},  # type: ignore[arg-type]
        )
        yield name, case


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
