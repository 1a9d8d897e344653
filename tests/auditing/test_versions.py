"""Audits of registered models, on their own patients and on new ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import histovault as hv
from histovault.plugin import AnalysisSpec
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.recipe import Recipe
from support.audits import QUICK, finding
from support.registries import ready_project

RECIPE = Recipe(width=6, encoder="toy")
TRAINED = 240


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Features show the label `y`. They also show the `stain`, which the training table does not have."""
    project = hv.Project(ready_project(tmp_path_factory.mktemp("vault")))
    random, n = np.random.default_rng(0), TRAINED + 90
    label = random.integers(2, size=n)
    stain = np.where(random.random(n) < 0.9, label, 1 - label)
    table = pd.DataFrame(
        {
            "patient": [f"p{index:03}" for index in range(n)],
            "slide": [f"s{index:03}" for index in range(n)],
            "y": label,
            "site": random.choice(["A", "B"], n),
            "sex": random.choice(["F", "M"], n),
            "TP53": random.integers(2, size=n),
            "stain": stain,
        }
    )
    features = project.store.create("f", RECIPE)
    for row in table.itertuples():
        vector = random.normal(size=(1, 6)) + np.array([2 * row.y, 6 * row.stain, 0, 0, 0, 0])
        features.write(
            row.slide, Bag(vector[: row.Index % 80 != 5]), SlideRecord(fingerprint=f"scan {row.Index}")
        )
    return project, table[:TRAINED].drop(columns="stain"), table


def train(world, name, **options):
    project, training, _ = world
    options = {"target": "y", "audit": False} | options
    return project.train(training, features="f", aggregator="linear", model=name, **options)


def test_a_narrow_audit_cannot_open_the_gate_and_a_later_one_hides_nothing(world):
    project, _, table = world
    trained = train(world, "gate")
    narrow = project.audit("gate", by="site", **QUICK)
    assert (narrow.verdict, narrow.version_verdict) == ("clear", "inconclusive")
    assert str(narrow).startswith("Verdict: inconclusive") and "not the standard audit" in str(narrow)
    assert 'class="banner inconclusive"' in narrow.report.read_text(encoding="utf-8")
    scores = trained.predictions
    assert narrow.metrics["auroc"][0] == pytest.approx(roc_auc_score(scores["y"], scores["P_y"]))
    assert narrow.tables["Patients lost"]["patients"][0] == 3
    assert narrow.report.is_relative_to(project.path) and hv.read_audit(narrow.report).verdict == "clear"
    assert project.audit("gate").version_verdict == "clear"
    wider = project.audit("gate", table[["patient", "stain"]][:TRAINED], **QUICK)
    assert finding(wider, "stain")["verdict"] == "confounded"
    assert not wider.subject.external
    assert wider.metrics["auroc"][0] == narrow.metrics["auroc"][0]
    again = project.audit("gate", by="sex")
    assert (again.verdict, again.version_verdict) == ("clear", "confounded")
    assert str(again).startswith("Verdict: confounded by stain; signal: independent")
    assert "<strong>Confounded by stain" in again.report.read_text(encoding="utf-8")


def test_a_failed_analysis_gives_way_once_it_is_gone(world):
    train(world, "crash")
    broken = hv.Project(world[0].path, plugins=[AnalysisSpec(name="broken", run=lambda case: 1 / 0)])
    assert broken.audit("crash").version_verdict == "inconclusive"
    assert world[0].audit("crash").version_verdict == "clear"


@pytest.fixture(scope="module")
def model(world):
    return train(world, "m").model


def test_external_validation(world, model, cli):
    project, _, table = world
    new = table[TRAINED:].drop(columns=["sex", "stain"])
    pd.concat([new, pd.DataFrame([{"patient": "unseen", "slide": "absent", "y": 1}])]).to_csv(
        "new.csv", index=False
    )
    found = cli("audit", model, "--cohort", "new.csv", "--project", project.path, "--json").json
    scores = (
        project.predict(model, features="f").slides.set_index("slide")["score"].reindex(new["slide"]).dropna()
    )
    expected = roc_auc_score(new.set_index("slide")["y"][scores.index], scores)
    shift = found["tables"]["Shift from the training cohort"][0]
    assert found["metrics"][0]["auroc"] == shift["external"] == pytest.approx(expected)
    assert {row["lost_because"] for row in found["tables"]["Patients lost"]} == {"no slide", "no tissue"}
    record = project.registry.resolve(model).audits[-1].record
    assert record.external and record.patients == 88 and ("y", "TP53") in record.required
    assert found["version_verdict"] != "clear"


def test_overlap_with_training_is_refused(world, model):
    project, _, table = world
    new = table[TRAINED:].reset_index(drop=True)
    features = project.store.open("f")
    features.write("copy", features.read("s000"))
    features.write("rescanned", Bag(np.ones((2, 6))), SlideRecord(fingerprint="scan 1"))
    changes = [
        ("patient", "p000"),
        ("patient", "P000"),
        ("patient", "p_000"),
        ("slide", "s000"),
        ("slide", "copy"),
        ("slide", "rescanned"),
    ]
    before = len(project.registry.resolve(model).audits)
    for mixed in [table, *(new.assign(**{column: [value, *new[column][1:]]}) for column, value in changes)]:
        with pytest.raises(hv.InputError, match="no external cohort"):
            project.audit(model, mixed)
    assert len(project.registry.resolve(model).audits) == before


def test_other_labels_or_another_recipe_are_refused(world, model):
    project, training, table = world
    with pytest.raises(hv.InputError, match="disagree on 'y'"):
        project.audit(model, training.assign(y=1 - training["y"]))
    with pytest.raises(hv.InputError, match="lacks the model's labels"):
        project.audit(model, table[TRAINED:].drop(columns="y"))
    project.store.create("other", replace(RECIPE, encoder="another"))
    with pytest.raises(hv.InputError, match="another recipe"):
        project.audit(model, table[TRAINED:], features="other")


def test_training_audits_classes_and_survival(world):
    project, training, table = world
    random = np.random.default_rng(0)
    table = table.assign(
        kind=np.array(list("abcd"))[2 * table["y"] + table["stain"]], dead=random.random(len(table)) < 0.7
    )
    table["months"] = random.exponential(np.where(table["y"], 5, 20))
    own = project, table[:TRAINED][[*training.columns, "kind", "months", "dead"]], table
    classes = train(own, "classes", target="kind", audit=True).audit
    assert set(classes.findings["class"]) == set("abcd") and "Confusion matrix" in classes.tables
    survival = train(own, "survival", target=None, time="months", event="dead", audit=True).audit
    assert survival.metrics["auroc"][0] > 0.6 and not {"months", "dead"} & set(survival.findings["by"])
    for name in ("classes", "survival"):
        result = project.audit(name, table[TRAINED:], "site", **QUICK)
        assert not result.failures and "on these new patients" in str(result)
