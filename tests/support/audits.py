"""Made-up predictions with known faults, and the paper's own."""

import numpy as np
import pandas as pd

QUICK = {"permutations": 500, "resamples": 200}


def predictions(n=800, seed=0, site_effect=0.0, separation=2.0):
    """The label `y` goes with `site`; the score `P_y` leans on the site only by `site_effect`."""
    random = np.random.default_rng(seed)
    north = random.random(n) < 0.5
    label = random.random(n) < np.where(north, 0.6, 0.35)
    logit = separation * (label - 0.5) + site_effect * (north - 0.5) + random.normal(size=n)
    return pd.DataFrame(
        {
            "patient": [f"p{index:05}" for index in range(n)],
            "y": label.astype(int),
            "P_y": 1 / (1 + np.exp(-logit)),
            "site": np.where(north, "north", "south"),
            "age": random.integers(30, 90, n),
        }
    )


def paper_tables(data, cohort, model):
    """The predictions and the clinical table."""
    return data / "paper" / "predictions" / f"{cohort}_{model}.csv", data / "paper" / f"{cohort}_clinical.csv"


def finding(result, by):
    (row,) = result.findings[result.findings["by"] == by].to_dict("records")
    return row
