"""No route gives a bad model `clear`, or an alias."""

import json
import random
import sqlite3
from contextlib import closing, suppress

import pandas as pd
import pytest

import histovault as hv
from histovault_registry import tags
from support.registries import ready_project, vector_cohorts

LAX = {"gap": 0.5, "shift": 9, "gap_margin": 0.5, "stratum_drop": 0.5}


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    project = hv.Project(ready_project(tmp_path_factory.mktemp("gate")))
    return project.path, vector_cohorts(
        project,
        good={},
        shortcut={"separation": 1.5, "site_link": 0.3, "site_shift": 4},
        unseen={"n": 120},
        chance={"n": 120, "separation": 0},
        backwards={"n": 60, "separation": -3},
    )


@pytest.fixture
def tables(stocked):
    return stocked[1]


@pytest.fixture
def project(stocked, tmp_path):
    return hv.Project(ready_project(tmp_path / "vault"), store=str(stocked[0] / "features"))


def train(project, table, model="m", **options):
    return project.train(table, features="v", target="y", model=model, **{"aggregator": "linear"} | options)


def test_without_the_site_nothing_is_clear_until_it_is_tested_or_stated(project, tables):
    assert train(project, tables["shortcut"].drop(columns="site")).verdict == "inconclusive"
    with pytest.raises(hv.PromotionRefused, match="--single-site"):
        project.promote("m", "production")
    assert project.audit("m", tables["shortcut"]).version_verdict == "confounded"

    assert train(project, tables["good"].drop(columns="site")).verdict == "inconclusive"
    assert project.audit("m", single_site=True).version_verdict == project.audit("m").verdict == "clear"
    assert train(project, tables["good"].drop(columns="site"), single_site=True).verdict == "clear"
    assert "single site" in str(project.model("m")) and len(project.models("verdict.site == 'clear'")) == 2
    renamed = tables["good"].rename(columns={"site": "Einsender"})
    assert train(project, renamed, site_column="Einsender").verdict == "clear"


@pytest.mark.parametrize(
    "options", [{"fold_column": "site"}, {"hold_out": "site"}, {"same_as": "site"}, {"single_site": True}]
)
def test_the_site_is_judged_whatever_is_said(project, tables, options):
    assert train(project, tables["shortcut"], **options).summary.startswith("confounded by site")


def test_holding_sites_out_is_not_punished(project, tables, cli):
    trained = train(project, tables["good"], hold_out="site")
    assert trained.verdict == "clear" and trained.audit.findings.set_index("by")["held_out"]["site"]
    (row,) = project.models().to_dict("records")
    assert (
        row["pooled_auroc"] == trained.table["pooled"][0] == trained.audit.metrics["auroc"][0] != row["auroc"]
    )


def test_a_laxer_audit_clears_nothing(project, tables):
    train(project, tables["shortcut"], audit=False)
    assert project.audit("m", **LAX).verdict == "clear"
    assert project.models()[["verdict", "signal"]].to_numpy().tolist() == [["inconclusive", None]]
    assert project.models("verdict.site == 'clear'").empty
    blanking = hv.TableOptions(missing=["H1", "H3"])
    assert project.audit("m", tables["shortcut"], table_options=blanking).verdict == "confounded"


@pytest.mark.parametrize("cohort", ["chance", "backwards"])
def test_a_failed_external_validation_closes_the_gate_and_shows_everywhere(project, tables, cohort):
    train(project, tables["good"])
    project.promote("m", "production")
    assert project.audit("m", tables[cohort][["patient", "slide", "y"]], **LAX).verdict == "confounded"
    assert project.audit("m", tables["unseen"]).version_verdict == "confounded"
    shown = [project.model("m"), project.predict("m@production", ["good-0"]), project.models()["warnings"][0]]
    assert all("failed external validation" in str(one) for one in shown)
    with pytest.raises(hv.PromotionRefused, match="failed external validation"):
        project.promote("m", "best")


def test_the_same_files_under_another_number_have_failed_too(project, tables):
    train(project, tables["good"], "before"), train(project, tables["good"])
    project.audit("m", tables["backwards"])
    train(project, tables["good"], "after")
    assert project.models()["confounded_by"].tolist() == [["external validation"]] * 3


def test_a_near_synonym_can_be_declared_later_and_is_remembered(project, tables):
    table = tables["good"].assign(text=tables["good"]["y"].map({0: "negative", 1: "positive"}))
    assert train(project, table).summary == "inconclusive for text; signal: unproven"
    assert project.audit("m", by="sex", same_as="text").version_verdict == "inconclusive"
    project.audit("m", same_as="text")
    assert project.audit("m").standing.judgement.summary() == "clear of sex, site; signal: independent"


