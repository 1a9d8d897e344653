"""The AUROCs in docs/aggregators.md.

Name parts (er, arrangement, transfer) to run only those, and aggregators to narrow `er` to them.
"""

import logging
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import histovault as hv
from harness import DATA, QUICK, Row, main
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.arrangements import arranged_cohort

ON_TCGA = ("dsmil", "transmil", "toad", "tilewise", "chief")
OPTIONS = {"audit": False, "settings": {"epochs": 1} if QUICK else {}}
SEEDS = range(1 if QUICK else 2)


def tcga(project, organ):
    """Store a cohort's bags in the set `hipt`, and give its table."""
    tiles = project.store.create("hipt", Recipe(encoder="hipt", width=192))
    with np.load(DATA / f"tcga/bags_{organ}.npz") as file:
        bags = zip(file["slide_id"].tolist(), np.split(file["features"], file["offsets"][1:-1]), strict=True)
    for slide, features in bags:
        if slide not in tiles:
            tiles.write(slide, Bag(features))
    return pd.read_csv(DATA / f"tcga/{organ}.csv", dtype=str)


def auroc(project, cohort, features="hipt", **options):
    metrics = project.train(cohort, features=features, **OPTIONS, **options).metrics
    return f"{metrics['auroc']:.3f} ({metrics['auroc_low']:.3f}–{metrics['auroc_high']:.3f})"


def er(project):
    cohort = tcga(project, "brca").dropna(subset="ER")
    labels = cohort.groupby("patient")["ER"].first()
    for name in [name for name in ON_TCGA if name in sys.argv] or ON_TCGA:
        seed = ON_TCGA.index(name)
        shuffled = pd.Series(np.random.default_rng(seed).permutation(labels), labels.index)
        tables = cohort, cohort.assign(ER=cohort["patient"].map(shuffled))
        real, null = (
            auroc(project, each, target="ER", aggregator=name, fold_column="fold") for each in tables
        )
        yield Row(f"`{name}`, BRCA ER", real, f"shuffled labels {null}")


def arrangement(project):
    cohort = arranged_cohort(project, 40 if QUICK else 200, side=12)
    for name in ("slidegraph", "transmil", "abmil"):
        yield Row(
            f"`{name}`, arrangement", auroc(project, cohort, "arranged", target="banded", aggregator=name)
        )
    cohort["banded"] = np.random.default_rng(0).permutation(cohort["banded"])
    yield Row(
        "`slidegraph`, shuffled", auroc(project, cohort, "arranged", target="banded", aggregator="slidegraph")
    )


def transfer(project):
    breast, colon = tcga(project, "brca"), tcga(project, "crc")
    labels = ["ER", "PR", "TP53", "CDH1"]
    project.train(
        breast.assign(organ="breast"),
        features="hipt",
        target=labels,
        joint=True,
        aggregator="chief",
        model="breast",
        **OPTIONS,
    )
    for target in ("MSI", "BRAF"):
        asked = {
            "features": "hipt",
            "target": target,
            "aggregator": "chief",
            "fold_column": "fold",
            **OPTIONS,
        }
        tuned, fresh = (
            [
                project.train(colon.assign(organ="colon"), init=init, seed=seed, **asked).metrics["auroc"]
                for seed in SEEDS
            ]
            for init in ("breast", None)
        )
        tuned_text, fresh_text = (
            f"{np.mean(each):.3f} ({min(each):.3f}–{max(each):.3f})" for each in (tuned, fresh)
        )
        yield Row(f"`chief` from breast, CRC {target}", tuned_text, f"from random weights {fresh_text}")


def run(scratch):
    logging.getLogger("histovault").setLevel(logging.ERROR)
    parts = [part for part in (er, arrangement, transfer) if part.__name__ in sys.argv]
    for part in parts or (er, arrangement, transfer):
        yield from part(hv.Project(scratch))


if __name__ == "__main__":
    main(run)
