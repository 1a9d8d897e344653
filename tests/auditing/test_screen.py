from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import Table2x2

import histovault as hv
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe


def cohort(n=500, link=0.8, seed=0):
    random = np.random.default_rng(seed)
    msi = random.random(n) < 0.3
    return pd.DataFrame(
        {
            "patient": [f"p{index}" for index in range(n)],
            "MSI": np.where(msi, "positive", "negative"),
            "BRAF": np.where(random.random(n) < np.where(msi, link, 0.2), "mutated", "WT"),
            "KRAS": np.where(np.arange(n) < 20, np.nan, random.random(n) < np.where(msi, 0.1, 0.5)),
            "age": (random.normal(60, 10, n) + 8 * msi).round(),
            "sex": random.choice(["female", "male"], n),
            "site": random.choice(list("ABC"), n),
            "fold": np.arange(n) % 2,
        }
    )


def test_links_and_balance():
    table = cohort()
    result = hv.Project().screen(table)
    assert result.labels["label"].tolist() == ["MSI", "BRAF", "KRAS", "sex"]
    pairs = result.pairs.set_index(["first", "second"])
    assert pairs.loc[("MSI", "BRAF"), "log2_odds"] > 3 and pairs.loc[("MSI", "KRAS"), "log2_odds"] < -2
    expected = stats.fisher_exact(pd.crosstab(table["MSI"], table["KRAS"])).pvalue
    assert pairs.loc[("MSI", "KRAS"), ["n", "p"]].tolist() == pytest.approx([480, expected], rel=1e-9, abs=0)
    assert result.pairs["q"].tolist() == pytest.approx(stats.false_discovery_control(result.pairs["p"]))
    balance = result.balance.set_index(["label", "by"])
    assert balance.loc[("MSI", "age"), "positive"] == table.query("MSI == 'positive'")["age"].median()
    assert balance.loc[("MSI", "age"), "q"] < 0.001 < balance.loc[("MSI", "sex"), "q"]
    assert set(result.ties["by"]) == {"site"} and result.report is None


def test_against_a_second_cohort(cli):
    cohort().to_csv("a.csv", index=False)
    cohort(link=0.2, seed=1).iloc[:, ::-1].replace({"positive": "1", "negative": "0"}).to_csv(
        "b.csv", index=False
    )
    found = cli("screen", "a.csv", "--against", "b.csv", "--json").json
    changes = {(row["first"], row["second"]): row for row in found["changes"]}
    tables = (pd.read_csv(name) for name in ("a.csv", "b.csv"))
    here, there = (
        Table2x2(pd.crosstab(one["MSI"], one["BRAF"]).to_numpy() + 0.5).oddsratio for one in tables
    )
    assert changes["MSI", "BRAF"]["change"] == pytest.approx(np.log2(there / here))
    assert changes["MSI", "BRAF"]["q"] < 0.05 < changes["MSI", "KRAS"]["q"]
    assert "In b.csv, these links differ: MSI and BRAF" in Path(found["report"]).read_text(encoding="utf-8")
    cohort()[["patient", "age"]].to_csv("c.csv", index=False)
    assert cli("screen", "a.csv", "--against", "c.csv").status == cli("screen", "c.csv").status == 2


@pytest.mark.parametrize(("stain", "low", "high"), [(4, 0.9, 1), (0, 0.1, 0.55)])
def test_site_in_the_features(cli, stain, low, high):
    table, random = cohort(75), np.random.default_rng(0)
    features = hv.Project().store.create("f", Recipe(width=6))
    for patient, site in zip(table["patient"], table["site"], strict=True):
        features.write(patient, Bag(random.normal(size=(2, 6)) + stain * np.eye(6)["ABC".index(site)]))
    table.to_csv("a.csv", index=False)
    probe = cli("screen", "a.csv", "--features", "f", "--json").json["site"]
    assert low <= probe["accuracy"] <= high and probe["patients"] + probe["left_out"] == 75