def test_a_record_number_that_groups_cases_gives_the_patients(project, tables):
    cases = (
        tables["good"].sort_values(["y", "site"]).rename(columns={"patient": "case_id"}).drop(columns="sex")
    )
    cases["mrn"] = (
        cases["y"].astype(str) + cases["site"] + (cases.groupby(["y", "site"]).cumcount() // 2).astype(str)
    )
    trained = train(
        project, [cases[["slide", "case_id", "mrn"]], cases[["case_id", "y", "site"]]], audit=False
    )
    assert set(trained.predictions.index) == set(cases["mrn"])
    insisted = train(project, cases, table_options=hv.TableOptions(patient_column="case_id"))
    assert insisted.verdict == "inconclusive" and "two ids of one patient" in str(insisted.audit)


def test_an_external_cohort_needs_no_other_columns(project, tables):
    train(project, tables["good"])
    assert project.audit("m", tables["unseen"][["patient", "slide", "y"]]).version_verdict == "clear"


def test_a_leak_is_inconclusive_until_unseen_patients_are_audited(project, tables):
    options = {"aggregator": "mlp", "settings": {"epochs": 10, "learning_rate": 0.03}}
    train(project, tables["good"], "parent", audit=False, **options)
    assert train(project, tables["good"], init="parent", **options).summary == "inconclusive"
    project.policy("any", "verdict != 'unaudited' or external_auroc > 0")
    with pytest.raises(hv.PromotionRefused, match="saw its test patients"):
        project.promote("m", "any")
    assert project.audit("m", tables["unseen"], by="sex").version_verdict == "inconclusive"
    assert project.audit("m", tables["unseen"]).version_verdict == "clear"


def test_slides_count_as_patients_only_if_the_user_says_so(project, tables):
    slides = tables["good"].drop(columns="patient")
    assert train(project, slides).verdict == "inconclusive"
    assert project.audit("m", slides).version_verdict == "inconclusive"
    assert project.audit("m", one_slide_per_patient=True).version_verdict == "clear"
    assert train(project, slides, table_options=hv.TableOptions(patient_column="slide")).verdict == "clear"


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_commands_promotes_a_bad_model(project, tables, seed):
    draw, bad, promoted = random.Random(seed), {}, 0
    policies = ["auroc > 0.5", "signal == 'independent'", "verdict.sex == 'clear' or pooled_auroc > 0.6"]
    options = [{}, {"fold_column": "site"}, {"hold_out": "site"}, {"same_as": "site"}, {"audit": False}]
    audits = [
        {},
        LAX,
        {"by": "sex"},
        {"permutations": 100},
        {"same_as": "site"},
        {"seed": 5},
        {"alpha": 1e-6},
    ]
    network = {"aggregator": "mlp", "settings": {"epochs": 10, "learning_rate": 0.03}}
    train(project, tables["good"], "parent", audit=False, **network)
    for name in ("good", "shortcut", "leaked", "shortcut"):
        table = tables["shortcut" if name == "shortcut" else "good"]
        own = draw.choice(options) | ({"init": "parent", **network} if name == "leaked" else {})
        if name == "shortcut" and draw.random() < 0.4:
            table, own = table.drop(columns="site"), {"audit": draw.random() < 0.5}
        trained = train(project, table, name, **own)
        bad[f"{name}@{trained.version}"] = name != "good"
    for _ in range(14):
        model, step = draw.choice(list(bad)), draw.random()
        if step < 0.5:
            with suppress(hv.InputError):  # an option may name a column that this table lacks
                project.audit(model, **draw.choice(audits))
        elif step < 0.65:
            project.audit(model, tables[draw.choice(["chance", "backwards"])], **draw.choice(audits))
            bad[model] = True
        elif step < 0.85:
            project.policy("production", draw.choice(policies))
        for model, is_bad in bad.items():
            with suppress(hv.PromotionRefused):
                project.promote(model, "production")
                assert not is_bad
                promoted += 1
    assert promoted or all(bad.values()) or not project.registry.resolve("good").audits


def test_scores_are_written_as_a_table_that_can_be_audited(project, tables, cli, monkeypatch):
    trained = train(project, tables["good"], audit=False)
    assert cli("models", "scores", "m", "--csv", "scores.csv").status == 0
    written = pd.read_csv("scores.csv", encoding="utf-8-sig").set_index("patient")
    assert written["P_y"].to_dict() == pytest.approx(trained.predictions["P_y"].to_dict())
    assert hv.audit("scores.csv", cohort=tables["good"], fold_column="fold").verdict == "clear"
    assert len(cli("models", "scores", "m", "--json").json["scores"]) == 240


@pytest.mark.parametrize("audited", [False, True])
def test_a_version_whose_tag_is_deleted_is_rebuilt_and_not_clear(project, tables, audited):
    train(project, tables["good"], audit=audited)
    before = project.registry.resolve("m")
    with project.registry.backend.writing() as client:
        for key in (tags.FACTS, tags.SHOWN):
            client.delete_model_version_tag("m", "1", key)
    (row,) = project.models_trained_on(patient="good-7").to_dict("records")
    assert (row["verdict"], row["patients"]) == ("inconclusive" if audited else "unaudited", 240)
    assert project.registry.resolve("m").facts == before.facts
    assert project.audit("m").version_verdict == "clear"


def as_release_0_1(project, model, cohort=None, **options):
    """Audit, and then cut the record and the files down to what format 1 held."""
    result = project.audit(model, cohort, **options)
    version = result.standing
    audit = version.audits[-1]
    with project.registry.backend.writing() as client:
        key, place = tags.AUDIT + audit.run_id, (version.name, str(version.number))
        stored = json.loads(client.get_model_version(*place).tags[key])
        record = stored["record"]
        for name in (
            "screened",
            "passed_over",
            "standard",
            "outdated",
            "sites",
            "technical",
            "statements",
            "joint",
        ):
            del record[name]
        record["findings"] = [
            row[:13] for row in record["findings"] if row[1] not in ("", "external validation")
        ]
        record["required"] = []
        client.set_model_version_tag(*place, key, json.dumps(stored | {"format": 1}))
    return project.registry.resolve(model)


@pytest.mark.parametrize(
    ("dropped", "options", "verdict"),
    [
        (["age"], {}, "clear"),
        ([], {}, "clear"),
        (["site"], {}, "inconclusive"),
        (["patient"], {}, "inconclusive"),
        ([], {"by": ["site", "sex"]}, "inconclusive"),
        ([], {"by": ["site", "sex", "age:58"]}, "inconclusive"),
        ([], {"permutations": 100}, "inconclusive"),
    ],
)
def test_versions_of_release_0_1_are_judged_by_todays_rule(project, tables, dropped, options, verdict):
    table = tables["good"].assign(age=30 + tables["good"].index * 7 % 53)
    train(project, table.drop(columns=dropped), audit=False)
    assert as_release_0_1(project, "m", **options).verdict == project.models()["verdict"][0] == verdict
    stated = {"single_site": "site" in dropped, "one_slide_per_patient": "patient" in dropped}
    assert project.audit("m", **stated).version_verdict == "clear"


def test_a_version_of_release_0_1_with_one_patient_under_two_ids_is_never_clear(project, tables, monkeypatch):
    table = tables["good"].assign(patient=[f"{'PT' if at % 2 else 'pt'}-{at // 2}" for at in range(240)])
    with monkeypatch.context() as patch:
        patch.setattr("histovault.cohort.loading.merge_spellings", lambda tables, source: [])
        train(project, table, audit=False)
    assert as_release_0_1(project, "m").verdict == "inconclusive"
    assert (
        "two ids of one patient" in str(project.audit("m"))
        and project.registry.resolve("m").verdict == "inconclusive"
    )


def test_an_external_audit_of_release_0_1_can_have_failed(project, tables):
    train(project, tables["good"])
    assert as_release_0_1(project, "m", tables["unseen"]).verdict == "clear"
    assert "failed external validation" in as_release_0_1(project, "m", tables["chance"]).judgement.summary()


def set_revision(project, revision):
    with closing(sqlite3.connect(project.registry.backend.database)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = ?", [revision])


def test_a_registry_of_a_newer_mlflow_is_noticed_before_training(project, tables, monkeypatch):
    set_revision(project, "of the future")
    monkeypatch.setattr("histovault.training.sweep.Sweep.run", lambda *_: pytest.fail("it trained"))
    with pytest.raises(hv.RegistryError, match="newer MLflow"):
        train(project, tables["good"])


def test_a_registry_of_an_older_mlflow_is_migrated_with_a_copy(project, tables, caplog):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    from histovault_registry.session import schema_revisions

    train(project, tables["good"])
    backend, older = project.registry.backend, schema_revisions()[1]
    command.downgrade(_get_alembic_config(backend.uri), older)
    assert project.promote("m", "production").verdict == "clear"
    kept = backend.folder / f"mlflow.{older}.db"
    assert str(kept) in caplog.text
    with closing(sqlite3.connect(kept)) as database:
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [(older,)]
