"""Each statistic against scipy, scikit-learn, statsmodels or its definition."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats as scipy_stats
from sklearn import metrics
from sklearn.svm import LinearSVC
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from histovault import stats
from histovault.stats import association, baseline, classes, dependence, power
from histovault.stats.calibration import group_calibration
from histovault.stats.roles import role_of


@st.composite
def patients(draw, fewest=12):
    """Scores with ties, labels, levels and times with ties."""
    random, n = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(fewest, 90))
    labels = random.permutation(np.r_[[True, False] * 3, random.random(n - 6) < draw(st.floats(0.1, 0.9))])
    scores = (labels + random.normal(size=n)).round(draw(st.sampled_from([0, 1, 8])))
    levels = random.permutation(np.arange(n) % draw(st.integers(2, 4)))
    return scores, labels, levels, random.integers(0, 25, n).astype(float)


def won(first, second):
    return (first[:, None] > second) + 0.5 * (first[:, None] == second)


@given(patients())
def test_auroc_in_groups_and_adjusted(drawn):
    scores, labels, levels, _ = drawn
    assert stats.auroc(scores, labels) == pytest.approx(metrics.roc_auc_score(labels, scores))
    ranking, areas, weights = stats.rank_within(scores, labels, levels), [], []
    for level, value in enumerate(ranking.value):
        own = labels[levels == level]
        if own.all() or not own.any():
            assert np.isnan(value)
            continue
        areas.append(metrics.roc_auc_score(own, scores[levels == level]))
        weights.append(own.sum() * (~own).sum() / len(own))
        assert value == pytest.approx(areas[-1])
    assume(areas)
    assert ranking.average() == pytest.approx(np.average(areas, weights=weights))


@given(patients())
def test_concordance_counts_comparable_pairs(drawn):
    risks, events, levels, times = drawn
    comparable = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
    assert stats.concordance(risks, events, times) == pytest.approx(won(risks, risks)[comparable].mean())
    within = comparable & (levels[:, None] == 1) & (levels == 1)
    assume(within.any())
    assert stats.rank_within(risks, events, levels, times).value[1] == pytest.approx(
        won(risks, risks)[within].mean()
    )


@given(patients())
def test_delong_follows_its_definition(drawn):
    first, labels, _, second = drawn
    wins = np.array([won(scores[labels], scores[~labels]) for scores in (first, second)])
    covariance = np.cov(wins.mean(axis=2)) / labels.sum() + np.cov(wins.mean(axis=1)) / (~labels).sum()
    assert stats.rank_within(first, labels).variance[0] == pytest.approx(covariance[0, 0])
    z = (wins[0].mean() - wins[1].mean()) / np.sqrt([1, -1] @ covariance @ [1, -1])
    assert stats.delong_test(first, second, labels).p == pytest.approx(2 * scipy_stats.norm.sf(abs(z)))


@pytest.mark.parametrize("survival", [False, True])
def test_intervals_cover_the_truth(survival):
    random = np.random.default_rng(1)

    def draw(n):
        risk = random.normal(size=n)
        death, end = random.exponential(np.exp(-risk)), random.exponential(1, n)
        return risk, death < end, np.minimum(death, end) if survival else None

    truth = stats.auroc_interval(*draw(60_000)).value
    covered = [
        low <= truth <= high for _, low, high in (stats.auroc_interval(*draw(100)) for _ in range(400))
    ]
    assert 0.92 <= np.mean(covered) <= 0.98


def test_perfect_separation_of_few_patients_is_not_certain():
    few, many = (stats.auroc_interval(np.arange(2 * n), np.arange(2 * n) >= n) for n in (3, 300))
    assert few.value == few.high == 1
    assert few.low < 0.6 < 0.98 < many.low < 1


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_benjamini_hochberg(p):
    q = stats.benjamini_hochberg([np.nan, *p])
    assert np.isnan(q[0])
    assert q[1:] == pytest.approx(scipy_stats.false_discovery_control(p))


@given(st.lists(st.tuples(*[st.integers(0, 12) | st.integers(0, 3000)] * 4), min_size=1, max_size=12))
def test_fisher(tables):
    expected = [scipy_stats.fisher_exact(np.reshape(table, (2, 2))).pvalue for table in tables]
    assert association.fisher_exact(np.array(tables).T) == pytest.approx(expected, rel=1e-6, abs=1e-290)


def test_odds_change_is_near_breslow_day():
    first, second = np.array([[80, 120, 100, 400]]).T, np.array([[60, 150, 110, 380]]).T
    expected = sm.stats.StratifiedTable([first.reshape(2, 2), second.reshape(2, 2)]).test_equal_odds().pvalue
    assert association.odds_change_test(first, second)[1][0] == pytest.approx(expected, rel=0.05)


def test_independence_is_pearsons_in_a_full_table_and_calibrated_in_a_sparse_one():
    random = np.random.default_rng(0)
    first, second = random.integers(3, size=(2, 5000))
    expected = scipy_stats.chi2_contingency(pd.crosstab(first, second)).pvalue
    assert association.independence_test(first, second) == pytest.approx(expected, abs=0.002)
    sites, rare = random.zipf(1.4, 400).clip(max=60), np.arange(400) < 20
    assert (
        np.mean([association.independence_test(random.permutation(rare), sites) < 0.05 for _ in range(2000)])
        < 0.07
    )


@given(patients())
def test_dependence_in_one_block_is_kruskal_wallis_and_spearman(drawn):
    scores, _, levels, numbers = drawn
    block = np.zeros_like(levels)
    expected = scipy_stats.kruskal(*(scores[levels == level] for level in np.unique(levels)))
    assert dependence.level_test(scores, levels, block).p == pytest.approx(expected.pvalue)
    rho = scipy_stats.spearmanr(scores, numbers).statistic
    assert dependence.trend_test(scores, numbers, block).statistic == pytest.approx(
        (len(scores) - 1) * rho**2
    )


@given(patients(fewest=40))
def test_two_levels_give_van_elteren(drawn):
    scores, labels, levels, _ = drawn
    levels, excess, variance = levels % 2, 0, 0
    for side in (labels, ~labels):
        ranks, n, m = scipy_stats.rankdata(scores[side]), side.sum(), levels[side].sum()
        excess += (ranks[levels[side] == 1].sum() - m * (n + 1) / 2) / (n + 1)
        variance += m * (n - m) * scipy_stats.tiecorrect(ranks) / (12 * (n + 1))
    assert dependence.level_test(scores, levels, labels * 1).statistic == pytest.approx(excess**2 / variance)


@given(patients(fewest=60))
def test_shift_comes_from_a_least_squares_fit(drawn):
    scores, labels, levels, _ = drawn
    levels = levels % 2
    scores = scores + 0.7 * levels
    fit = sm.OLS(scores, sm.add_constant(np.c_[labels, levels].astype(float))).fit()
    offset = np.sqrt(max(fit.params[2] ** 2 - fit.bse[2] ** 2, 0)) * levels.std()
    assert dependence.score_shift(scores, labels, levels, labels * 1) == pytest.approx(
        2 * offset / abs(fit.params[1])
    )


@given(patients())
def test_baseline_is_linear_svc(drawn):
    _, labels, levels, _ = drawn
    one_hot = np.eye(levels.max() + 2)
    expected = LinearSVC(tol=1e-10, dual=False).fit(one_hot[levels], labels).decision_function(one_hot)
    assert baseline.one_hot_svm(labels, levels, len(one_hot)) == pytest.approx(expected, abs=1e-5)


@given(patients(fewest=50))
def test_calibration(drawn):
    logits, labels, _, _ = drawn
    assume(logits[labels].min() < logits[~labels].max())
    chances = 1 / (1 + np.exp(-logits))
    found = group_calibration(chances, labels, np.zeros(len(labels), int))
    assert found.brier[0] == pytest.approx(metrics.brier_score_loss(labels, chances))
    assert found.slope[0] == pytest.approx(
        sm.Logit(labels, sm.add_constant(logits)).fit(disp=0).params[1], abs=1e-4
    )


@given(patients(fewest=30))
def test_survival(drawn):
    _, events, levels, times = drawn
    curve, expected = stats.kaplan_meier(events, times), SurvfuncRight(times, events)
    assert curve.survival[np.isin(curve.times, expected.surv_times)] == pytest.approx(expected.surv_prob)
    assert stats.logrank_test(levels, events, times).p == pytest.approx(survdiff(times, events, levels)[1])


def test_cox_finds_the_planted_hazard_ratio():
    random = np.random.default_rng(0)
    x = random.normal(size=1500)
    fit = stats.cox_regression(pd.DataFrame({"x": x}), np.ones(1500), random.exponential(2.0**-x))
    assert 1.8 < fit["low"][0] < 2 < fit["high"][0] < 2.25


def test_classes():
    random = np.random.default_rng(0)
    truth = random.integers(5, size=200)
    scores = np.eye(5)[truth] + random.normal(size=(200, 5))
    assert (
        classes.confusion_matrix(scores, truth) == metrics.confusion_matrix(truth, scores.argmax(1))
    ).all()
    assert classes.top_k_accuracy(scores, truth, 3) == pytest.approx(
        metrics.top_k_accuracy_score(truth, scores, k=3)
    )
    assert classes.top_k_accuracy(scores * 0, truth, 1) == pytest.approx(0.2)
    table = classes.per_class(scores, truth, list("abcde"))
    assert table["sensitivity"].tolist() == pytest.approx(
        metrics.recall_score(truth, scores.argmax(1), average=None)
    )
    assert table["specificity"][2] == pytest.approx(metrics.recall_score(truth != 2, scores.argmax(1) != 2))


def test_the_smallest_drop_is_shown_about_four_times_in_five():
    pairs, sizes, labels = np.array([60.0 * 90]), np.array([150]), np.arange(150) < 60
    (drop,) = power.smallest_drop(0.85, pairs, sizes, 0.05)
    assert power.patients_needed(0.85, drop, pairs, sizes, 0.05)[0] == pytest.approx(150, abs=4)
    random = np.random.default_rng(0)
    null, real = (
        np.array(
            [
                stats.auroc(labels * 2**0.5 * scipy_stats.norm.ppf(area) + random.normal(size=150), labels)
                for _ in range(600)
            ]
        )
        for area in (0.85, 0.85 - drop)
    )
    assert 0.75 <= (real < np.quantile(null, 0.025)).mean() <= 0.9


def test_roles_of_usual_column_names():
    roles = {
        "Tissue Source Site": "site",
        "centre_id": "site",
        "Neoplasm Histologic Grade": "grade",
        "ajcc_pathologic_tumor_stage": "stage",
        "Neoplasm Disease Stage American Joint Committee on Cancer Code": "stage",
        "TMB (nonsynonymous)": "tmb",
        "age_at_diagnosis": "age",
        "GENDER": "sex",
        "ScannerModel": "scanner",
    }
    assert {name: role_of(name) for name in roles} == roles
    assert not any(map(role_of, ["primary_site", "percentage", "pT stage", "trace", "upgrade"]))
