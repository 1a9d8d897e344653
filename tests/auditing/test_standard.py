"""The standard audit: which columns it tests, and what it needs for `clear`."""

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from histovault.stats.roles import role_of
from support.audits import QUICK, finding, predictions


def audit(table, **options):
    return hv.audit(table, "y", "P_y", **QUICK | options)


@pytest.mark.parametrize(
    "heading",
    [
        "lab",
        "batch",
        "Grade (Nottingham)",
        "CV site",
        "demographic.gender",
        "Einsender",
        "risk group",
        "cv risk",
    ],
)
def test_a_column_is_tested_whatever_its_heading(heading):
    table = predictions()
    table[heading] = np.where(table.index % 2, "one", "other")
    table["P_y"] += 0.3 * (table.index % 2)
    assert finding(audit(table), heading)["verdict"] == "confounded"


@pytest.mark.parametrize(
    ("role", "headings"),
    [
        (
            "site",
            [
                "Medical Center",
                "lab",
                "clinic",
                "Centre No",
                "CV site",
                "tissue_source_site",
                "Cancer Centre",
            ],
        ),
        ("grade", ["Grade (Nottingham)", "diagnoses.tumor_grade"]),
        ("sex", ["demographic.gender"]),
        (
            None,
            [
                "tumor_tissue_site",
                "Primary Site",
                "lab value",
                "days in hospital",
                "Stage (pT)",
                "cancer site",
            ],
        ),
    ],
)
def test_roles(role, headings):
    assert [role_of(heading) for heading in headings] == [role] * len(headings)


def test_numbered_hospitals_under_an_unknown_heading_are_not_taken_for_a_trend():
    table = predictions().assign(Standort=np.arange(800) % 20)
    table["P_y"] += 0.3 * (abs(table["Standort"] - 9.5) < 5)
    row = finding(audit(table), "Standort")
    assert (row["verdict"], row["levels"]) == ("confounded", 20)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %H:%M", "%d-%b-%Y"])
def test_a_drift_over_the_dates_of_scanning_is_found(spelling):
    table = predictions().assign(scanned=pd.date_range("2019-01-01", periods=800).strftime(spelling))
    table["P_y"] += 0.3 * table.index / 400
    row = finding(audit(table), "scanned")
    assert (row["verdict"], row["levels"], row["scores_lowest"][:6]) == ("confounded", 4, "<=2019")


def test_a_site_in_the_body_or_called_other_is_no_hospital():
    table = predictions()
    for values in (["Colon", "rectum"], ["left", "right"], ["Other"] * 9 + ["Leeds"]):
        assert audit(table.assign(site=np.resize(values, 800))).verdict == "inconclusive"
    assert audit(table.assign(site=np.resize(["Liverpool", "Lung Centre"], 800))).verdict == "clear"


def test_follow_up_and_outcomes_are_never_chosen(tmp_path):
    table = predictions()
    outcomes = ["months", "event", "OS_STATUS", "demographic.days_to_death", "PFI.time", "Follow-up (years)"]
    result = audit(table.assign(**dict.fromkeys(outcomes, table["P_y"].round(1))), report=tmp_path)
    assert result.verdict == "clear" and set(result.findings["by"]) == {"site", "age"}
    assert "follow-up and outcomes" in result.report.read_text(encoding="utf-8")


def test_clear_needs_the_site():
    table = predictions().rename(columns={"site": "Einsender"})
    assert audit(table).verdict == "inconclusive" and "--site-column" in str(audit(table))
    assert audit(table, site_column="einsender").verdict == audit(table, single_site=True).verdict == "clear"
    assert audit(table.assign(site="one")).verdict == "inconclusive"
    assert audit(table.assign(**{"hospital number": table["patient"]})).verdict == "inconclusive"
    sparse = audit(table.assign(site=table["Einsender"][:400]))
    assert sparse.verdict == "inconclusive" and "only 50%" in str(sparse)


