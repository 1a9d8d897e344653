"""Permutation tests and bootstraps of AUROC and concordance.

Results depend on the seed, and on neither the order of the patients nor the number of threads
(`NUMBA_NUM_THREADS`).
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
from numpy.typing import ArrayLike

from histovault.stats import kernels
from histovault.stats.ranking import Difference, rank_within, tiers
from histovault.stats.testing import count_table

LANES = 256
STEPS_WORTH_THREADS = 30_000_000


def _in_batches(
    work: Callable[[np.ndarray], np.ndarray], replicates: int, seed: int, steps: int
) -> list[np.ndarray]:
    """Give `work` the generator states of each batch of replicates, each of which takes about `steps`."""
    states = np.random.default_rng(seed).integers(2**32, size=(3, replicates), dtype=np.uint32)
    batches = [states[:, start : start + LANES].copy() for start in range(0, replicates, LANES)]
    if steps * replicates < STEPS_WORTH_THREADS:
        return [work(batch) for batch in batches]
    with ThreadPoolExecutor(min(numba.config.NUMBA_NUM_THREADS, 8)) as pool:
        return list(pool.map(work, batches))


def _run_sizes(*keys: np.ndarray) -> np.ndarray:
    """The length of each run of equal keys at its first place, and 0 elsewhere."""
    starts = np.flatnonzero(np.r_[True, np.any([key[1:] != key[:-1] for key in keys], axis=0)])
    sizes = np.zeros(len(keys[0]), np.int64)
    sizes[starts] = np.diff(starts, append=len(sizes))
    return sizes


class _PairCounter:
    """Counts the pairs within groups under many weightings of the same patients."""

    def __init__(self, scores: np.ndarray, events: np.ndarray, tier: np.ndarray, groups: np.ndarray) -> None:
        rows = np.lexsort((scores, groups))
        self.top = int(tier.max())
        self.groups = int(groups.max()) + 1
        outliving = self.top - tier[rows]
        starts = np.searchsorted(groups[rows], np.arange(self.groups + 1))
        self.walk = (
            rows,
            outliving * events[rows],
            outliving + 1,
            _run_sizes(scores[rows], groups[rows]),
            starts,
        )

    def average(self, weights: np.ndarray) -> np.ndarray:
        """The groups' values with weights pairs / patients, in each lane."""
        totals = np.zeros((3, self.groups, weights.shape[1]))
        kernels.weighted_pairs(
            *self.walk, weights, np.empty((self.top + 1, weights.shape[1]), np.int32), totals
        )
        wins, pairs = totals[:2] / np.maximum(totals[2], 1) if self.groups > 1 else totals[:2]
        with np.errstate(invalid="ignore"):
            return wins.sum(axis=0) / pairs.sum(axis=0)


def permutation_test(
    scores: ArrayLike,
    labels: ArrayLike,
    levels: ArrayLike,
    blocks: ArrayLike | None = None,
    times: ArrayLike | None = None,
    *,
    permutations: int = 10_000,
    seed: int = 0,
) -> np.ndarray:
    """Two-sided p-values for the AUROC of each level 0, 1, 2…, against shuffles of the levels.

    A shuffle equal to the observed value counts in both tails, and undefined ones are left out.

    Args:
        scores: One for each patient.
        labels: Whether the patient is positive, or had the event.
        levels: Each patient's stratum.
        blocks: Levels are shuffled only among patients of one block. Pass the labels for the calibrated
            test, and nothing for the published one.
        times: Follow-up times, to test the concordance.
        permutations: The number of shuffles.
        seed: Fixes them.
    """
    scores, labels, levels = np.asarray(scores, float), np.asarray(labels, bool), np.asarray(levels, np.int64)
    blocks = np.zeros_like(levels) if blocks is None else np.asarray(blocks, np.int64)
    observed = rank_within(scores, labels, levels, times).value
    p = np.full(len(observed), np.nan)
    tested = np.flatnonzero(~np.isnan(observed))
    if not len(tested):
        return p
    # A stratum's null depends only on how many patients it takes from each block, so equal ones share it.
    quotas, null_of = np.unique(count_table(levels, blocks)[tested], axis=0, return_inverse=True)
    tier = tiers(labels, times)
    order = np.lexsort((blocks, tier, labels, scores))
    nulls = _Nulls(scores[order], labels[order], tier[order], blocks[order], quotas)
    draw = nulls.aurocs if times is None else nulls.concordances

    def tails(state: np.ndarray) -> np.ndarray:
        null, value = draw(state)[null_of], observed[tested, None]
        return np.array([null >= value, null <= value, null >= 0]).sum(axis=2)

    above, below, defined = np.sum(_in_batches(tails, permutations, seed, len(scores) * len(quotas)), axis=0)
    p[tested] = np.minimum(1, 2 * (np.minimum(above, below) + 1) / (defined + 1))
    return p


