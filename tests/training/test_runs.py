"""Sweeps, strata, fine-tuning, repeats, interruptions and the command line."""

import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from distributed import Client
from torch import nn

import histovault as hv
from histovault import InputError
from histovault.plugin import AggregatorSpec, BagOutput
from histovault.plugin.catalogue import Catalogue
from histovault.training import scheduling
from histovault.training.saved import SavedModel
from histovault_stores.bag import Bag
from histovault_stores.feature_set import FeatureSet
from support.training import RECIPE, TINY, WIDTH, trainer

FROZEN = Path(__file__).parent / "model_v1"
QUICK = TINY | {"epochs": 1}


class Noisy(nn.Module):
    """It draws from torch's global generator, as a stranger's module may."""

    def __init__(self, shape, settings):
        super().__init__()
        self.head = nn.Linear(shape.width, shape.outputs)

    def forward(self, bags):
        return BagOutput(self.head(nn.functional.dropout(bags.features[:, 0], 0.5, self.training)))


@pytest.mark.parametrize(
    ("aggregator", "settings"), [("clam", QUICK), (AggregatorSpec(name="noisy", build=Noisy), {"epochs": 3})]
)
def test_a_seed_repeats_whatever_the_row_order_and_the_cache(train, table, aggregator, settings):
    options = {
        "aggregator": aggregator,
        "settings": settings | {"max_tiles": 8},
        "workers": 4,
        "fold_column": "fold",
    }
    first = train(**options).predictions
    assert first.equals(train(cohort=table[::-1], cache_gb=0, **options).predictions)
    assert not first.equals(train(seed=1, **options).predictions)


def test_a_sweep_reads_each_slide_once_and_shares_folds(train, table, monkeypatch):
    reads, read = Counter(), FeatureSet.read
    monkeypatch.setattr(FeatureSet, "read", lambda self, slide: reads.update([slide]) or read(self, slide))
    result = train(
        ["tumour", "kind"], ["linear", "abmil"], settings={"epochs": 1, "abmil.hidden": 8}, model="s"
    )
    assert reads == Counter(table["slide"])
    assert result.table["model"].tolist() == [
        "s-tumour-linear",
        "s-tumour-abmil",
        "s-kind-linear",
        "s-kind-abmil",
    ]
    assert result.models[0].predictions["fold"].equals(result.models[1].predictions["fold"])
    assert result.models[1].saved.settings["hidden"] == 8
    assert "s-kind-abmil" in repr(result) and "<table" in result._repr_html_()


def test_an_interrupted_sweep_goes_on_where_it_stopped(project, train, monkeypatch):
    fitted, fit, stop_at = [], scheduling.fit_fold, [6]

    def counted(job, source, fold, tick):
        if len(fitted) == stop_at[0]:
            raise KeyboardInterrupt
        fitted.append((job.design.targets[0].name, fold))
        return fit(job, source, fold, tick)

    monkeypatch.setattr(scheduling, "fit_fold", counted)
    with pytest.raises(KeyboardInterrupt):
        train(["tumour", "marker"], model="cut", workers=1)
    assert project.registry.resolve("cut-tumour").number == 1
    stop_at[0] = None
    result = train(["tumour", "marker"], model="cut", workers=1)
    assert len(fitted) == len(set(fitted)) == 8
    assert result.table["version"].tolist() == [1, 1]
    assert train("marker", model="cut-marker", workers=1).predictions.equals(result.models[1].predictions)


def test_folds_run_on_a_cluster(project, train, table):
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "set_as_default": False}
    with Client(n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **loopback) as client:
        remote = trainer(hv.Project(project.path, scheduler=client.scheduler.address), table)
        there = remote(aggregator="blend", settings=QUICK).predictions
    here = train(aggregator="blend", settings=QUICK).predictions
    np.testing.assert_allclose(there["P_tumour"], here["P_tumour"], atol=0.01)


def test_bfloat16_steps_learn_the_same(train):
    assert (
        train(aggregator="clam", settings={"precision": "bfloat16", "epochs": 2}, folds=2).metrics["auroc"]
        > 0.95
    )


def test_where_restricts_and_per_compares_with_the_pooled_model(train, table, caplog):
    assert len(train(where="stage == 'II' and age >= 40").predictions) == 48
    # The label means opposite things in the two stages, so only their own models can learn it.
    table["flipped"] = table["tumour"] ^ (table["stage"] == "II")
    table.loc[table["patient"] < "002", "stage"] = "rare"
    result = train("flipped", cohort=table, per="stage", model="m")
    assert result.table["model"].tolist() == ["m", "m-stage-I", "m-stage-II"]
    assert (result.strata["own_model"] > 0.95).all() and result.strata["pooled_model"].mean() < 0.7
    assert result.strata["p"].min() < 0.01
    assert "stage rare gets no model" in caplog.text


