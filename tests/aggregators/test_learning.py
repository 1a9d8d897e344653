"""What the aggregators can learn, and at what size, through `train`."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from histovault import Project
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.recipe import Recipe
from support.arrangements import arranged_cohort
from support.published import chief_checkpoint
from support.registries import ready_project

QUICKLY = {"folds": 2, "audit": False}
NAMES = ["dsmil", "transmil", "toad", "tilewise", "slidegraph", "chief"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(ready_project(tmp_path_factory.mktemp("vault")))


def cohort_of(project, name, patients, width=8):
    """Bags of 1 to 6 tiles. `origin` and `spread` move features of their own, and `sex` none."""
    tiles, random = project.store.create(name, Recipe(encoder="toy", width=width)), np.random.default_rng(0)
    numbers = np.arange(patients)
    origin, spread = numbers % 3, numbers // 3 % 2
    for n in numbers:
        features = random.normal(size=(count := random.integers(1, 7), width)) / 2
        features[:, [origin[n], 3 + spread[n]]] += 2
        tiles.write(
            f"s{n}", Bag(features, np.arange(count) * 256, np.zeros(count, int)), SlideRecord(mpp=0.5)
        )
    return pd.DataFrame(
        {
            "slide": [f"s{n}" for n in numbers],
            "origin": np.array(["lung", "colon", "skin"])[origin],
            "spread": spread,
            "sex": random.choice(["female", "male"], patients),
        }
    )


@pytest.fixture(scope="module")
def cohort(project):
    return cohort_of(project, "small", 120)


@pytest.mark.parametrize("name", NAMES)
def test_each_learns_several_targets_from_bags_as_small_as_one_tile(name, project, cohort):
    settings = {"epochs": 4, "learning_rate": 0.01} | ({} if name == "tilewise" else {"hidden": 16})
    targets = {"target": ["origin", "spread"], "joint": True}
    result = project.train(cohort, features="small", aggregator=name, settings=settings, **targets, **QUICKLY)
    assert result.table["auroc"].min() > 0.95


def test_toad_takes_sex_as_an_input(project, cohort):
    mostly_male = ((cohort["sex"] == "male") ^ (cohort.index % 12 == 0)).astype(int)
    settings = {"epochs": 4, "learning_rate": 0.03, "hidden": 4}
    asked = {"features": "small", "target": "label", "aggregator": "toad", "settings": settings, **QUICKLY}
    table = cohort.assign(label=mostly_male)
    assert project.train(table, **asked).metrics["auroc"] > 0.8
    assert project.train(table.drop(columns="sex"), **asked).metrics["auroc"] < 0.65


def test_a_label_in_the_arrangement_is_learned_by_the_spatial_aggregators_alone(project):
    cohort = arranged_cohort(project, 120, side=6)
    settings = {"epochs": 8, "learning_rate": 0.005, "hidden": 16}
    names = ["slidegraph", "transmil", "abmil"]
    table = project.train(
        cohort, features="arranged", target="banded", aggregator=names, settings=settings, **QUICKLY
    ).table
    auroc = table.set_index("aggregator")["auroc"]
    assert auroc["slidegraph"] > 0.9
    assert auroc["transmil"] > 0.9
    assert auroc["abmil"] == pytest.approx(0.5, abs=0.15)


def test_chief_pretrains_over_organs_and_fine_tunes_with_a_new_head(project, tmp_path):
    """A published checkpoint goes through a model of two organs into one of a third."""
    cohort = cohort_of(project, "wide", 60, width=768)
    cohort["organ"] = np.where(cohort.index % 4 < 2, "Breast", "Lung")
    torch.save(published := chief_checkpoint(), tmp_path / "chief.pth")
    barely = {"epochs": 1, "learning_rate": 1e-6}
    asked = {"features": "wide", "target": "spread", "aggregator": "chief", "settings": barely, **QUICKLY}
    first = project.train(cohort[:32], init=tmp_path / "chief.pth", model="first", **asked)
    second = project.train(cohort[28:].assign(organ="colon"), init="first", seed=1, **asked)
    assert first.saved.covariates["organ"].levels == ("Breast", "Lung")
    assert second.saved.facts["pretraining_overlap"] == 4
    before, after = (
        safetensors.torch.load_file(each.saved.folder / "fold-0.safetensors") for each in (first, second)
    )
    assert torch.allclose(after["network.project.0.weight"], published["attention_net.0.weight"], atol=1e-4)
    assert torch.equal(after["network.text.text of colon"], published["organ_embedding"][13])
    assert (after["centre"] == 0).all() and (after["scales"] == 1).all()
    assert not torch.allclose(after["network.head.weight"], before["network.head.weight"], atol=1e-3)


HUGE_BAG = """
import resource, sys, torch
from histovault.plugin import Bags, ModelShape
from histovault.plugin.catalogue import Catalogue

place = torch.arange(200_000)[None]
coords_um = torch.stack([place % 500, place // 500], -1) * 128.0
bags = Bags(torch.randn(1, 200_000, 16), place >= 0, coords_um, place * 0)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for name in sys.argv[1:]:
    spec = Catalogue().aggregator(name)
    settings = {**spec.settings, "hidden": 32, "attention_hidden": 16}
    with torch.no_grad():
        output = spec.build(ModelShape(16, 1), settings).eval()(bags)
    assert output.logits.isfinite().all() and output.tile_scores.shape[1] == 200_000
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_a_bag_of_200_000_tiles_takes_memory_in_proportion():
    run = subprocess.run([sys.executable, "-c", HUGE_BAG, *NAMES], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    # One activation is 26 MB; the weights of 128 landmarks in four heads alone would be 410 MB.
    assert float(run.stdout) < 400
