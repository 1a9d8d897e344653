"""Short seeded runs of `histovault simulate`. A rate may pass 5% by three standard errors."""

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from support.audits import paper_tables

DRAWS = {"permutations": 256, "resamples": 100}
BREAST = "tcga_brca", "CTransPath_CLAM"


def allowed(trials):
    return 0.05 + 3 * np.sqrt(0.05 * 0.95 / trials)


COUNTS = {
    "ER by GATA3": ["225/639", "1/107"],
    "ER by TP53": ["53/596", "173/150"],
    "MSI by hypermutation": ["355/3", "10/58"],
    "MSI by BRAF": ["416/28", "15/36"],
}
"""The negatives and positives of the paper's strata."""


@pytest.mark.parametrize("name", ["ER by GATA3", "MSI by hypermutation"])
def test_ideal_scores_in_sparse_strata_fool_only_the_published_test(name):
    result = hv.simulate(counts=COUNTS[name], scenarios=["ideal", "tied"], trials=200, **DRAWS)
    assert result.strata["within_label_rejects"].max() <= allowed(200)
    assert result.verdicts[["dependence_rejects", "confounded"]].max(axis=None) <= allowed(200)
    assert result.strata["published_rejects"].max() > 0.6


@pytest.mark.parametrize(("name", "scenario"), [("MSI by BRAF", "ideal"), ("ER by TP53", "cause")])
def test_the_verdict_as_a_whole_holds_its_level(name, scenario):
    result = hv.simulate(counts=COUNTS[name], scenarios=scenario, trials=300, **DRAWS)
    assert result.verdicts["confounded"][0] <= allowed(300)


@pytest.mark.parametrize("name", ["ER by TP53", "MSI by hypermutation", "MSI by BRAF"])
def test_planted_shortcuts_and_offsets_are_found(name):
    result = hv.simulate(counts=COUNTS[name], scenarios=["shortcut", "offset"], trials=60, **DRAWS)
    assert result.verdicts["confounded"].min() >= 0.9


def test_planted_shortcuts_and_offsets_are_found_by_grade(data):
    scenarios = ["shortcut", "offset"]
    result = hv.simulate(paper_tables(data, *BREAST), "ER", "grade", scenarios=scenarios, trials=60, **DRAWS)
    assert result.verdicts["confounded"].min() >= 0.9


def test_trained_models_raise_no_false_alarm_with_random_or_site_folds(data):
    scenarios = ["trained", "trained-by-site"]
    result = hv.simulate(paper_tables(data, *BREAST), "ER", "site", scenarios=scenarios, trials=80, **DRAWS)
    assert result.verdicts["confounded"].max() <= allowed(80)


def test_survival_is_calibrated_where_the_variable_foretells_the_time():
    random = np.random.default_rng(0)
    stage = random.integers(3, size=1500)
    death, end = random.exponential(3.0**-stage), random.exponential(2, 1500)
    table = pd.DataFrame(
        {"patient": range(1500), "stage": stage, "t": np.minimum(death, end), "dead": death < end}
    )
    result = hv.simulate(
        table,
        by="stage",
        time="t",
        event="dead",
        scenarios=["ideal", "shortcut", "cause"],
        trials=80,
        **DRAWS,
    )
    ideal, shortcut, cause = result.verdicts.to_dict("records")
    assert ideal["dependence_rejects"] <= allowed(80)
    assert result.strata.query("scenario == 'ideal'")["within_label_rejects"].max() <= allowed(80)
    assert shortcut["confounded"] >= 0.9 and cause["confounded"] <= allowed(80)


def test_the_command_takes_counts(cli):
    outcome = cli(
        "simulate", "--counts", "225/639", "--counts", "1/107", "--trials", 3, "--permutations", 100, "--json"
    )
    assert {row["scenario"] for row in outcome.json["verdicts"]} >= {"ideal", "shortcut", "trained"}
    assert (outcome.json["strata"][1]["negatives"], outcome.json["strata"][1]["positives"]) == (1, 107)
    assert cli("simulate", "--counts", "many").status == 2
