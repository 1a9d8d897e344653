"""AUROC and concordance, with DeLong's variances.

Both count pairs. In a pair, one patient had the event (or is positive), and the other outlived it (or is
negative). The pair is won if the first has the higher score, and half won in a tie. So every function here
takes `times` for survival and none for a binary label.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

Z_95 = float(special.ndtri(0.975))


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


class Difference(NamedTuple):
    """The first model's AUROC less the second's, its 95% interval and a two-sided p-value."""

    value: float
    low: float
    high: float
    p: float


class GroupRanking(NamedTuple):
    """The AUROC or concordance within each group, NaN where it has no pair.

    `influence` is each patient's pull on their group's value. Its squares add up to the variance.
    """

    value: np.ndarray
    variance: np.ndarray
    pairs: np.ndarray
    sizes: np.ndarray
    influence: np.ndarray

    def average(self) -> float:
        """The groups' values with weights n₊n₋ / n: the adjusted AUROC."""
        weights = self.pairs / np.maximum(self.sizes, 1)
        return float(np.nansum(self.value * weights) / weights.sum()) if weights.any() else np.nan

    def intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """95% limits, taken on the logit scale so that they stay between 0 and 1.

        Perfect separation shows no variance, and gets the score interval of Newcombe (2006) instead.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            centre = special.logit(self.value)
            reach = Z_95 * np.sqrt(self.variance) / (self.value * (1 - self.value))
            low, high = special.expit(centre - reach), special.expit(centre + reach)
        for group in np.flatnonzero(np.isinf(centre)):
            limit = _lowest_behind_perfect(self.pairs[group], self.sizes[group])
            low[group], high[group] = (limit, 1) if centre[group] > 0 else (0, 1 - limit)
        return low, high


def hanley_variance(area: ArrayLike, pairs: ArrayLike, patients: ArrayLike) -> np.ndarray:
    """The variance that an AUROC of this size has, by Hanley and McNeil in Newcombe's symmetric form."""
    area = np.asarray(area)
    spread = 1 + (np.asarray(patients) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area))
    return area * (1 - area) * spread / np.asarray(pairs)


def _lowest_behind_perfect(pairs: float, patients: float) -> float:
    areas = np.linspace(0, 1, 1001)
    return float(areas[np.argmax(1 - areas <= Z_95 * np.sqrt(hanley_variance(areas, pairs, patients)))])


def tiers(labels: np.ndarray, times: ArrayLike | None) -> np.ndarray:
    """How many distinct event times each patient outlived. An event pairs with every higher tier."""
    if times is None:
        return (~labels).astype(np.int64)
    times = np.asarray(times, dtype=float)
    return np.searchsorted(np.unique(times[labels]), times, side="right") - labels