@pytest.mark.parametrize("column", [None, "left or right"])
def test_tcga_barcodes_give_the_site(column):
    table = predictions(site_effect=1.5)
    table["patient"] = [f"TCGA-{site[:2].upper()}-{at:04}" for at, site in enumerate(table.pop("site"))]
    if column:
        table["site"] = np.where(table.index % 2, "left", "right")
    name = "tissue source site" if column else "site"
    assert finding(audit(table, single_site=True), name)["verdict"] == "confounded"


@pytest.mark.parametrize("heading", ["site", "scanner", "batch"])
def test_sites_scanners_and_batches_are_never_synonyms(heading):
    table = predictions(site_effect=1.5).rename(columns={"site": heading})
    assert (
        audit(table, same_as=heading).verdict
        == audit(table, by=heading, same_as=heading).verdict
        == "confounded"
    )


def test_a_score_cannot_lean_on_what_it_is_unrelated_to():
    random = np.random.default_rng(0)
    scores, cause = random.normal(size=3000), np.arange(3000) % 2
    label = 2 * scores + 3 * cause + random.logistic(size=3000) > 1.5
    table = pd.DataFrame({"patient": range(3000), "y": label, "P_y": scores, "stage": cause, "site": cause})
    result = audit(table, by=["stage", "site"])
    assert finding(result, "stage")["p_within"] < 1e-20
    assert result.findings["verdict"].tolist() == ["clear", "confounded"]


def test_a_thin_column_that_is_unrelated_to_the_label_holds_nothing_back():
    table = predictions()
    result = audit(table.assign(smoker=pd.Series(["yes", "no"] * 4)))
    assert result.verdict == "clear" and "too thin" in result.coverage["y"].passed_over["smoker"]
    assert audit(table.assign(stage=pd.Series(["I", "II"] * 4))).verdict == "inconclusive"


def with_genes(table, count=150):
    genes = np.random.default_rng(1).random((len(table), count)) < 0.25
    return table.join(pd.DataFrame(genes * 1).add_prefix("gene "))


def test_of_many_columns_a_rank_test_finds_those_that_matter():
    table = with_genes(predictions())
    result = audit(table)
    assert result.verdict == "clear" and len(result.findings) < 20
    assert (
        len(result.findings) + len(result.coverage["y"].screened) == len(result.joint["variables"][0]) == 152
    )
    table["P_y"] += 0.15 * table["gene 77"]
    assert audit(table).summary.startswith("confounded by gene 77;")


def test_the_screen_finds_a_weak_stratum_too():
    table = with_genes(predictions(2000))
    rows = table["gene 5"] == 1
    table.loc[rows, "P_y"] = np.random.default_rng(0).permutation(table["P_y"][rows])
    assert "falls to" in finding(audit(table), "gene 5")["reason"]


def test_no_number_of_columns_hides_a_site():
    table = predictions(site_effect=0.3)
    alone, diluted = finding(audit(table), "site"), finding(audit(with_genes(table, 300)), "site")
    assert diluted["q"] == alone["q"] == pytest.approx(alone["p"] / 0.8)


def test_enough_shuffles_are_drawn_for_one_weak_stratum_among_hundreds():
    table = predictions(6000, separation=3).assign(site=np.arange(6000) % 300)
    rows = table["site"] == 7
    table.loc[rows, "P_y"] = 1 - table["P_y"][rows]
    result = audit(table, by="site")
    assert result.verdict == "confounded" and "where site is 7" in finding(result, "site")["reason"]


@pytest.mark.parametrize(
    ("options", "standard"),
    [
        ({}, True),
        ({"seed": 3, "gap": 0.01, "permutations": 10_240, "alpha": 0.1}, True),
        *(
            ({name: value}, False)
            for name, value in {"by": "site", "permutations": 9999, "resamples": 999}.items()
        ),
        *(({name: 0.3}, False) for name in ("gap", "shift", "stratum_drop", "gap_margin")),
        *(({name: 0.01}, False) for name in ("alpha", "least_overlap")),
        *(({"smallest_class": value}, False) for value in (1, 50)),
    ],
)
def test_only_default_or_stricter_settings_are_standard(options, standard):
    result = hv.audit(predictions(100), "y", "P_y", **options)
    assert (not result.departures) == standard == ("not the standard audit" not in str(result))
