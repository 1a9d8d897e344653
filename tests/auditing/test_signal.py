"""The test against all variables together."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from statsmodels.duration.hazard_regression import PHReg

import histovault as hv
from histovault.stats.joint import Terms, joint_test, overlap_auroc, overlap_concordance
from support.audits import QUICK


def clinic(n=700, seed=0, sites=6, base=-0.5):
    """Columns, and the log odds that they give."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"site": random.integers(sites, size=n), "grade": random.integers(3, size=n)})
    table["age"] = random.normal(60, 10, n)
    odds = base + random.normal(size=sites)[table["site"]] + table["grade"] - 1 + (table["age"] - 60) / 12
    return table.rename_axis("patient"), odds.to_numpy(), random


def test_the_figures_agree_with_scikit_learn():
    table, odds, random = clinic(2000)
    table["y"] = random.random(2000) < expit(odds)
    table["z"] = odds + table["y"] + random.normal(size=2000)
    (joint,) = hv.audit(table, "y", "z", **QUICK).joint.to_dict("records")
    known = pd.get_dummies(table[["site", "grade"]].astype(str)).assign(age=(table["age"] - 60) / 10)
    chance = LogisticRegression(C=1000).fit(known, table["y"]).predict_proba(known)[:, 1]
    assert (joint["signal"], sorted(joint["variables"])) == ("independent", ["age", "grade", "site"])
    expected = roc_auc_score(table["y"], table["z"], sample_weight=abs(table["y"] - chance))
    assert joint["joint_auroc"] == pytest.approx(expected, abs=0.005)
    for name, columns in (("known_auroc", known), ("combined_auroc", known.assign(z=table["z"]))):
        expected = cross_val_score(LogisticRegression(), columns, table["y"], scoring="roc_auc").mean()
        assert joint[name] == pytest.approx(expected, abs=0.01)


def test_the_weighted_areas_agree_with_counting_pairs():
    random = np.random.default_rng(0)
    scores, labels, weights = random.integers(8, size=60) * 1.0, random.random(60) < 0.5, random.random(60)
    assert overlap_auroc(scores, labels, weights) == pytest.approx(
        roc_auc_score(labels, scores, sample_weight=weights)
    )
    times = random.random(60)
    at_risk = times >= times[:, None]
    pairs = (
        labels[:, None] * (times > times[:, None]) * weights / (at_risk @ weights / at_risk.sum(1))[:, None]
    )
    wins = (np.sign(scores[:, None] - scores) + 1) / 2
    found = overlap_concordance(scores, labels, times, np.log(weights))
    assert found == pytest.approx((pairs * wins).sum() / pairs.sum())


@pytest.mark.parametrize(
    ("task", "options"), [("binary", {}), ("binary", {"sites": 40, "base": -4}), ("survival", {})]
)
def test_scores_made_of_the_variables_alone_are_not_independent(task, options):
    table, odds, random = clinic(**options)
    quartiles = pd.qcut(table["age"], 4, labels=False)
    terms = Terms.of([table["site"], table["grade"], quartiles], [table["age"].to_numpy()], 700)
    tests = []
    for _ in range(80):
        onsets, ends = random.exponential(np.exp(-odds)), random.exponential(1, 700)
        times = np.minimum(onsets, ends) if task == "survival" else None
        labels = random.random(700) < expit(odds) if times is None else onsets < ends
        scores = expit(odds + random.normal(size=700))
        tests.append(joint_test(scores[:, None], labels[:, None], terms, times))
    p, joint, known, combined = np.array(tests).T
    assert (p < 0.025).mean() <= 0.025 + 3 * np.sqrt(0.025 * 0.975 / 80)
    assert joint.mean() == pytest.approx(0.5, abs=0.02) and known.mean() > 0.65
    assert (combined - known).mean() == pytest.approx(0, abs=0.015)


def test_survival_agrees_with_a_cox_model():
    table, odds, random = clinic()
    own = random.normal(size=700)
    onsets, ends = random.exponential(np.exp(-odds - 0.2 * own)), random.exponential(1, 700)
    table = table.assign(months=np.minimum(onsets, ends), dead=onsets < ends, risk=odds + own)
    (joint,) = hv.audit(table, score="risk", time="months", event="dead", **QUICK).joint.to_dict("records")
    terms = pd.get_dummies(table[["site", "grade"]].astype(str), drop_first=True).join(table[["age", "risk"]])
    fit = PHReg(table["months"], terms.astype(float), table["dead"]).fit()
    assert joint["signal"] == "independent" and joint["joint_auroc"] > 0.53
    assert np.log10(joint["p"]) == pytest.approx(np.log10(fit.pvalues[-1] / 2), rel=0.3)


def test_the_three_words_and_the_worst_of_several_targets(cli):
    table, odds, random = clinic()
    for name, known, added in (("a", 1, 1), ("b", 1, 0), ("c", 0, 0)):
        table[name] = random.random(700) < expit(odds)
        table[f"P_{name}"] = known * odds + added * table[name] + random.normal(size=700)
    table.to_csv("scores.csv")
    found = cli("audit", "--predictions", "scores.csv", "--permutations", 200, "--json").json
    assert [row["signal"] for row in found["joint"]] == ["independent", "unproven", "none"]
    assert " ".join(found["joint"][0]) == "target signal variables joint_auroc p known_auroc combined_auroc"
    assert found["signal"] == hv.read_audit(found["report"]).signal == "none"
    assert hv.read_audit(found["report"]).joint["variables"][0] == found["joint"][0]["variables"]


def test_a_near_synonym_is_left_out():
    table, odds, random = clinic()
    table["y"] = table["ihc"] = random.random(700) < expit(odds)
    table["z"] = 2 * table["y"] + random.normal(size=700)
    fixed = hv.audit(table, "y", "z", **QUICK)
    assert fixed.signal == "unproven" and fixed.joint["joint_auroc"].isna().all()
    result = hv.audit(table, "y", "z", same_as="ihc", **QUICK)
    assert result.signal == "independent" and "ihc" not in result.joint["variables"][0]


def test_many_classes():
    table, _, random = clinic()
    terms, classes, tests = Terms.of([table["site"], table["grade"]], [], 700), np.eye(3, dtype=bool), []
    for _ in range(40):
        truth = np.where(random.random(700) < 0.6, table["grade"], random.integers(3, size=700))
        scores = 2 * classes[table["grade"]] + random.normal(size=(700, 3))
        tests.append(joint_test(scores, classes[truth], terms))
    assert sum(test.p < 0.025 for test in tests) <= 4
    assert np.mean([test.joint for test in tests]) == pytest.approx(0.5, abs=0.02)
    table[["P_kind_a", "P_kind_b", "P_kind_c"]] = scores + classes[truth]
    result = hv.audit(table.assign(kind=np.array(list("abc"))[truth]), "kind", **QUICK)
    assert result.signal == "independent" and result.joint["joint_auroc"][0] > 0.7
