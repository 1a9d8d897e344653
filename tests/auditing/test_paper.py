"""The published results of Dawood et al., from their own predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import wilcoxon

import histovault as hv
from histovault.cohort.loading import load_cohort
from support.audits import QUICK, finding, paper_tables


@pytest.mark.parametrize(
    ("cohort", "model", "label", "by", "pooled", "adjusted", "strata", "verdict"),
    [
        ("tcga_brca", "CLAM", "ER", "TP53", 0.873, 0.799, [0.801, 0.799], "confounded"),
        ("tcga_brca", "CLAM", "ER", "grade", 0.876, 0.819, [0.886, 0.766, 0.836], "confounded"),
        ("tcga_brca", "CLAM", "ER", "GATA3", 0.873, 0.872, [0.873, 0.710], "clear"),
        ("tcga_brca", "SGraph", "PR", "CDH1", 0.784, 0.779, [0.798, 0.479], "confounded"),
        ("tcga_colon", "SGraph", "MSI", "HM", 0.872, 0.721, [0.722, 0.721], "confounded"),
        ("tcga_colon", "SGraph", "MSI", "BRAF", 0.885, 0.849, [0.865, 0.811], "confounded"),
    ],
)
def test_reference_rows(data, cohort, model, label, by, pooled, adjusted, strata, verdict):
    table, clinical = paper_tables(data, cohort, f"CTransPath_{model}")
    result = hv.audit(table, label, f"P_{label}", by, cohort=clinical)
    row = finding(result, by)
    assert [row["auroc"], row["adjusted_auroc"]] == pytest.approx([pooled, adjusted], abs=0.00051)
    assert result.strata["auroc"].tolist() == pytest.approx(strata, abs=0.00051)
    assert result.verdict == verdict


def test_only_the_published_test_flags_a_stratum_of_one_negative(data):
    table, clinical = paper_tables(data, "tcga_brca", "CTransPath_CLAM")
    result = hv.audit(table, "ER", by=["GATA3", "TP53", "site"], cohort=clinical)
    mutant = result.strata.iloc[1]
    assert mutant["too_small"] and mutant["q_published"] < 0.05 < mutant["q"]
    assert [finding(result, by)["shift"] for by in ("TP53", "site")] == pytest.approx([0.43, 0.13], abs=0.011)
    assert "0.87 overall, 0.80 among patients with the same TP53 status" in str(result)


@pytest.fixture(scope="module")
def published(data):
    """Every published stratum beside ours. Biomarkers were corrected apart from grade and TMB."""
    table = pd.read_csv(data / "paper" / "published_strata.csv", dtype={"level": str})
    table["biomarker"] = ~table["by"].isin(["grade", "TMB"])
    ours = []
    for (cohort, model), own in table.groupby(["cohort", "model"]):
        joined = load_cohort(paper_tables(data, cohort, model)[: 1 if own["biomarker"].all() else 2]).table
        for (target, biomarker), rows in own.groupby(["target", "biomarker"]):
            by = list(rows["by"].unique())
            columns = joined[[target, f"P_{target}", *by]]
            by = [name.replace("TMB", "TMB:10") for name in by]
            strata = hv.audit(
                columns, target, f"P_{target}", by, permutations=10_000 if biomarker else 100, resamples=100
            ).strata
            ours.append(strata.assign(cohort=cohort, model=model))
    return table.merge(
        pd.concat(ours), "left", ["cohort", "model", "target", "by", "level"], suffixes=("_paper", "")
    )


def test_every_published_auroc(published):
    defined = published["auroc_paper"].notna()
    assert (defined.sum(), (~defined).sum()) == (557, 25)
    assert (published["auroc"] - published["auroc_paper"])[defined].abs().max(skipna=False) <= 0.00051
    assert published["auroc"][~defined].isna().all()
    assert (published["n"].fillna(0) == published["n_paper"]).all()


def test_the_published_test_makes_the_papers_calls(published):
    rows = published[published["biomarker"] & published["q_paper"].notna()]
    assert ((rows["q_published"] < 0.05) == (rows["q_paper"] < 0.05)).mean() >= 0.97


def test_published_log_odds(data, published):
    rows = published[published["log2_odds"].notna()]
    assert len(rows) == 522
    for cohort, own in rows.groupby("cohort"):
        # The paper has one heat map for a cohort, of the patients in its CLAM table.
        pairs = hv.Project().screen(paper_tables(data, cohort, "CTransPath_CLAM")[0]).pairs
        odds = {frozenset(row[:2]): row[2] for row in pairs[["first", "second", "log2_odds"]].to_numpy()}
        ours = [odds[frozenset(pair)] for pair in own[["target", "by"]].to_numpy()]
        assert ours == pytest.approx(own["log2_odds"].tolist(), abs=0.00051)


def test_grade_alone(data):
    table, clinical = paper_tables(data, "tcga_brca", "Grade")
    result = hv.audit(
        table, ["ER", "PR", "TP53"], by="grade", cohort=clinical, fold_column="{label}_fold_idx", **QUICK
    )
    assert result.findings["baseline_auroc"].tolist() == pytest.approx([0.76, 0.70, 0.75], abs=0.01)
    assert result.findings["gain"].abs().max() < 0.01


def test_random_scores_are_not_clear(data):
    table = pd.read_csv(paper_tables(data, "tcga_brca", "CTransPath_CLAM")[0])[["Patient ID", "ER", "GATA3"]]
    for seed in range(5):
        table["P_ER"] = np.random.default_rng(seed).random(len(table))
        result = hv.audit(table, "ER", "P_ER", "GATA3", **QUICK)
        assert result.verdict == "inconclusive"
        assert "chance" in result.findings["reason"][0]


def test_two_models_over_every_target(data):
    first, second = (paper_tables(data, "tcga_brca", model)[0] for model in ("CTransPath_CLAM", "Grade"))
    result = hv.compare(first, second)
    assert len(result.table) == 16
    er = result.table.set_index("target").loc["ER"]
    assert er["auroc_second"] == pytest.approx(0.748, abs=0.001)
    assert er["p_delong"] < 1e-6 and er["p_bootstrap"] < 0.01
    assert result.wilcoxon_p == pytest.approx(
        wilcoxon(result.table["auroc_first"], result.table["auroc_second"]).pvalue
    )


@pytest.mark.parametrize(
    ("cohort", "rows"),
    [
        (
            "tcga_brca",
            {"CDH1": (0.85, "independent"), "TP53": (0.81, "independent"), "ER": (0.87, "independent")},
        ),
        ("tcga_colon", {"BRAF": (0.74, "unproven"), "RNF43": (0.73, "unproven")}),
    ],
)
def test_reference_signals(data, cohort, rows):
    table, clinical = paper_tables(data, cohort, "CTransPath_CLAM")
    result = hv.audit(table, list(rows), cohort=clinical, **QUICK)
    assert result.metrics["auroc"].tolist() == pytest.approx(
        [auroc for auroc, _ in rows.values()], abs=0.0051
    )
    assert result.joint["signal"].tolist() == [signal for _, signal in rows.values()]