class _Nulls:
    """Random strata of patients who are sorted by score, with `quotas[stratum, block]` from each block."""

    def __init__(
        self, scores: np.ndarray, labels: np.ndarray, tier: np.ndarray, blocks: np.ndarray, quotas: np.ndarray
    ) -> None:
        self.labels, self.blocks, self.quotas = labels, blocks, quotas.astype(np.int32)
        self.tie_size = _run_sizes(scores)
        self.counter = _PairCounter(scores, labels, tier, np.zeros_like(blocks))
        by_block = np.argsort(blocks, kind="stable")
        self.to_come = np.empty_like(blocks)
        self.to_come[by_block] = np.bincount(blocks).cumsum()[blocks[by_block]] - np.arange(len(blocks))

    def aurocs(self, state: np.ndarray) -> np.ndarray:
        shape = len(self.quotas), state.shape[1]
        wanted = np.repeat(self.quotas.T[:, :, None], shape[1], axis=2)
        counts, wins = np.zeros((2, *shape), np.int32), np.zeros(shape, np.int64)
        kernels.subset_wins(
            self.labels, self.tie_size, self.blocks, self.to_come, wanted, state, counts, wins
        )
        negatives = counts[0].astype(float)
        with np.errstate(invalid="ignore"):
            return wins / (2 * negatives * (self.quotas.sum(axis=1, keepdims=True) - negatives))

    def concordances(self, state: np.ndarray) -> np.ndarray:
        values = np.empty((len(self.quotas), state.shape[1]))
        weights = np.empty((len(self.labels), state.shape[1]), np.uint8)
        for stratum, quota in enumerate(self.quotas):
            wanted = np.repeat(quota[:, None], state.shape[1], axis=1)
            kernels.draw_subset(self.blocks, self.to_come, wanted, state, weights)
            values[stratum] = self.counter.average(weights)
        return values


def bootstrap(
    scorings: Sequence[tuple[ArrayLike, ArrayLike | None]],
    labels: ArrayLike,
    times: ArrayLike | None = None,
    *,
    resamples: int = 1_000,
    seed: int = 0,
) -> np.ndarray:
    """Resample the patients, and give one row of values for each (scores, groups), NaN where undefined.

    The value is the AUROC or concordance, averaged over the groups 0, 1, 2… like the adjusted AUROC.
    """
    labels = np.asarray(labels, bool)
    tier = tiers(labels, times)
    columns = [
        (np.asarray(scores, float), np.zeros_like(tier) if groups is None else np.asarray(groups, np.int64))
        for scores, groups in scorings
    ]
    order = np.lexsort((*(key for column in columns for key in column), tier, labels))
    counters = [
        _PairCounter(scores[order], labels[order], tier[order], groups[order]) for scores, groups in columns
    ]
    work = partial(_resampled, counters, len(order))
    return np.concatenate(_in_batches(work, resamples, seed, 8 * len(order) * len(counters)), axis=1)


def _resampled(counters: list[_PairCounter], patients: int, state: np.ndarray) -> np.ndarray:
    weights = np.zeros((patients, state.shape[1]), np.uint8)
    kernels.draw_resample(state, weights)
    return np.array([counter.average(weights) for counter in counters])


def percentile_interval(draws: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the draws that are defined."""
    draws = draws[~np.isnan(draws)]
    low, high = np.quantile(draws, [0.025, 0.975]) if len(draws) else (np.nan, np.nan)
    return float(low), float(high)


def paired_bootstrap(
    first: ArrayLike,
    second: ArrayLike,
    labels: ArrayLike,
    times: ArrayLike | None = None,
    *,
    resamples: int = 1_000,
    seed: int = 0,
) -> Difference:
    """Compare two models' scores for the same patients on the same resamples."""
    one, other = bootstrap([(first, None), (second, None)], labels, times, resamples=resamples, seed=seed)
    draws = (one - other)[~np.isnan(one)]
    value = (
        rank_within(first, labels, times=times).average() - rank_within(second, labels, times=times).average()
    )
    p = min(1, 2 * (min((draws <= 0).sum(), (draws >= 0).sum()) + 1) / (len(draws) + 1))
    return Difference(value, *percentile_interval(draws), float(p) if len(draws) else np.nan)
