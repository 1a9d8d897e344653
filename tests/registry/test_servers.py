"""A team's MLflow server, and `histovault ui`, both real and on loopback."""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from html import unescape

import psutil
import pytest

from histovault import Project
from histovault_registry import ui
from support.marked import stored_cohort
from support.registries import ready_project


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def server(tmp_path_factory):
    """Its address, and the folder in which it keeps the files that it is sent."""
    folder = ready_project(tmp_path_factory.mktemp("server")) / "registry"
    with closing(sqlite3.connect(folder / "mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET name = 'theirs' WHERE name = 'histovault'")
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    process = subprocess.Popen(
        [*command, "--backend-store-uri", "sqlite:///mlflow.db"], cwd=folder, env=os.environ | ui.SETTINGS
    )
    with ui.Ui(f"http://127.0.0.1:{port}", process) as running:
        while not ui._answers(port):
            assert process.poll() is None
            time.sleep(0.2)
        yield running.url, folder / "mlartifacts"


def test_the_whole_flow_through_a_server(server, cli, tmp_path, monkeypatch):
    url, files = server
    monkeypatch.setenv("HISTOVAULT_MLFLOW", url)
    project = Project()
    stored_cohort(project).to_csv("cohort.csv", index=False)
    stored_cohort(project, 200, prefix="q").to_csv("other.csv", index=False)
    for name, target in (("O'Brien/y", "y"), ("marker", "marker")):
        options = ("--features", "f", "--target", target, "--aggregator", "linear", "--model", name)
        assert cli("train", "cohort.csv", *options).status == 0
    assert cli("audit", "O'Brien/y", "--cohort", "other.csv").status == 0
    assert cli("models", "promote", "marker", "production").status == 3
    assert cli("models", "promote", "O'Brien/y", "production").status == 0
    assert not (tmp_path / "vault/registry/mlflow.db").exists()

    # A colleague has the features, and nothing else.
    shutil.copytree("vault/features", "colleague/features")
    monkeypatch.setenv("HISTOVAULT_PROJECT", "colleague")
    listed = cli("models", "list", "--where", "verdict == 'clear' and external", "--json")
    assert [(row["name"], row["aliases"]) for row in listed.json["models"]] == [("O'Brien/y", ["production"])]
    predicted = cli("predict", "O'Brien/y@production", "q000", "q001", "--json")
    assert [row["score"] > 0.5 for row in predicted.json["predictions"]] == [False, True]
    assert (listed.err, predicted.err) == ("", "Scoring on cpu.\n")
    assert all(audit["report"] for audit in cli("models", "show", "O'Brien/y", "--json").json["audits"])
    assert len(Project().models_trained_on(patient="p007")) == 2
    assert cli("ui", "--json").json["url"].startswith(url)

    version = Project().registry.resolve("O'Brien/y")
    with project.registry.backend.writing() as client:
        client.delete_run(version.audits[1].run_id)
        assert project.models("external or verdict == 'clear'").empty
        client.restore_run(version.audits[1].run_id)
    assert len(project.models("verdict == 'clear'")) == 1
    weights = next(files.glob(f"*/{version.run_id}/**/*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert project.models("verdict == 'clear'").empty
    assert cli("models", "promote", "O'Brien/y", "best").status == 3
    assert cli("predict", "O'Brien/y", "q000").status == 2


def test_a_server_that_does_not_answer_gets_one_message(cli, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        monkeypatch.setenv("HISTOVAULT_MLFLOW", f"http://me:secret@127.0.0.1:{ours.getsockname()[1]}")
        outcome = cli("models", "list")
    assert outcome.status == 2 and "No MLflow server answers" in outcome.err and "secret" not in outcome.err
    monkeypatch.setenv("HISTOVAULT_MLFLOW", "mlruns")
    assert "not the address" in cli("models", "list").err


def test_a_port_in_use_is_refused(project, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("ui", "--port", taken.getsockname()[1])
    assert outcome.status == 2 and "--port" in outcome.err


def test_the_ui_leads_from_a_version_to_its_report(project, browse, tmp_path):
    project.train(
        stored_cohort(project), features="f", target="marker", aggregator="linear", model="ER+ 胃癌"
    )
    moved = shutil.move(project.path, tmp_path / "moved here")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
    command = [sys.executable, "-m", "histovault", "ui", "--port", str(free_port()), "--project", moved]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, cwd=tmp_path
    ) as process:
        try:
            url = process.stdout.readline().split()[-1].partition("/#")[0]
            children = psutil.Process(process.pid).children(recursive=True)
            sockets = [each for child in children for each in child.net_connections()]
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            assert all(child.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true" for child in children)
            page = browse(f"{url}/#/models/ER%2B%20胃癌/versions/1")
            link = re.search(r'href="([^"]+report.html)"[^>]*>Audit of 120 patients: confounded', page)
            assert "<iframe" in browse(f"{url}/{unescape(link[1])}")
        finally:
            process.terminate()
    assert process.returncode == 0 and not psutil.wait_procs(children, timeout=60)[1]
    assert not project.path.exists() and not list(tmp_path.rglob("mlruns"))
