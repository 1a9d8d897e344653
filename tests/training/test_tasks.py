import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.svm import LinearSVC
from torch import nn

from histovault import InputError
from histovault.plugin import AggregatorSpec, BagOutput
from histovault.stats import auroc
from histovault_stores.bag import Bag
from support.training import RECIPE, TINY, WIDTH


@pytest.mark.parametrize(
    ("aggregator", "settings"),
    [
        ("linear", {}),
        ("mlp", {"epochs": 20, "hidden": 32}),
        ("abmil", {}),
        ("clam", {}),
        ("clam", {"per_class": True}),
        ("blend", {}),
    ],
)
def test_one_model_learns_every_task_at_once_with_missing_labels(train, table, aggregator, settings):
    table["tumour"] = table["tumour"].where(table["patient"] > "011")
    table["kind"] = table["kind"].where(table["patient"] < "084")
    result = train(
        ["tumour", "kind", "noise"],
        aggregator,
        table,
        settings,
        joint=True,
        time="months",
        event="dead",
        folds=2,
    )
    rows = result.table.set_index("target")
    assert rows["patients"].tolist() == [84, 84, 96, 96]
    assert rows.loc[["tumour", "kind"], "auroc"].min() > 0.93
    assert rows.loc["noise", "low"] < 0.5 < rows.loc["noise", "high"] + 0.05
    assert rows.loc["survival", "c_index"] > 0.6


def test_class_metrics_are_scikit_learns(train, table):
    result = train("kind", cohort=table.assign(kind=table["kind"].where(table["noise"] == 0, "other")))
    predictions, columns = result.predictions, list(result.saved.score_columns)
    folds = [
        roc_auc_score(fold["kind"], fold[columns], multi_class="ovr")
        for _, fold in predictions.groupby("fold")
    ]
    called = predictions[columns].idxmax(axis=1).str.removeprefix("P_kind_")
    assert result.metrics["auroc"] == pytest.approx(np.mean(folds))
    assert result.metrics["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(predictions["kind"], called)
    )
    assert result.metrics["top_1"] == pytest.approx((called == predictions["kind"]).mean())
    confusion = result.details["kind: confusion matrix"].set_index("true class")
    assert confusion.loc["lung", "other"] == ((predictions["kind"] == "lung") & (called == "other")).sum()


def test_survival_comes_with_its_tables_and_is_audited(train):
    result = train(None, time="months", event="dead", audit=True)
    assert result.metrics["c_index"] > 0.65 and result.metrics["c_index_low"] > 0.5
    assert any("Cox" in title for title in result.details)
    assert result.verdict == result.audit.verdict != "unaudited"


@pytest.mark.parametrize("aggregator", ["blend", "mlp"])
def test_a_small_cohort_trains_and_its_folds_share_one_scale(project, table, aggregator):
    result = project.train(table[:44], features="toy", target="tumour", aggregator=aggregator, audit=False)
    means = result.predictions.groupby(["tumour", "fold"])["P_tumour"].mean()
    assert result.metrics["pooled_auroc"] > 0.93
    assert means[0].max() < 0.4 and means[1].min() > 0.6


def test_attention_falls_on_the_tiles_that_carry_the_label(project, train):
    saved, bag = train(aggregator="blend").saved, project.store.open("toy").read("001.0")
    explanation, carries = saved.explain(bag), np.arange(len(bag.features)) < 3
    assert auroc(explanation.attention, carries) == auroc(explanation.tile_probabilities[:, 0], carries) == 1
    assert explanation.scores["P_tumour"] == saved.score_bags({"a": [bag]}).loc["a", "P_tumour"]


def test_a_label_in_one_tile_of_a_hundred_is_learned_from_samples(project, train):
    stored, random = project.store.create("rare", RECIPE), np.random.default_rng(0)
    for number in range(96):
        features = random.normal(size=(800, WIDTH)) + random.normal(size=WIDTH) / 4
        features[:8, :8] += 3 * (number % 2)
        stored.write(f"s{number}", Bag(features))
    cohort = pd.DataFrame({"slide": [f"s{n}" for n in range(96)], "tumour": np.arange(96) % 2})
    settings = {"max_tiles": 64, "remembered_tiles": 8, "epochs": 10}
    assert train("tumour", "clam", cohort, settings, features="rare", folds=2).metrics["auroc"] > 0.95
    assert train("tumour", "linear", cohort, features="rare", folds=2).metrics["auroc"] < 0.8