def rank_within(
    scores: ArrayLike, labels: ArrayLike, groups: ArrayLike | None = None, times: ArrayLike | None = None
) -> GroupRanking:
    """AUROC, or concordance given `times`, within each of the groups 0, 1, 2…, in O(n log n)."""
    scores, labels = np.asarray(scores, dtype=float), np.asarray(labels, dtype=bool)
    if np.isnan(scores).any():
        raise ValueError("Scores must not be NaN.")
    groups = np.zeros(len(scores), np.int64) if groups is None else np.asarray(groups, dtype=np.int64)
    own_wins, own_pairs = _patient_counts(scores, labels, tiers(labels, times), groups)
    pairs, sizes = np.bincount(groups, own_pairs, 1) / 2, np.bincount(groups, minlength=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = np.bincount(groups, own_wins, 1) / 2 / pairs
        influence = (own_wins - value[groups] * own_pairs) / pairs[groups]
        if times is None:
            peers = sizes[groups] - own_pairs
            influence *= np.sqrt(peers / (peers - 1))
    variance = np.where(pairs > 0, np.bincount(groups, influence**2, 1), np.nan)
    return GroupRanking(value, variance, pairs, sizes, influence)


def _patient_counts(
    scores: np.ndarray, events: np.ndarray, tier: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs that each patient is in, and how many of them are won."""
    count = len(scores)
    wins, pairs = np.zeros(count), np.zeros(count)
    ranks = np.unique(scores, return_inverse=True)[1]
    top = int(tier.max(initial=0))
    # Two tiers part at exactly one binary digit, which makes each digit a problem with two classes.
    for digit in range(top.bit_length()):
        start = (groups * (top + 1) + (tier >> digit + 1)) * count
        keys = start + ranks
        order = np.argsort(keys)
        outlives = (tier[order] >> digit & 1).astype(bool)
        early, late = order[events[order] & ~outlives], order[outlives]
        for own, other in ((early, late), (late, early)):
            rivals, own_keys = keys[other], keys[own]
            first = np.searchsorted(rivals, start[own])
            met = np.searchsorted(rivals, start[own] + count) - first
            below = (np.searchsorted(rivals, own_keys) + np.searchsorted(rivals, own_keys, "right")) / 2
            wins[own] += below - first if own is early else met - (below - first)
            pairs[own] += met
    return wins, pairs


def auroc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The area under the ROC curve. NaN without both classes."""
    return float(rank_within(scores, labels).value[0])


def concordance(risks: ArrayLike, events: ArrayLike, times: ArrayLike) -> float:
    """Harrell's C, where a higher risk means an earlier event. NaN without a comparable pair."""
    return float(rank_within(risks, events, times=times).value[0])


def auroc_interval(scores: ArrayLike, labels: ArrayLike, times: ArrayLike | None = None) -> Estimate:
    """The AUROC, or the concordance given `times`, with DeLong's interval."""
    ranking = rank_within(scores, labels, times=times)
    low, high = ranking.intervals()
    return Estimate(float(ranking.value[0]), float(low[0]), float(high[0]))


def macro_interval(scores: np.ndarray, truth: np.ndarray) -> Estimate:
    """The mean AUROC of each class that occurs against the rest, with DeLong's interval."""
    rankings = [rank_within(scores[:, index], truth == index) for index in np.unique(truth).astype(int)]
    value = float(np.mean([ranking.value[0] for ranking in rankings]))
    reach = Z_95 * np.linalg.norm(np.nan_to_num([ranking.influence for ranking in rankings]).mean(axis=0))
    return Estimate(value, max(float(value - reach), 0), min(float(value + reach), 1))


def delong_test(
    first: ArrayLike,
    second: ArrayLike,
    labels: ArrayLike,
    times: ArrayLike | None = None,
    folds: ArrayLike | None = None,
) -> Difference:
    """Compare two models' scores for the same patients. With `folds`, compare their means over folds."""
    groups = np.zeros(np.shape(labels), np.int64) if folds is None else np.asarray(folds, dtype=np.int64)
    one, other = (rank_within(scores, labels, groups, times) for scores in (first, second))
    return paired_difference(one, other, groups)


def paired_difference(one: GroupRanking, other: GroupRanking, groups: np.ndarray) -> Difference:
    """DeLong's test on two rankings of the same patients in the same groups."""
    usable = one.pairs > 0
    if not usable.any():
        return Difference(np.nan, np.nan, np.nan, np.nan)
    value = float((one.value - other.value)[usable].mean())
    # A group's only positive has no variance of its own, and would leave the whole interval undefined.
    measured = usable & np.isfinite(one.variance)
    spread = np.linalg.norm((one.influence - other.influence)[measured[groups]])
    error = float(spread / np.sqrt(usable.sum() * measured.sum())) if measured.any() else np.nan
    return Difference(value, value - Z_95 * error, value + Z_95 * error, normal_p(value, error))


def normal_p(value: float, error: float) -> float:
    """The two-sided p-value of an estimate with this standard error."""
    if error == 0:
        return float(value == 0)
    return float(2 * special.ndtr(-abs(value) / error))
