"""Multi-class, several targets and survival."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import survdiff

import histovault as hv
from support.audits import QUICK, finding, predictions

NAMES = ["MSI/dMMR", "MSS", "not MSS"]


def origins(n=900, site_of=None):
    """Two classes are alike, and the site goes with them, but no score leans on the site."""
    random = np.random.default_rng(0)
    truth = random.integers(3, size=n)
    scores = np.array([[2.5, 1.5, 0], [1.5, 2.5, 0], [0, 0, 2.5]])[truth] + random.normal(size=(n, 3))
    site = (
        (random.random(n) < np.array([0.5, 0.8, 0.2])[truth]) * 1
        if site_of is None
        else site_of(truth, random)
    )
    table = pd.DataFrame(scores, columns=[f"P_origin_{name}" for name in NAMES])
    return table.assign(patient=range(n), origin=np.array(NAMES)[truth], site=site), truth, scores


def test_each_class_stands_against_the_rest(tmp_path):
    table, truth, scores = origins()
    result = hv.audit(table.iloc[:, ::-1], "origin", report=tmp_path, **QUICK)
    assert result.findings["class"].tolist() == NAMES
    assert result.findings["auroc"].tolist() == pytest.approx(
        [metrics.roc_auc_score(truth == k, scores[:, k]) for k in range(3)]
    )
    assert "confounded" not in set(result.findings["verdict"])
    assert (
        result.tables["Confusion matrix"][NAMES] == metrics.confusion_matrix(truth, scores.argmax(1))
    ).all(axis=None)
    assert result.metrics["top_1"][0] == pytest.approx((scores.argmax(1) == truth).mean())
    assert all(
        word in result.report.read_text(encoding="utf-8") for word in ("Confusion matrix", "specificity")
    )


def test_scores_are_not_matched_to_classes_by_order():
    table = origins()[0]
    table.columns = ["a", "b", "c", *table.columns[3:]]
    with pytest.raises(hv.InputError, match="End each score's name with its class"):
        hv.audit(table, "origin", ["a", "b", "c"])


@pytest.mark.parametrize("mixed", [0, 15])
def test_it_says_when_site_and_origin_cannot_be_told_apart(mixed):
    def site_of(truth, random):
        return np.where(np.arange(len(truth)) < mixed, 99, 4 * truth + random.integers(4, size=len(truth)))

    result = hv.audit(origins(site_of=site_of)[0], "origin", **QUICK)
    assert set(result.findings["verdict"]) == {"inconclusive"}
    assert "site and origin cannot be told apart for 3 of 3 classes" in str(result)


def test_every_target_of_a_table_with_missing_labels(tmp_path):
    table, other = predictions(), predictions(site_effect=2)
    table = table.assign(z=other["y"].mask(other.index < 100), P_z=other["P_y"])
    result = hv.audit(table, by=["site"], report=tmp_path, **QUICK)
    assert result.target_verdicts == {"y": "clear", "z": "confounded"}
    assert result.findings["n"].tolist() == [800, 700]


def survivors(lean, n=900):
    random = np.random.default_rng(0)
    stage, hazard, site = random.integers(3, size=n), random.normal(size=n), random.integers(2, size=n)
    death, end = random.exponential(np.exp(-0.7 * hazard - 0.4 * stage)), random.exponential(1.5, n)
    return pd.DataFrame(
        {
            "patient": [f"p{index:04}" for index in range(n)],
            "months": np.minimum(death, end),
            "status": np.where(death < end, "dead", "alive"),
            "risk": hazard + lean * site,
            "site": site,
            "stage": np.array(
                [["Stage IA", "Stage IIA", "Stage III"], ["Stage I", "Stage IIB", "Stage IIIC"]]
            )[site, stage],
            "age": random.integers(40, 80, n),
            "sex": random.choice(["female", "male"], n),
            "fold": np.arange(n) % 3,
        }
    )


def test_survival(tmp_path):
    table, columns = survivors(lean=0), {"score": "risk", "time": "months", "event": "status", **QUICK}
    result = hv.audit(table, fold_column="fold", report=tmp_path, **columns)
    assert set(result.findings["by"]) == {"site", "stage", "sex", "age"}
    assert finding(result, "site")["verdict"] == "clear" and 0.63 < result.metrics["auroc"][0] < 0.72
    tests = result.tables["Log-rank tests"].set_index("patients")
    assert tests.index.tolist() == ["All patients", "Stage I", "Stage II", "Stage III"]
    table["high"] = table["risk"] > table.groupby("fold")["risk"].transform("median")
    second = table[table["stage"].isin(["Stage IIA", "Stage IIB"])]
    expected = survdiff(second["months"], second["status"] == "dead", second["high"])[1]
    assert tests.loc["Stage II", "p"] == pytest.approx(expected, rel=1e-3)
    cox = result.tables["Cox regression"].query("model == 'adjusted'").set_index("term")
    by_fold = table.groupby("fold")["risk"]
    terms = {
        "risk score, per SD": (table["risk"] - by_fold.transform("mean")) / by_fold.transform("std"),
        "age, per 10": table["age"] / 10,
        "sex male against female": table["sex"] == "male",
        "stage II against I": table.index.isin(second.index),
        "stage III against I": table["stage"].str.contains("III"),
    }
    fit = PHReg(table["months"], pd.DataFrame(terms, dtype=float), table["status"] == "dead").fit()
    assert cox["hazard_ratio"].to_dict() == pytest.approx(dict(zip(terms, np.exp(fit.params), strict=True)))
    assert set(cox["adjusted_for"]) == {"age, sex, stage"}
    assert len(list(tmp_path.glob("figures/kaplan-meier*.svg"))) == 4
    assert hv.audit(survivors(lean=1), by="site", **columns).verdict == "confounded"


def test_the_hazard_ratio_is_adjusted_for_what_was_asked():
    table = survivors(lean=0)
    table["grade"] = np.where(table["risk"] + np.random.default_rng(1).normal(size=900) > 0, "G3", "G1")
    result = hv.audit(table, score="risk", time="months", event="status", by=["grade", "age"], **QUICK)
    cox = result.tables["Cox regression"].query("model == 'adjusted'")
    terms = [table["risk"] / table["risk"].std(), table["grade"] == "G3", table["age"] / 10]
    fit = PHReg(table["months"], np.array(terms, float).T, table["status"] == "dead").fit()
    assert cox["hazard_ratio"].tolist() == pytest.approx(np.exp(fit.params))
    assert set(cox["adjusted_for"]) == {"grade, age"} and "adjusted for grade, age." in str(result)


def test_a_baseline_below_chance_adds_nothing_to_the_gain():
    table = survivors(lean=0)
    # In each fold the variable goes with survival in the way that the other fold does not.
    table["fold"] = np.arange(900) % 2
    table["grade"] = ((table["months"] < table["months"].median()) ^ (table["fold"] == 1)) * 1
    result = hv.audit(
        table, score="risk", time="months", event="status", by="grade", fold_column="fold", **QUICK
    )
    row = finding(result, "grade")
    assert row["baseline_auroc"] == 0.5 and row["gain"] == pytest.approx(row["auroc"] - 0.5, abs=0.01)
    assert "grade alone does no better than chance" in str(result)
