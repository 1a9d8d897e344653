import itertools

import numba
import numpy as np
import pytest
from scipy import stats as scipy_stats

from histovault import stats
from histovault.stats import resampling


def exact_p(scores, labels, levels, blocks, times):
    """Over every way to pick each stratum's patients."""
    p = []
    for level, observed in enumerate(stats.rank_within(scores, labels, levels, times).value):
        picks = [
            itertools.combinations(np.flatnonzero(blocks == block), (levels[blocks == block] == level).sum())
            for block in np.unique(blocks)
        ]
        rows = np.array([sum(pick, ()) for pick in itertools.product(*picks)])
        each = np.arange(len(rows)).repeat(rows.shape[1])
        rows = rows.ravel()
        null = stats.rank_within(
            scores[rows], labels[rows], each, None if times is None else times[rows]
        ).value
        null = null[~np.isnan(null)]
        tail = np.nan if np.isnan(observed) else min((null >= observed).mean(), (null <= observed).mean())
        p.append(np.minimum(1, 2 * tail))
    return p


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("within_label", [True, False])
@pytest.mark.parametrize("survival", [False, True])
def test_permutation_tests_agree_with_exact_enumeration(seed, within_label, survival):
    random = np.random.default_rng(seed)
    labels = np.arange(13) < 5
    scores = (labels + random.normal(size=13)).round(0 if seed % 2 else 6)
    levels = random.permutation(np.arange(13) % (2 + seed % 3))
    times = random.integers(6, size=13).astype(float) if survival else None
    blocks = labels * within_label * 1
    p = resampling.permutation_test(scores, labels, levels, blocks, times, permutations=100_000)
    assert p == pytest.approx(exact_p(scores, labels, levels, blocks, times), abs=0.012, nan_ok=True)


def test_the_smallest_p_counts_the_observed_value():
    labels, levels = np.arange(400) % 2 == 0, np.arange(400) // 200
    scores = np.where(levels == 0, labels, ~labels) + np.linspace(0, 0.1, 400)
    assert (
        resampling.permutation_test(scores, labels, levels, labels, permutations=999).tolist() == [0.002] * 2
    )


@pytest.mark.parametrize("survival", [False, True])
def test_results_depend_on_the_seed_alone(survival, monkeypatch):
    random = np.random.default_rng(0)
    labels, levels = random.random(300) < 0.3, random.integers(5, size=300)
    scores, times = (labels + random.normal(size=300)).round(1), random.integers(30, size=300)

    def run(order, seed=0):
        own = times[order] if survival else None
        p = resampling.permutation_test(
            scores[order], labels[order], levels[order], labels[order], own, permutations=2000, seed=seed
        )
        return np.r_[
            p, resampling.bootstrap([(scores[order], levels[order])], labels[order], own, seed=seed)[0]
        ]

    first = run(np.arange(300))
    monkeypatch.setattr(resampling, "STEPS_WORTH_THREADS", 0)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    assert (run(random.permutation(300)) == first).all()
    assert (run(np.arange(300), seed=1) != first).any()


@pytest.mark.parametrize("survival", [False, True])
def test_the_bootstrap_has_the_distribution_of_a_plain_one(survival):
    random = np.random.default_rng(0)
    labels, levels = random.random(80) < 0.4, random.integers(3, size=80)
    scores, times = (labels + random.normal(size=80)).round(1), random.integers(4, size=80)
    plain = [
        stats.rank_within(
            scores[rows], labels[rows], levels[rows], times[rows] if survival else None
        ).average()
        for rows in random.integers(80, size=(1500, 80))
    ]
    (draws,) = resampling.bootstrap([(scores, levels)], labels, times if survival else None, resamples=5000)
    assert scipy_stats.ks_2samp(draws, plain).pvalue > 0.01


def test_the_paired_bootstrap_agrees_with_delong():
    random = np.random.default_rng(0)
    labels = random.random(600) < 0.4
    first = labels + random.normal(size=600)
    second = first + 0.5 * random.normal(size=600)
    found = resampling.paired_bootstrap(first, second, labels, resamples=4000)
    assert found[:3] == pytest.approx(stats.delong_test(first, second, labels)[:3], abs=0.002)
    assert (
        resampling.paired_bootstrap(first, first, labels).p == stats.delong_test(first, first, labels).p == 1
    )


def test_counts_of_pairs_past_32_bits_do_not_overflow():
    random = np.random.default_rng(0)
    labels = random.random(200_000) < 0.5
    scores, levels = 2 * labels + random.normal(size=200_000), (np.arange(200_000) < 2000) * 1
    assert resampling.permutation_test(scores, labels, levels, labels, permutations=128).min() > 0.05