def test_fine_tuning_starts_from_the_body_and_flags_patients_seen_before(project, train, table):
    early, late = table[table["patient"] < "048"], table[table["patient"] >= "048"]
    source = train(aggregator="clam", cohort=early, model="source", settings=QUICK, folds=2)
    options = {"init": "source", "folds": 2, "settings": {"epochs": 1, "learning_rate": 1e-9}}
    clean = train("kind", "clam", late, **options)
    before, after = (one.saved.prepare()[0].network.project[0].weight for one in (source, clean))
    torch.testing.assert_close(before, after)
    assert clean.saved.facts["pretraining_overlap"] == 0 and len(clean.saved.seen_patients) == 96
    renamed = table.assign(patient="new " + table["patient"])
    leaky = train("kind", "clam", renamed, model="leaky", **options)
    assert leaky.saved.facts["pretraining_overlap"] == 48
    assert "pretrained on 48 of its test patients" in project.registry.resolve("leaky").facts.cautions[0]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_checkpoints_are_checked_and_never_run(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trap.pt").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(InputError, match="not a checkpoint of plain tensors"):
        train(aggregator="abmil", init="trap.pt")
    assert not Path("sprung").exists()
    safetensors.torch.save_file({"project.0.weight": torch.ones(16, WIDTH)}, "body.safetensors")
    with pytest.raises(InputError, match="does not fit"):
        train(aggregator="abmil", init="body.safetensors")
    model = train(aggregator="abmil", init="body.safetensors", settings=QUICK, folds=2).saved.prepare()[0]
    assert model.network.project[0].weight.min() > 0.9 and (model.scales == 1).all()


def test_a_frozen_version_1_model_gives_the_same_scores(tmp_path):
    saved, features = (
        SavedModel.load(FROZEN, Catalogue()),
        np.arange(3.0 * WIDTH, dtype="f4").reshape(3, -1) % 5 / 9,
    )
    assert saved.score_bags({"a": [Bag(features)]}).loc["a"].tolist() == pytest.approx(
        [0.556653, 0.048321], abs=1e-5
    )
    assert (len(saved.predictions), len(saved.cohort), len(saved.slides), len(saved.lost)) == (16, 16, 18, 0)
    with pytest.raises(InputError, match="another recipe"):
        saved.check_recipe(replace(RECIPE, tile_um=256))
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    (copy / "model.json").write_text(json.dumps(saved.facts | {"format": 2}))
    with pytest.raises(InputError, match="format version 2"):
        SavedModel.load(copy, Catalogue())
    stranger = {"aggregator": "gone", "plugin": {"package": "hv-gone", "version": "1.2"}}
    with pytest.raises(InputError, match=r"Install hv-gone==1\.2"):
        SavedModel(FROZEN, saved.facts | stranger, Catalogue()).prepare()


@pytest.fixture
def command(cli, project, table):
    table.to_csv("cohort.csv", index=False)
    return lambda *options: cli(
        "train", "cohort.csv", "--features", "toy", "--project", project.path, *options
    )


def test_the_command_trains_registers_and_audits(command, project):
    done = command("--target", "tumour", "--model", "ER+ 中文", "--set", "epochs=2", "--json")
    assert (done.status, done.json["model"], done.json["version"]) == (0, "ER+ 中文", 1)
    assert done.json["metrics"]["auroc"] > 0.95 and Path(done.json["report"]).is_file()
    assert project.registry.resolve("ER+ 中文").verdict == done.json["verdict"] != "unaudited"
    assert "a high score stands for '1'" in done.err
    assert "confusion matrix" in command("--target", "kind", "--aggregator", "linear", "--no-audit").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Say what to predict"),
        ("--target tumor", "Did you mean 'tumour'"),
        ("--target months", "measurements"),
        ("--target stain", "--positive"),
        ("--time months", "both --time"),
        ("--target tumour --aggregator clan", "Did you mean 'clam'"),
        ("--target tumour --set hiden=3", "Did you mean 'hidden'"),
        ("--target tumour --set epochs=0", "from 1 to"),
        ("--target tumour --set dropout=2", "cannot be built"),
        ("--target tumour --set attention_hidden=0", "cannot be 0"),
        ("--target tumour --set loss=hinge", "likelihood or ranking"),
        ("--target tumour --aggregator slidegraph", "coordinates"),
        ("--target tumour --folds 1", "from 2 to 100"),
        ("--target tumour --folds 3 --fold-column fold", "one way"),
        ("--target tumour --adjust-for tumour", "is the target"),
        ("--target tumour --where age>99", "No patient"),
        ("--target tumour --where patient<'006'", "too few patients"),
        ("--target tumour --where __import__('os')", "no field '__import__'"),
        ("--target tumour --covariate organ=lung", "no aggregator input"),
        ("--target tumour --model a@b", "@"),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_bad_input_gets_one_message(command, options, message):
    refused = command(*options.split())
    assert refused.status == 2 and message in refused.err and "Traceback" not in refused.err
