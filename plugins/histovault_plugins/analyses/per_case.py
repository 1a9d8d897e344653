"""The analyses of one target by one variable."""

import math

import numpy as np

from histovault import stats
from histovault.plugin import Case, Evidence
from histovault.stats import resampling
from histovault.stats.baseline import baseline_scores
from histovault.stats.calibration import group_calibration
from histovault.stats.dependence import (
    held_out_test,
    level_offsets,
    level_test,
    on_one_scale,
    score_shift,
    trend_test,
)
from histovault.stats.power import patients_needed, smallest_drop
from histovault.stats.ranking import GroupRanking, paired_difference
from histovault.stats.survival import expected_events
from histovault.stats.testing import ChiSquare, crossed

BASELINE_FOLDS = 4
MAX_PERMUTATIONS = 20_000_000


def _within(case: Case, groups: np.ndarray | None) -> GroupRanking:
    return stats.rank_within(case.scores, case.labels, groups, case.times)


def _comparable_scores(case: Case) -> np.ndarray:
    """Scores that can be compared between levels, though each level had a model of its own."""
    if case.held_out and case.folds is not None:
        return on_one_scale(case.scores, case.labels, case.folds, case.probabilities, case.times is not None)
    return case.scores


def strata(case: Case) -> Evidence:
    """The AUROC of each stratum, and whether shuffling the variable could have given it."""
    ranking = _within(case, case.levels)
    low, high = ranking.intervals()
    positives = np.bincount(case.levels, case.labels)
    others = ranking.sizes - positives if case.times is None else ranking.sizes
    too_small = (np.minimum(positives, others) < case.audit.smallest_class) | (ranking.pairs == 0)
    scores, audit = _comparable_scores(case), case.audit

    def test(levels: np.ndarray, blocks: np.ndarray | None, permutations: int) -> np.ndarray:
        return resampling.permutation_test(
            scores, case.labels, levels, blocks, case.times, permutations=permutations, seed=audit.seed
        )

    drawn = audit.permutations
    p, p_published = test(case.levels, case.blocks, drawn), test(case.levels, None, drawn)
    # Among hundreds of strata, the usual shuffles are too few to give a p-value that survives correction.
    weak = ~too_small & (
        ranking.value <= np.fmax(_within(case, None).value, ranking.average()) - audit.stratum_drop
    )
    needed = min(math.ceil(10 / case.least_p), MAX_PERMUTATIONS)
    while drawn < needed and len(unsettled := np.flatnonzero(weak & (p > case.least_p) & (p < 20 / drawn))):
        drawn = min(10 * drawn, needed)
        apart = np.where(np.isin(case.levels, unsettled), case.levels, len(p))
        p[unsettled] = test(apart, case.blocks, drawn)[unsettled]

    def lowest(among: np.ndarray) -> tuple[str | None, float]:
        at = np.where(among, ranking.value, np.inf).argmin()
        return (case.level_names[at], ranking.value[at]) if among.any() else (None, np.nan)

    worst, small = lowest(~too_small), lowest(too_small & (ranking.pairs > 0))
    return Evidence(
        values={
            "worst_stratum": worst[0],
            "worst_auroc": worst[1],
            "unjudged_strata": too_small.sum(),
            "worst_unjudged": small[0],
            "worst_unjudged_auroc": small[1],
        },
        strata={
            "auroc": ranking.value,
            "auroc_low": low,
            "auroc_high": high,
            "p": p,
            "p_published": p_published,
            "too_small": too_small,
        },
    )


def dependence(case: Case) -> Evidence:
    """Whether the scores lean on the variable once the label is known, and how much."""
    scores, folds = _comparable_scores(case), case.folds if case.within_folds else None

    def test(blocks: np.ndarray) -> ChiSquare:
        if case.numbers is not None:
            return trend_test(scores, case.numbers, blocks)
        if case.held_out and case.folds is not None:
            return held_out_test(scores, case.levels, blocks, case.folds)
        return level_test(scores, case.levels, blocks)

    p, offsets = test(case.blocks).p, level_offsets(scores, case.levels, case.blocks)
    values = {"p": p, "p_within": p}
    if not case.technical:
        # Two causes of one label offset each other within it, though neither knows of the other.
        everyone = np.zeros_like(case.blocks) if folds is None else folds
        plain = test(everyone)
        one_sided = plain.p / 2 if plain.freedom == 1 else plain.p
        agree = offsets @ level_offsets(scores, case.levels, everyone) > 0
        values["p"] = np.maximum(p, one_sided if agree else 1.0)
    # For survival, the two classes are those who did worse than the cohort's hazard expects, and the rest.
    worse = case.labels if case.times is None else case.labels > expected_events(case.labels, case.times)
    return Evidence(
        values={
            **values,
            "shift": score_shift(scores, worse, case.levels, case.blocks, folds),
            "scores_highest": case.level_names[offsets.argmax()],
            "scores_lowest": case.level_names[offsets.argmin()],
        }
    )


