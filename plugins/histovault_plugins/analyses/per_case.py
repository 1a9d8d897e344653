"""The analyses of one target by one variable."""

import numpy as np

from histovault import stats
from histovault.plugin import Case, Evidence
from histovault.stats import resampling
from histovault.stats.baseline import baseline_scores
from histovault.stats.calibration import group_calibration
from histovault.stats.dependence import level_test, score_shift, trend_test
from histovault.stats.power import patients_needed, smallest_drop
from histovault.stats.ranking import GroupRanking, paired_difference
from histovault.stats.survival import expected_events
from histovault.stats.testing import crossed

BASELINE_FOLDS = 4


def _within(case: Case, groups: np.ndarray | None) -> GroupRanking:
    return stats.rank_within(case.scores, case.labels, groups, case.times)


def strata(case: Case) -> Evidence:
    """The AUROC of each stratum, and whether shuffling the variable could have given it."""
    ranking = _within(case, case.levels)
    low, high = ranking.intervals()
    positives = np.bincount(case.levels, case.labels)
    others = ranking.sizes - positives if case.times is None else ranking.sizes
    too_small = (np.minimum(positives, others) < case.audit.smallest_class) | (ranking.pairs == 0)
    draws = {"permutations": case.audit.permutations, "seed": case.audit.seed}
    p, p_published = (
        resampling.permutation_test(case.scores, case.labels, case.levels, blocks, case.times, **draws)
        for blocks in (case.blocks, None)
    )
    worst = np.where(too_small, np.inf, ranking.value).argmin()
    return Evidence(
        values={
            "worst_stratum": None if too_small.all() else case.level_names[worst],
            "worst_auroc": np.nan if too_small.all() else ranking.value[worst],
            "unjudged_strata": too_small.sum(),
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
    """Whether the scores tell anything about the variable once the label is known, and how much."""
    if case.numbers is None:
        test = level_test(case.scores, case.levels, case.blocks)
    else:
        test = trend_test(case.scores, case.numbers, case.blocks)
    # For survival, the two classes are those who did worse than the cohort's hazard expects, and the rest.
    worse = case.labels if case.times is None else case.labels > expected_events(case.labels, case.times)
    shift = score_shift(
        case.scores, worse, case.levels, case.blocks, case.folds if case.within_folds else None
    )
    return Evidence(values={"p": test.p, "shift": shift})


def adjusted(case: Case) -> Evidence:
    """The AUROC that remains within strata, and the gap to the pooled one."""
    groupings = [None, case.levels]
    if case.within_folds and case.folds is not None:
        groupings += [case.folds, crossed(case.folds, case.levels)]
    rankings = [_within(case, groups) for groups in groupings]
    values = [ranking.average() for ranking in rankings]
    draws = resampling.bootstrap(
        [(case.scores, groups) for groups in groupings],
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
        or folds.max() == 0
        or model.sizes[model.pairs > 0].sum() < len(folds) / 2
    ):
        shuffled = np.random.default_rng(case.audit.seed).random(len(case.scores))
        folds = np.lexsort((shuffled, case.labels)).argsort() % BASELINE_FOLDS
        model = _within(case, folds)
    scores = baseline_scores(case.labels, case.levels, folds, case.times)
    alone = stats.rank_within(scores, case.labels, folds, case.times)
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
