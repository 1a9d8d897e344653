"""Short seeded runs of `histovault simulate`. A rate may pass 5% by three standard errors."""

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from support.audits import paper_tables

DRAWS = {"permutations": 256, "resamples": 100}
BREAST, COLON = ("tcga_brca", "CTransPath_CLAM"), ("tcga_colon", "CTransPath_SGraph")


def allowed(trials):
    return 0.05 + 3 * np.sqrt(0.05 * 0.95 / trials)


@pytest.mark.parametrize(("cohort", "label", "by"), [(BREAST, "ER", "GATA3"), (COLON, "MSI", "HM")])
def test_ideal_scores_in_sparse_strata_fool_only_the_published_test(data, cohort, label, by):
    result = hv.simulate(
        paper_tables(data, *cohort), label, by, scenarios=["ideal", "tied"], trials=200, **DRAWS
    )
    assert result.strata["within_label_rejects"].max() <= allowed(200)
    assert result.verdicts[["dependence_rejects", "confounded"]].max(axis=None) <= allowed(200)
    assert result.strata["published_rejects"].max() > 0.6


@pytest.mark.parametrize(
    ("cohort", "label", "by"),
    [(BREAST, "ER", "TP53"), (BREAST, "ER", "grade"), (COLON, "MSI", "HM"), (COLON, "MSI", "BRAF")],
)
def test_planted_shortcuts_and_offsets_are_found(data, cohort, label, by):
    result = hv.simulate(
        paper_tables(data, *cohort), label, by, scenarios=["shortcut", "offset"], trials=60, **DRAWS
    )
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
        table, by="stage", time="t", event="dead", scenarios=["ideal", "shortcut"], trials=80, **DRAWS
    )
    ideal, shortcut = result.verdicts.to_dict("records")
    assert ideal["dependence_rejects"] <= allowed(80)
    assert result.strata.query("scenario == 'ideal'")["within_label_rejects"].max() <= allowed(80)
    assert shortcut["confounded"] >= 0.9


def test_the_command_takes_counts(cli):
    outcome = cli(
        "simulate", "--counts", "225/639", "--counts", "1/107", "--trials", 3, "--permutations", 100, "--json"
    )
    assert {row["scenario"] for row in outcome.json["verdicts"]} >= {"ideal", "shortcut", "trained"}
    assert (outcome.json["strata"][1]["negatives"], outcome.json["strata"][1]["positives"]) == (1, 107)
    assert cli("simulate", "--counts", "many").status == 2
