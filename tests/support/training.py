"""Small cohorts whose truth is known."""

import numpy as np
import pandas as pd

import histovault as hv
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.recipe import Recipe
from support.registries import ready_project

WIDTH = 16
RECIPE = Recipe(width=WIDTH, encoder="toy", weights_digest="toy", tile_um=128, tile_px=256)
BRIEF = {"epochs": 4, "learning_rate": 3e-3}
TINY = {"hidden": 16, "attention_hidden": 8}


def toy_project(folder, patients=96):
    """A project with the set `toy`, and its table.

    `tumour` lies in the first three tiles of a bag, `kind` and `risk` in all. `marker` cannot be seen, but
    goes with `stain`, which can. `noise` is nothing.
    """
    project, random, rows = hv.Project(ready_project(folder)), np.random.default_rng(0), []
    stored = project.store.create("toy", RECIPE)
    for number in range(patients):
        tumour, kind, stain, risk = number % 2, number // 2 % 3, number // 6 % 2, random.normal()
        labels = {
            "patient": f"{number:03d}",
            "tumour": tumour,
            "kind": ["lung", "colon", "skin"][kind],
            "stain": "AB"[stain],
            "marker": int(random.random() < (0.85 if stain else 0.15)),
            "noise": random.integers(2),
            "months": round(random.exponential(30 * np.exp(-1.5 * risk)), 1),
            "dead": int(random.random() < 0.8),
            "site": f"site {random.integers(7)}",
            "stage": ["I", "II"][number // 12 % 2],
            "age": random.integers(40, 80),
            "fold": number // 24 % 4,
        }
        for section in range(1 + (number % 10 == 0)):
            features = random.normal(size=(random.integers(6, 14), WIDTH))
            features[:3, :2] += 5 * tumour
            features[:, 2 + kind] += 2
            features[:, 5] += 2 * stain
            features[:, 6] += risk
            rows.append({"slide": f"{number:03d}.{section}", **labels})
            stored.write(rows[-1]["slide"], Bag(features), SlideRecord(fingerprint=f"of {rows[-1]['slide']}"))
    return project, pd.DataFrame(rows)


def trainer(project, table):
    """`Project.train` on the toy set, briefly and without the audit."""

    def train(target="tumour", aggregator="linear", cohort=table, settings=(), **options):
        options = {"features": "toy", "audit": False, "settings": BRIEF | dict(settings), **options}
        return project.train(cohort, target=target, aggregator=aggregator, **options)

    return train