def test_bags_of_one_tile_and_of_200_000_train_and_predict(project, train, table):
    toy, random = project.store.open("toy"), np.random.default_rng(0)
    toy.write("one", Bag(random.normal(size=(1, WIDTH))))
    toy.write("huge", Bag(random.normal(size=(200_000, WIDTH))))
    table["slide"] = table["slide"].replace({"002.0": "one", "004.0": "huge"})
    result = train(aggregator="clam", cohort=table, settings=TINY | {"epochs": 2}, folds=2)
    scores = result.saved.score(toy, {"one": ["one"], "huge": ["huge"]})
    assert result.predictions["P_tumour"].between(0, 1).all() and scores["P_tumour"].between(0, 1).all()


@pytest.mark.parametrize("aggregator", ["linear", "abmil"])
def test_adjusting_takes_away_a_shortcut_and_leaves_a_real_label(train, table, aggregator):
    stain = table.groupby("patient")["stain"].first() == "B"
    plain = train("marker", aggregator)
    adjusted = train(["marker", "tumour"], aggregator, adjust_for="stain")

    def offset(predictions):
        """How far the stain moves the scores of patients with the same label."""
        means = predictions["P_marker"].groupby([stain, predictions["marker"]]).mean()
        return (means[True] - means[False]).mean()

    assert offset(plain.predictions) > 0.25
    assert abs(offset(adjusted.predictions)) < offset(plain.predictions) / 2
    assert adjusted.models[1].metrics["auroc"] > 0.95


@pytest.mark.parametrize("make", [lambda _: RandomForestClassifier(10), lambda _: LinearSVC()])
def test_an_estimator_is_fitted_saved_and_loaded_without_pickle(project, train, make):
    spec = AggregatorSpec(name="estimator", estimator=make)
    result, again = (train(["tumour", "kind"], spec, joint=True, folds=2) for _ in range(2))
    scores = result.saved.score(project.store.open("toy"), {"a": ["000.0"], "b": ["001.0"]})
    assert result.metrics["auroc"] > 0.9 and result.predictions.equals(again.predictions)
    assert scores.loc["a", "P_tumour"] < 0.5 < scores.loc["b", "P_tumour"]
    assert {path.suffix for path in result.saved.folder.iterdir()} == {
        ".json",
        ".parquet",
        ".safetensors",
        ".skops",
    }
    with pytest.raises(InputError, match="is a classifier"):
        train(None, spec, time="months", event="dead")


class OrganOnly(nn.Module):
    def __init__(self, shape, settings):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(len(shape.covariates.get("organ", ())) + 1, shape.outputs))

    def forward(self, bags):
        return BagOutput(
            10 * self.logits[bags.covariates.get("organ", torch.zeros(len(bags.mask), dtype=int))]
        )


def test_covariates_reach_the_model_unless_they_give_the_label_away(project, train, table, caplog):
    spec = AggregatorSpec(name="organ-only", build=OrganOnly, covariates=("organ",), pooled=True)
    result = train("marker", spec, covariates={"organ": "stain"}, folds=2)
    assert result.metrics["auroc"] > 0.75
    with pytest.raises(InputError, match="takes 'stain'"):
        result.saved.score(project.store.open("toy"), {"a": ["000.0"]})
    assert train("kind", spec, table.assign(Organ=table["kind"].str[0]), folds=2).metrics["auroc"] == 0.5
    assert "gives the label away" in caplog.text


def test_real_breast_bags(project, data):
    project.import_features([data / "tcga" / "bags_brca.npz"], features="brca")
    options = {"features": "brca", "target": "ER", "fold_column": "fold", "audit": False}
    result = project.train(data / "tcga" / "brca.csv", aggregator=["clam", "linear"], **options)
    assert result.table["patients"].tolist() == [905, 905]
    assert (result.table["auroc"] >= 0.82).all()
