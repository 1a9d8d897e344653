"""Audits of users' own tables of predictions."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit

import histovault as hv
from support.audits import QUICK, finding, predictions

FROZEN = Path(__file__).parent / "frozen_v1"


def audit(table, by="site", **options):
    return hv.audit(table, "y", "P_y", by, **QUICK | options)


def test_an_honest_model_is_clear_and_a_leaning_one_is_confounded():
    assert audit(predictions()).verdict == "clear"
    result = audit(predictions(site_effect=1.5), ["site", "age"])
    assert result.verdict == "confounded"
    assert result.findings["verdict"].tolist() == ["confounded", "clear"]
    assert "Confounded by site. Clear of age." in str(result)


def test_few_patients_and_inverted_scores_are_inconclusive():
    assert audit(predictions(n=24)).verdict == "inconclusive"
    table = predictions()
    assert "below chance" in finding(audit(table.assign(P_y=1 - table["P_y"])), "site")["reason"]


def test_several_rows_of_a_patient_count_once_in_any_order():
    table = predictions(200, site_effect=0.3)
    slides = pd.concat([table.assign(slide=table["patient"] + f"-{copy}") for copy in range(5)])
    once, repeated = (
        audit(table, ["site", "age"]),
        audit(slides.sample(frac=1, random_state=0), ["site", "age"]),
    )
    pd.testing.assert_frame_equal(once.findings, repeated.findings, check_exact=True)
    pd.testing.assert_frame_equal(once.strata, repeated.strata, check_exact=True)


def test_row_order_does_not_matter_without_ids_either():
    table = predictions(200).drop(columns="patient").round(1)
    shuffled = table.sample(frac=1, random_state=0).reset_index(drop=True)
    first, second = (audit(rows, ["site", "age"]) for rows in (table, shuffled))
    pd.testing.assert_frame_equal(first.findings, second.findings, check_exact=True)
    assert (first.strata["q"] != audit(table, ["site", "age"], seed=1).strata["q"]).any()


def test_numbers_are_cut_and_missing_values_counted():
    table = predictions().assign(batch=np.arange(800) % 15)
    table["age"] = table["age"].mask(table.index < 30)
    result = audit(table, ["age", "age:50,70", "batch:levels"])
    assert result.findings[["levels", "missing"]].to_numpy().tolist() == [[4, 30], [3, 30], [15, 0]]
    cut = result.strata[result.strata["cut"] == "50,70"]
    assert cut["level"].tolist() == ["<=50", ">50 to 70", ">70"]
    assert cut["n"].iloc[0] == (table["age"] <= 50).sum()


def test_a_number_with_a_few_words_in_it_stays_a_number(caplog):
    table = predictions()
    table["age"] = table["age"].astype(str).mask(table["age"] == 89, "89+")
    assert finding(audit(table, "age"), "age")["levels"] == 4
    assert "89+" in caplog.text


def test_forty_numbered_sites_some_of_one_patient():
    table = predictions().assign(site=np.r_[np.arange(10), 10 + np.arange(790) % 30])
    result = audit(table)
    assert len(result.strata) == 40
    assert result.strata["auroc"][:10].isna().all() and result.strata["too_small"][:10].all()
    assert result.verdict == "clear"


def test_automatic_choice():
    table, random = predictions(), np.random.default_rng(1)
    table = table.assign(
        TP53=np.where(random.random(800) < 0.8, table["y"], 0),
        KRAS=random.integers(2, size=800),
        Gender=random.choice(["F", "M"], 800),
        TMB=random.exponential(8, 800),
        gleason_score=table["y"] + random.integers(6, 10, 800),
        scanner="the only one",
        fold=table["y"] + random.integers(3, size=800),
        P_other=table["y"] + random.random(800),
        complement=1 - table["P_y"],
        y_pred=table["P_y"] > 0.5,
        accession=table["y"].astype(str) + table["patient"],
    )
    result = audit(table, None)
    assert set(result.findings["by"]) == {"site", "TP53", "KRAS", "Gender", "TMB", "gleason_score", "age"}
    assert finding(result, "TMB")["cut"] == "10"


def test_nothing_to_test_against_is_inconclusive(tmp_path):
    result = audit(predictions()[["patient", "y", "P_y"]], None, report=tmp_path)
    assert result.verdict == "inconclusive" and result.findings.empty
    assert "nothing to test against" in result.report.read_text(encoding="utf-8")
    assert audit(predictions().assign(site="one")).verdict == "inconclusive"


def test_a_near_synonym_is_reported_and_decides_nothing():
    table = predictions()
    table["ihc"] = np.where(table.index % 4 == 0, table["P_y"] > 0.5, table["y"])
    assert audit(table, None).verdict == "confounded"
    result = audit(table, None, same_as="ihc")
    assert result.verdict == "clear"
    assert finding(result, "ihc")["verdict"] == "confounded" and not finding(result, "ihc")["decides"]
    assert audit(table, "ihc", same_as="ihc").verdict == "inconclusive"


def test_a_folds_offset_does_not_pass_for_a_site_effect():
    table = predictions(1600).assign(site=np.arange(1600) % 8, fold=np.arange(1600) % 4)
    table["P_y"] += 0.3 * table["fold"]
    unknown, known = finding(audit(table), "site"), finding(audit(table, fold_column="fold"), "site")
    assert (unknown["verdict"], known["verdict"]) == ("confounded", "clear")
    assert known["within_folds"] and known["auroc"] == unknown["auroc"]
    table["P_y"] += 0.3 * (table["site"] > 3)
    assert audit(table, fold_column="fold").verdict == "confounded"


def test_a_site_with_a_fold_to_itself_is_compared_with_the_others():
    table = predictions(1600).assign(site=np.arange(1600) % 4)
    level = finding(audit(table, fold_column="site"), "site")
    assert level["held_out"] and level["verdict"] == "clear"
    assert (
        audit(table.assign(P_y=table["P_y"] + 0.3 * table["site"]), fold_column="site").verdict
        == "confounded"
    )
    table.loc[table["site"] == 0, "P_y"] = np.random.default_rng(0).permutation(table["P_y"][::4])
    assert "where site is 0" in finding(audit(table, fold_column="site"), "site")["reason"]


def test_a_fold_whose_model_is_steeper_is_no_site_effect():
    random = np.random.default_rng(0)
    site, label = np.arange(2000) % 4, random.random(2000) < 0.8
    logits = np.array([0.3, 0.7, 1, 2])[site] * (1.2 * label + random.normal(size=2000))
    for fold in range(4):  # each model's intercept gives the share of positives
        own = logits[site == fold]
        logits[site == fold] += brentq(lambda shift, own=own: expit(own + shift).mean() - 0.8, -9, 9)
    table = pd.DataFrame({"patient": range(2000), "y": label, "site": site, "P_y": expit(logits)})
    row = finding(audit(table, fold_column="site"), "site")
    assert row["verdict"] == "clear" and row["q"] > 0.2


def test_the_prior_that_a_fold_learned_elsewhere_is_no_site_effect():
    random = np.random.default_rng(0)
    site = np.arange(1200) % 2
    label = random.random(1200) < np.where(site, 0.75, 0.25)
    evidence = 2 * (2 * label - 1 + random.normal(size=1200))
    table = pd.DataFrame({"patient": range(1200), "y": label, "site": site})
    for prior, verdict in ((-1, "clear"), (0, "clear"), (1, "confounded")):
        scores = 1 / (1 + np.exp(-evidence - prior * np.log(3) * (2 * site - 1)))
        assert audit(table.assign(P_y=scores), fold_column="site").verdict == verdict


def test_losses_that_go_with_label_or_site_are_named():
    table = predictions()
    table.loc[(table["y"] == 1) & (table.index % 3 == 0), "P_y"] = np.nan
    table["y"] = table["y"].mask((table["site"] == "south") & (table.index % 3 == 1))
    result = audit(table)
    lost = result.tables["Patients lost"].set_index(["lost_because", "compared_by"])
    assert lost.loc[("no score", "the label"), "q"] < 1e-6
    assert lost.loc[("no label", "site"), "most_lost"].startswith("'south'")
    assert result.metrics["n"][0] + result.metrics["lost"][0] == 800
    assert "go with the label" in str(result)


def test_a_site_of_one_lost_patient_is_not_named_before_a_large_loss():
    table = predictions()
    table["y"] = table["y"].mask(table.index.isin(table.index[table["site"] == "south"][:30]))
    table.loc[table.index[table["y"].isna()][0], "site"] = "lone"
    lost = audit(table).tables["Patients lost"].set_index(["lost_because", "compared_by"])
    assert lost.loc[("no label", "site"), "most_lost"].startswith("'south' (29 of")


def test_a_table_in_place_of_a_model_is_pointed_to_its_option(cli, tmp_path):
    predictions().to_csv(tmp_path / "scores.csv", index=False)
    outcome = cli("audit", tmp_path / "scores.csv")
    assert outcome.status == 2 and "--predictions" in outcome.err
    table = predictions()
    assert not audit(table.assign(P_y=table["P_y"].mask(table.index % 10 == 0))).cautions


def test_tmb_from_a_maf_leaves_out_the_target_and_silent_variants(tmp_path):
    table = (
        predictions(40).rename(columns={"y": "BRAF"}).assign(patient=[f"TCGA-AA-{n:04}" for n in range(40)])
    )
    variants = {
        0: [("TTN", "Missense_Mutation")] * 301,
        1: [("TTN", "Missense_Mutation")] * 300 + [("BRAF", "Missense_Mutation"), ("TTN", "Silent")],
        2: [("TTN", "Silent")],
    }
    lines = ["#version 2.4", "Hugo_Symbol\tStart_Position\tVariant_Classification\tTumor_Sample_Barcode"]
    for patient, own in variants.items():
        lines += [
            f"{gene}\t{at}\t{kind}\tTCGA-AA-{patient:04}-01A-11D-A12B-09"
            for at, (gene, kind) in enumerate(own)
        ]
    (tmp_path / "a.maf.gz").write_bytes(gzip.compress("\n".join([*lines, lines[400]]).encode()))
    result = hv.audit(table, "BRAF", "P_y", "site", maf=tmp_path / "a.maf.gz", **QUICK)
    assert result.strata.query("by == 'TMB'")[["level", "n"]].to_numpy().tolist() == [["<=10", 2], [">10", 1]]
    assert finding(result, "TMB")["missing"] == 37
    (tmp_path / "b.maf").write_text("gene,sample\nTTN,a\n")
    with pytest.raises(hv.InputError, match="Hugo_Symbol"):
        hv.audit(table, "BRAF", "P_y", maf=tmp_path / "b.maf")


@settings(max_examples=15)
@given(st.integers(2, 14), st.integers(0, 10_000), st.sampled_from(["binary", "survival"]))
def test_no_tiny_table_breaks_an_analysis_or_the_report(tmp_path_factory, n, seed, task):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "patient": range(n),
            "y": np.r_[0, 1, random.integers(2, size=n - 2)],
            "P_y": random.choice([0, 0.5, 1][: random.integers(1, 4)], n),
            "t": np.r_[2, 0, random.integers(3, size=n - 2)],
            "site": random.choice(["a", "b", "c", None], n),
            "stage": random.choice(["I", "II", None], n),
            "age": random.random(n),
            "empty": None,
            "fold": random.integers(3, size=n),
        }
    )
    columns = {"label": "y"} if task == "binary" else {"time": "t", "event": "y"}
    options = {"fold_column": "fold", "report": tmp_path_factory.mktemp("report"), **columns, **QUICK}
    result = hv.audit(table, score="P_y", by=["site", "age", "empty"], **options)
    assert not result.failures
    assert result.verdict != "clear"
    assert "nan" not in str(result)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--by", "sight"], "Did you mean 'site'"),
        (["--by", "age:old"], "age:10"),
        (["--by", "site:3"], "must hold numbers"),
        (["--by", "y"], "the target itself"),
        (["--label", "site"], "--score"),
        (["--label", "site", "--score", "P_y"], "--positive"),
        (["--label", "age", "--score", "P_y"], "is a number"),
        (["--label", "y", "--score", "site"], "must hold numbers"),
        (["--time", "age"], "--event"),
        (["--permutations", "1000000000"], "permutations"),
        (["--set", "gaps=1"], "Did you mean 'gap'"),
        (["--set", "by=1"], "no 'audit' setting"),
        (["--maf", "none.maf"], "does not exist"),
        (["model"], "either a MODEL"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, remedy):
    predictions(60).to_csv("p.csv", index=False)
    outcome = cli("audit", "--predictions", "p.csv", *arguments)
    assert outcome.status == 2 and remedy in outcome.err
    assert not Path("vault").exists()


def test_too_many_levels_are_refused():
    with pytest.raises(hv.InputError, match="at most 2,000"):
        audit(predictions(2500), "P_y:levels")


def test_the_command_writes_a_report_and_json(cli):
    table = predictions(site_effect=1.5)
    table[["patient", "y", "P_y"]].to_csv("p.csv", index=False)
    table[["patient", "site"]].to_csv("clinical.csv", index=False)
    command = "audit --predictions p.csv --label y --score P_y --cohort clinical.csv --by site"
    outcome = cli(*command.split(), "--json")
    assert outcome.status == 0 and outcome.json["verdict"] == "confounded"
    assert outcome.json["findings"][0].keys() >= {"target", "by", "verdict", "auroc", "adjusted_auroc", "q"}
    assert outcome.json["strata"][0].keys() >= {
        "target",
        "by",
        "level",
        "n",
        "positives",
        "auroc",
        "q",
        "q_published",
    }
    assert hv.read_audit(outcome.json["report"]).findings["gap"][0] == outcome.json["findings"][0]["gap"]
    lenient = cli(*command.split(), "--set", "gap=0.5", "--set", "shift=5", "--report", "mine.html")
    assert lenient.out.startswith("Verdict: clear")
    assert hv.read_audit("mine.html").settings["gap"] == 0.5


def test_comparing_two_models(cli):
    table = predictions()
    table["P_weak"] = table["P_y"] + np.random.default_rng(0).normal(0, 0.3, 800)
    table.to_csv("a.csv", index=False)
    table.assign(P_y=table["P_weak"])[100:].sample(frac=1, random_state=0).to_csv("b.csv", index=False)
    (row,) = cli("compare", "a.csv", "b.csv", "--json").json["comparisons"]
    assert row["n"] == 700 and row["low"] > 0.03 and row["p_delong"] < 1e-6
    assert hv.compare(table[100:], label="y", second_score="P_weak").table["difference"][0] == pytest.approx(
        row["difference"]
    )
    with pytest.raises(hv.InputError, match="disagree on 'y'"):
        hv.compare(table, table.assign(y=table["y"][::-1].to_numpy()))


def test_a_version_1_audit_is_read_and_repeats(tmp_path):
    saved = hv.read_audit(FROZEN)
    again = hv.audit(FROZEN / "predictions.csv", "y", by="site", **saved.settings)
    assert saved.verdict == again.verdict == "confounded"
    for name, columns in {
        "findings": ["gap_low", "shift", "q", "gain"],
        "strata": ["auroc", "q", "q_published"],
    }.items():
        assert getattr(again, name)[columns].to_numpy() == pytest.approx(
            getattr(saved, name)[columns].to_numpy()
        )
    newer = Path(shutil.copy(FROZEN / "audit.json", tmp_path))
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"format": 2}))
    with pytest.raises(hv.InputError, match="format version 2"):
        hv.read_audit(newer)


def test_an_audit_imports_only_what_it_needs(tmp_path):
    script = (
        "import sys, histovault as hv; assert not {'pandas', 'numba'} & set(sys.modules);"
        f"hv.audit({str(FROZEN / 'predictions.csv')!r}); assert 'jinja2' not in sys.modules;"
        "print({'matplotlib', 'torch', 'mlflow', 'sklearn', 'statsmodels', 'dask'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "set()"
    assert not list(tmp_path.iterdir())
