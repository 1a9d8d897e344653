"""Strangers' analyses."""

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from histovault.auditing.runner import checked_evidence
from histovault.auditing.samples import sample_inputs
from histovault.plugin import AnalysisSpec, Evidence
from histovault.plugin.catalogue import Catalogue
from histovault_plugins.analyses.specs import register_analyses
from support.audits import QUICK, finding, predictions


def audit(run, scope="case", table=None, **options):
    spec = AnalysisSpec(name="mine", run=run, scope=scope, settings={"limit": 0.1})
    table = predictions() if table is None else table
    return hv.audit(table, "y", "P_y", ["site", "age"], plugins=[spec], **QUICK | options)


def mean_scores(case):
    means = np.bincount(case.levels, case.scores) / np.bincount(case.levels)
    return Evidence(
        values={"spread": np.ptp(means)},
        strata={"mean_score": means},
        tables={"Mean <b>scores</b>": pd.DataFrame({"level": case.level_names, "mean": means})},
        figures={"Bars": lambda axes: axes.bar(["$x_$", *case.level_names[1:]], means)},
        verdict="confounded" if np.ptp(means) > case.settings["limit"] else "clear",
        reason="The mean scores differ.",
    )


def test_it_appears_in_the_report_and_can_worsen_the_verdict(tmp_path):
    result = audit(mean_scores, report=tmp_path, **{"mine.limit": "0.07"})
    assert result.findings["verdict"].tolist() == ["confounded", "clear"]
    assert "The mean scores differ." in finding(result, "site")["reason"]
    assert result.strata["mean_score"].notna().all()
    page = result.report.read_text(encoding="utf-8")
    assert "Mean &lt;b&gt;scores" in page and "spread" in page and page.count("<img") == 2
    assert len(pd.read_csv(tmp_path / "mean-b-scores-b.csv")) == 6
    assert audit(mean_scores, **{"mine.limit": 0.9}).verdict == "clear"


def test_it_can_neither_clear_a_model_nor_overwrite_its_numbers():
    values = {"gap": 0, "shift": 0, "q": 1, "p": 1, "verdict": "clear", "decides": False}
    result = audit(lambda case: Evidence(values=values, verdict="clear"), table=predictions(site_effect=2))
    assert result.verdict == "confounded" and finding(result, "site")["gap_mine"] == 0


def test_its_verdict_is_corrected_for_the_number_of_tests():
    def run(p):
        return audit(lambda case: Evidence(verdict="confounded", p=p if case.by == "site" else 0.9)).verdict

    assert [run(0.04), run(0.02), run(np.nan)] == ["clear", "confounded", "inconclusive"]


def test_one_on_the_whole_target_gets_a_finding_of_its_own(tmp_path):
    result = audit(
        lambda target: Evidence(verdict="inconclusive", reason="Too few."), "target", report=tmp_path
    )
    assert result.verdict == finding(result, "mine")["verdict"] == "inconclusive"
    assert "Too few." in result.report.read_text(encoding="utf-8")


@pytest.mark.parametrize("scope", ["case", "target"])
@pytest.mark.parametrize(
    "run",
    [
        lambda subject: 1 / 0,
        lambda subject: "confounded",
        lambda subject: Evidence(verdict="bad"),
        lambda subject: Evidence(strata={"x": [1] * 9}),
        lambda subject: Evidence(values={"p": "small"}),
        lambda subject: subject.scores.fill(0),
    ],
)
def test_one_that_fails_makes_the_audit_inconclusive(run, scope):
    result = audit(run, scope)
    assert set(result.findings["verdict"]) == {"inconclusive"}
    assert "'mine' failed" in result.failures[0] and "'mine' failed" in str(result)
    assert finding(result, "site")["adjusted_auroc"] > 0.85


def test_a_failure_does_not_hide_confounding():
    assert audit(lambda case: 1 / 0, table=predictions(site_effect=2)).verdict == "confounded"


def test_a_figure_that_fails_costs_only_itself(tmp_path):
    result = audit(lambda case: Evidence(figures={"Broken": lambda axes: 1 / 0}), report=tmp_path)
    assert "could not be drawn" in result.report.read_text(encoding="utf-8")


@pytest.mark.parametrize("absent", [["strata"], ["dependence"], ["adjusted"], ["signal"], None])
def test_without_a_deciding_analysis_nothing_is_clear(absent, monkeypatch, tmp_path):
    kept = [spec for spec in Catalogue().analyses() if absent and spec.name not in absent]
    monkeypatch.setattr(Catalogue, "analyses", lambda self: kept)
    result = hv.audit(predictions(), "y", "P_y", "site", report=tmp_path, **QUICK)
    assert result.verdict == "inconclusive" and "did not load" in result.findings["reason"][0]


def test_the_built_in_ones_keep_to_the_contract():
    for spec in register_analyses():
        said = [checked_evidence(spec, subject) for subject in sample_inputs(spec.scope)]
        assert spec.name == "losses" or any(evidence.values or evidence.strata for evidence in said)
