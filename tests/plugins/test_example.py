"""Plugins from outside, from slides to predictions: the example package, and objects in a script."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from support.authors import python
from support.registries import ready_project
from support.slides import on_glass, tissue, write_svs

needs_example = pytest.mark.skipif(
    not find_spec("histovault_example"), reason="the example is not installed: pip install -e plugins/example"
)
COLOURS = [(215, 130, 180), (130, 70, 160)]

SCRIPT = """
import os
import pandas as pd, torch
import histovault as hv
from histovault.cluster import connect
from histovault.plugin import *

HOME = os.getpid()

class Colours(torch.nn.Module):
    def forward(self, tiles):
        assert os.getpid() != HOME
        return tiles.mean((2, 3))

class First(torch.nn.Module):
    def __init__(self, shape, settings):
        super().__init__()
        self.head = torch.nn.Linear(shape.width, shape.outputs)

    def forward(self, bags):
        assert os.getpid() != HOME
        return BagOutput(self.head(bags.features[:, 0]))

def find(slide, settings):
    pixels, downsample = slide.overview(8.0)
    return TissueMask(pixels[..., 1] < 200, downsample)

plain = Preprocessing(mean=(0, 0, 0), std=(1, 1, 1), input_px=16)
encoder = EncoderSpec(name="colours", build=lambda request: Colours(), preprocessing=plain)
aggregator = AggregatorSpec(name="first", build=First, training={"learning_rate": 0.05, "epochs": 3})
with connect(None, [{}]) as client:
    project = hv.Project("vault", scheduler=client)
    project.embed("slides", encoder=encoder, tissue=TissueFinderSpec(name="green", find=find))
    asked = {"features": "colours", "target": "ER", "folds": 2, "audit": False}
    print(project.train("cohort.csv", aggregator=aggregator, **asked).metrics["auroc"])
"""


def write_cohort(folder, patients):
    ready_project(folder / "vault")
    for n in range(patients):
        write_svs(folder / f"slides/s{n}.svs", on_glass(tissue(512, 512, n, COLOURS[n % 2])))
    cohort = pd.DataFrame({"slide": [f"s{n}" for n in range(patients)], "ER": np.arange(patients) % 2})
    cohort.to_csv(folder / "cohort.csv", index=False)
    return cohort


def test_objects_of_a_script_without_a_main_guard_run_on_local_workers(tmp_path):
    write_cohort(tmp_path, 20)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert float(python("script.py", cwd=tmp_path, site=tmp_path)) == 1


@needs_example
def test_the_example_has_one_conforming_plugin_of_each_kind(worker):
    report = hv.Project(scheduler=worker).check_plugin("histovault-example")
    assert report, report
    assert len({row["kind"] for row in report.checks}) == 4


@needs_example
def test_embed_train_audit_and_predict_with_the_example(cli, tmp_path):
    cohort = write_cohort(tmp_path, 32)
    plugins = ("--encoder", "stain-quantiles", "--tissue", "darker-than-glass")
    embedded = cli("embed", "slides", *plugins, "--features", "stains", "--workers", 0, "--json")
    assert {(row["status"], row["tiles"]) for row in embedded.json["slides"]} == {("written", 4)}
    options = ("--target", "ER", "--aggregator", "noisy-or", "--model", "er", "--folds", 2, "--no-audit")
    trained = cli("train", "cohort.csv", "--features", "stains", *options, "--set", "epochs=3", "--json")
    assert trained.json["metrics"]["auroc"] == 1

    # Slides that were scanned in the order of their scores.
    scores = pd.read_parquet(hv.Project().registry.resolve("er").folder / "predictions.parquet")["P_ER"]
    order = cohort["slide"].map(scores).groupby(cohort["ER"]).rank()
    cohort.assign(scan_order=order).to_csv("scanned.csv", index=False)
    audited = cli("audit", "er", "--cohort", "scanned.csv", "--json").json
    assert audited["verdict"] == "confounded"
    assert [row["by"] for row in audited["findings"] if row["verdict"] == "confounded"] == ["drift"]
    assert "Scores by scan order" in Path(audited["report"]).read_text("utf-8")

    new = [write_svs(tmp_path / f"new{n}.svs", on_glass(tissue(512, 512, 99, COLOURS[n]))) for n in (0, 1)]
    negative, positive = cli("predict", "er", *new, "--workers", 0, "--json").json["predictions"]
    assert negative["score"] < 0.5 < positive["score"]


@needs_example
def test_the_examples_analysis_changes_a_verdict_only_where_scores_drift():
    random, label = np.random.default_rng(0), np.arange(2000) % 2
    noise = random.normal(size=2000)
    table = pd.DataFrame(
        {"patient": range(2000), "ER": label, "P": 2 * label + noise, "site": np.arange(2000) // 1000}
    )

    def verdict(**columns):
        return hv.audit(table.assign(**columns), label="ER", score="P", by=["site"], permutations=200).verdict

    assert verdict() == "clear"
    assert verdict(scan_order=random.normal(3 * label)) == "clear"
    assert verdict(scan_order=random.normal(noise)) == "confounded"