def adjusted(case: Case) -> Evidence:
    """The AUROC that remains within strata, and the gap to the pooled one."""
    scores, groupings = _comparable_scores(case), [None, case.levels]
    if case.within_folds and case.folds is not None:
        groupings += [case.folds, crossed(case.folds, case.levels)]
    rankings = [stats.rank_within(scores, case.labels, groups, case.times) for groups in groupings]
    values = [ranking.average() for ranking in rankings]
    draws = resampling.bootstrap(
        [(scores, groups) for groups in groupings],
        case.labels,
        case.times,
        resamples=case.audit.resamples,
        seed=case.audit.seed,
    )
    adjusted_low, adjusted_high = resampling.percentile_interval(draws[1])
    gap_low, gap_high = resampling.percentile_interval(draws[-2] - draws[-1])
    pooled_weight, strata_weight = ((ranking.pairs / ranking.sizes).sum() for ranking in rankings[:2])
    return Evidence(
        values={
            "adjusted_auroc": values[1],
            "adjusted_low": adjusted_low,
            "adjusted_high": adjusted_high,
            "gap": values[-2] - values[-1],
            "gap_low": gap_low,
            "gap_high": gap_high,
            "overlap": strata_weight / pooled_weight if pooled_weight else np.nan,
        }
    )


def calibration(case: Case) -> Evidence | None:
    """Whether the probabilities hold in each stratum."""
    if not case.probabilities:
        return None
    return Evidence(strata=group_calibration(case.scores, case.labels, case.levels)._asdict())


def baseline(case: Case) -> Evidence | None:
    """The model against the variable alone, fold by fold: pooling folds would pull a weak baseline down."""
    if len(case.scores) < BASELINE_FOLDS:
        return None
    folds, model = case.folds, None if case.folds is None else _within(case, case.folds)
    if (
        folds is None
        or model is None
        or case.held_out
        or folds.max() == 0
        or model.sizes[model.pairs > 0].sum() < len(folds) / 2
    ):
        shuffled = np.random.default_rng(case.audit.seed).random(len(case.scores))
        folds = np.lexsort((shuffled, case.labels)).argsort() % BASELINE_FOLDS
        model = _within(case, folds)
    scores = baseline_scores(case.labels, case.levels, folds, case.times)
    alone = stats.rank_within(scores, case.labels, folds, case.times)
    if not alone.value[alone.pairs > 0].sum() >= (alone.pairs > 0).sum() / 2:
        # Below chance is the noise of the folds, and beating that is no gain.
        alone = stats.rank_within(np.zeros(len(scores)), case.labels, folds, case.times)
    gain = paired_difference(model, alone, folds)
    return Evidence(
        values={
            "baseline_auroc": np.nanmean(alone.value) if alone.pairs.any() else np.nan,
            "gain": gain.value,
            "gain_low": gain.low,
            "gain_high": gain.high,
            "p_gain": gain.p,
        }
    )


def power(case: Case) -> Evidence:
    """The drop that each stratum could show, and the size at which it would show one that matters."""
    pooled, ranking, audit = _within(case, None).average(), _within(case, case.levels), case.audit
    pairs, sizes = ranking.pairs, ranking.sizes
    if case.times is not None:
        # A concordance is about as certain as an AUROC with the events as its smaller class.
        events = np.minimum(np.bincount(case.levels, case.labels), sizes / 2)
        pairs = np.where(pairs > 0, events * (sizes - events), 0)
    return Evidence(
        strata={
            "detectable_drop": smallest_drop(pooled, pairs, sizes, audit.alpha),
            "patients_needed": patients_needed(pooled, audit.stratum_drop, pairs, sizes, audit.alpha),
        }
    )
