import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from histovault import Project
from histovault_plugins.encoders.weights import hub_file
from support.manual import ROOT, blocks, commands, run_example

# Python runs this in every process. It notes each address, and lets none but loopback be reached.
WATCHER = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.environ["ADDRESS_LOG"], "a") as log:
        print(host, file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"{host} is not loopback")

sys.addaudithook(watch)
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("demo")
    hub_file("timm/resnet50.tv_in1k", None)
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    # Nothing else is passed on: MLflow turns its telemetry off by itself when it sees pytest or CI.
    kept = {
        name: os.environ[name]
        for name in ("PATH", "HOME", "HF_HOME", "OPENBLAS_CORETYPE")
        if name in os.environ
    }
    finished = subprocess.run(
        [sys.executable, "-m", "histovault", "demo", "--json"],
        env={**kept, "PYTHONPATH": str(tmp_path), "ADDRESS_LOG": str(tmp_path / "addresses")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return tmp_path, finished


def test_the_demo_promotes_one_model_catches_the_other_and_stays_on_this_machine(demo):
    tmp_path, finished = demo
    assert (
        {"127.0.0.1"}
        <= set((tmp_path / "addresses").read_text().split())
        <= {"127.0.0.1", "::1", "localhost"}
    )

    tumour, marker = json.loads(finished.stdout)["models"]
    assert (tumour["verdict"], tumour["promoted"], tumour["auroc"] > 0.95) == ("clear", True, True)
    assert (marker["verdict"], marker["promoted"], "site" in marker["refusal"]) == ("confounded", False, True)
    assert "onfounded by site" in Path(marker["report"]).read_text(encoding="utf-8")
    assert Project(tmp_path / "vault").models(where="alias == 'production'")["name"].tolist() == [
        "demo-tumour"
    ]
    assert {path.name for path in tmp_path.iterdir()} <= {
        "vault",
        "addresses",
        "sitecustomize.py",
        "__pycache__",
    }


def test_the_tutorial(demo, cli, tmp_path):
    shutil.copytree(demo[0] / "vault", tmp_path / "vault")
    page = ROOT / "docs" / "tutorial.md"
    first, *rest = commands(page)
    assert first == (["demo"], 0)
    for arguments, status in rest:
        outcome = cli(*arguments)
        assert outcome.status == status, (arguments, outcome.err)
    (table,), (script,) = blocks(page, "text"), blocks(page, "python")
    assert (tmp_path / "vault/demo/cohort.csv").read_text().startswith(table)
    run_example(script, tmp_path)
    models = Project(tmp_path / "vault").models().set_index("name")
    assert models.loc[["tumour", "marker", "from-python"], "verdict"].tolist() == [
        "clear",
        "confounded",
        "clear",
    ]
    assert {path.name for path in (tmp_path / "maps").iterdir()} >= {"S02.png", "S02.geojson"}
