"""Versions, the gate and durability, on real MLflow with made-up models."""

import getpass
import json
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from histovault import Project, PromotionRefused, RegistryError
from histovault_registry import tags
from histovault_registry.server import read_through_client
from support.registries import finding, ready_project, record, register

CONFOUNDED = finding("TP53", "confounded", auroc=0.873, adjusted_auroc=0.799)


def clear_version(registry, name="m"):
    return registry.record_audit(register(registry, name), record())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_references(registry):
    clear_version(registry), register(registry), register(registry, "other")
    registry.promote("m@1", "production")
    found = [str(registry.resolve(name)) for name in ("m", "m@latest", "m@1", "m@v1", "m@production")]
    assert found == ["m@2", "m@2", "m@1", "m@1", "m@1"]
    for name, words in {
        "othr": "Did you mean 'other'",
        "m@3": "latest version is 2",
        "m@": "production",
    }.items():
        with pytest.raises(RegistryError, match=words):
            registry.resolve(name)


def test_reading_makes_no_project(cli, tmp_path):
    assert cli("models", "list", "--where", "verdict.site == 'clear' and 'a' in aliases", "--json").json == {
        "models": []
    }
    for command in (
        ["models", "show", "m"],
        ["models", "promote", "m", "best"],
        ["ui"],
        ["predict", "m", "a.svs"],
    ):
        outcome = cli(*command)
        assert outcome.status == 2 and "--project" in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", " a", "a@b", "..", "a\nb", "x" * 201])
def test_bad_names_are_refused(registry, name):
    with pytest.raises(RegistryError, match="cannot be named"):
        register(registry, name)


def test_the_gate_and_its_history(cli, registry):
    version = register(registry)
    assert cli("models", "promote", "m", "production").status == 3
    registry.record_audit(version, record(finding(), CONFOUNDED))
    refused = cli("models", "promote", "m", "production")
    assert refused.status == 3 and "by TP53" in refused.err and "0.799" in refused.err
    assert cli("models", "promote", "m", "production", "--accept", " ").status == 2
    for alias in ("latest", "v1", "7", "a b", "a@b"):
        assert cli("models", "promote", "m", alias, "--accept", "why").status == 2
    assert registry.resolve("m").aliases == registry.resolve("m").promotions == []

    assert cli("models", "promote", "m", "production", "--accept", "research only").status == 0
    (promotion,) = registry.resolve("m@production").promotions
    assert (promotion.who, promotion.reason, promotion.verdict) == (
        getpass.getuser(),
        "research only",
        "confounded",
    )
    assert registry.resolve("m").warnings == []

    clear_version(registry)
    assert cli("models", "promote", "m", "production", "--json").json["version"] == 2
    assert [version.aliases for version in registry.versions()] == [[], ["production"]]
    assert registry.resolve("m@1").promotions == [promotion]


def test_a_new_finding_on_a_promoted_version_is_shown(cli, registry):
    version = clear_version(registry)
    registry.promote("m", "production")
    registry.record_audit(version, record(CONFOUNDED, external=True, cohort="cptac.csv"))
    listed = cli("models", "list")
    assert "by TP53" in listed.out
    assert "m@1: New since it was promoted to 'production': MSI by TP53 in cptac.csv" in listed.err
    registry.promote("m", "production", accept="known")
    assert cli("models", "list").err == ""


def test_an_alias_set_behind_the_gate_is_shown(registry):
    register(registry)
    with registry.backend.writing() as client:
        client.set_registered_model_alias("m", "production", "1")
    assert "outside the audit gate" in registry.versions()[0].warnings[0]


@pytest.mark.parametrize("for_good", [False, True])
def test_a_deleted_audit_run_never_leaves_a_version_clear(project, registry, for_good):
    good = clear_version(registry, "good")
    bad = registry.record_audit(clear_version(registry, "bad"), record(CONFOUNDED))
    with registry.backend.writing() as client:
        for version in (good, bad):
            client.delete_run(version.audits[-1].run_id)
            if for_good:  # as `mlflow gc` does
                client._tracking_client.store._hard_delete_run(version.audits[-1].run_id)
    assert project.models()["verdict"].tolist() == ["confounded", "inconclusive"]
    with pytest.raises(PromotionRefused, match="deleted"):
        project.promote("good", "production")
    assert registry.record_audit(good, record()).verdict == "clear"
    assert registry.record_audit(bad, record()).verdict == "confounded"


def test_a_deleted_record_never_leaves_a_version_clear(registry):
    version = registry.record_audit(clear_version(registry), record(CONFOUNDED))
    with registry.backend.writing() as client:
        client.delete_model_version_tag("m", "1", tags.AUDIT + version.audits[-1].run_id)
    assert registry.resolve("m").verdict == "inconclusive"


