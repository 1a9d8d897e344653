"""Tables as people have them, through training, audits and lineage."""

import pytest

import histovault as hv
from support.training import TINY, toy_project, trainer


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    project, table = toy_project(tmp_path_factory.mktemp("vault"), patients=48)
    return project, table.assign(patient="PT-" + table["patient"])


def test_a_gdc_table_keeps_its_survivors(toy):
    project, table = toy
    dead, days = table["dead"] == 1, table["months"] * 30
    gdc = table[["patient", "slide"]].assign(
        vital_status=dead.map({True: "Dead", False: "Alive"}),
        days_to_death=days.where(dead),
        days_to_last_follow_up=days.mask(dead),
    )
    columns = {"time": "days_to_death", "event": "vital_status"}
    scores = trainer(project, gdc)(None, **columns).predictions
    assert scores["days_to_death"].tolist() == days.groupby(table["patient"]).first().tolist()
    risks = gdc.assign(risk=-days)
    assert hv.audit(risks, score="risk", **columns).findings.equals(
        hv.audit(risks.assign(days_to_death=days), score="risk", **columns).findings
    )
    for command in (
        lambda rows: hv.audit(rows, score="risk", **columns),
        lambda rows: trainer(project, rows)(None, **columns),
    ):
        with pytest.raises(hv.InputError, match="Theirs may be in 'seen'"):
            command(risks.rename(columns={"days_to_last_follow_up": "seen"}))


def test_a_models_patients_are_known_under_another_spelling(toy):
    project, table = toy
    first, other = table[:27], table[27:].copy()
    train = trainer(project, first)
    train(aggregator="abmil", settings=TINY, model="first", folds=2)
    other.loc[other["patient"] == "PT-047", "patient"] = "pt–001"
    tuned = train(aggregator="abmil", settings=TINY, cohort=other, init="first", model="tuned", folds=2)
    assert tuned.saved.facts["pretraining_overlap"] == 1
    assert "first" in set(project.models_trained_on(patient="pt_002")["name"])


def test_a_class_that_lacks_slides_is_named(toy, caplog):
    project, table = toy
    lost = (table["tumour"] == 1) & (table["patient"] < "PT-030")
    trainer(project, table.assign(slide=table["slide"].mask(lost, "x" + table["slide"])))(folds=2)
    assert "15 of the 24 patients with the outcome '1' are left out, against 0 of the other 24" in caplog.text