@pytest.mark.parametrize("change", ["same size and time", "extra file", "gone"])
def test_changed_weights_never_leave_a_version_clear(cli, project, registry, change):
    weights = clear_version(registry).folder / "weights.safetensors"
    assert project.models()["verdict"].tolist() == ["clear"]
    before = weights.stat()
    if change == "gone":
        shutil.rmtree(weights.parents[2])
    else:
        weights.with_name(weights.name if change != "extra file" else "more").write_bytes(
            bytes(before.st_size)
        )
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.models()["verdict"].tolist() == ["unaudited"]
    assert cli("models", "promote", "m", "production", "--accept", "please").status == 3
    assert "files have changed" in cli("models", "show", "m").out
    with pytest.raises(RegistryError, match="files have changed"):
        registry.resolve("m")


def test_an_audit_of_other_weights_does_not_count(registry):
    other = replace(register(registry), weights_digest="sha256:other")
    assert registry.record_audit(other, record()).verdict == "unaudited"


@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
def test_a_moved_or_copied_project_never_touches_its_old_place(project, tmp_path, how):
    clear_version(project.registry)
    moved = Project(how(project.path, tmp_path / "O'Brien %20?# 新"))
    before = snapshot(project.path)
    assert moved.promote("m", "production").folder.is_relative_to(moved.path)
    clear_version(moved.registry)
    assert moved.models()["verdict"].tolist() == ["clear", "clear"]
    assert snapshot(project.path) == before and project.path.exists() == (how is shutil.copytree)
    with closing(sqlite3.connect(moved.registry.backend.database)) as database:
        assert project.path.as_uri() not in "".join(database.iterdump())
    # A new project in the old place must not reach the moved database through MLflow's pooled connections.
    shutil.rmtree(project.path, ignore_errors=True)
    assert register(Project(ready_project(project.path)).registry).number == 1 and len(moved.models()) == 2


def test_direct_reading_agrees_with_mlflows_client(registry):
    for name in ("m", "m", "M", "O'Brien", "gone"):
        last = clear_version(registry, name)
    registry.promote("m@1", "production"), registry.promote("O'Brien", "best")
    with registry.backend.writing() as client:
        client.delete_run(last.audits[0].run_id)
        client.delete_model_version("gone", "1")
        client.rename_registered_model("M", "renamed")
        client.create_registered_model("a stranger's")
        client.create_model_version("a stranger's", "s3://bucket/model", tags={"owner": "x"})
        for name in (None, "m", "O'Brien", "absent"):
            theirs, ours = read_through_client(client, name), registry.backend.read(name)
            assert sorted(ours[0], key=lambda found: (found.name, found.number)) == theirs[0]
            assert ours[1] == theirs[1]
    assert list(map(str, registry.versions())) == ["O'Brien@1", "m@1", "m@2", "renamed@1"]


def test_records_longer_than_a_tag_stay_whole(registry):
    many = record(*(finding(f"基因 {number}", reason="x" * 100) for number in range(1200)))
    (audit,) = registry.record_audit(register(registry), many).audits
    assert [each.by for each in audit.record.findings] == [each.by for each in many.findings]


def test_a_newer_format_is_refused_by_name(registry):
    register(registry)
    with registry.backend.writing() as client:
        client.set_model_version_tag("m", "1", tags.FACTS, json.dumps({"format": 2}))
    with pytest.raises(RegistryError, match="m@1 has registry format 2"):
        registry.versions()


def test_a_ruined_database_gets_one_message(cli, registry):
    registry.backend.database.write_bytes(b"not a database" * 100)
    outcome = cli("models", "list")
    assert outcome.status == 2 and "restore it from a backup" in outcome.err


def test_the_users_own_mlflow_is_left_alone(registry, tmp_path, monkeypatch, capfd):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///theirs.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def state():
        level = logging.getLogger("mlflow").level
        return (
            mlflow.get_tracking_uri(),
            mlflow.get_registry_uri(),
            mlflow.active_run(),
            level,
            dict(os.environ),
        )

    before = state()
    registry.promote(str(clear_version(registry)), "production")
    assert state() == before
    assert [path.name for path in tmp_path.iterdir()] == ["vault"]
    assert capfd.readouterr() == ("", "")


def test_listing_imports_neither_mlflow_nor_torch(project):
    clear_version(project.registry)
    code = """if True:
        import sys, histovault
        clear = histovault.Project(sys.argv[1]).models("verdict == 'clear'")
        print(len(clear), {"mlflow", "torch", "dask"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code, project.path], text=True) == "1 set()\n"
