import os
import shutil
import subprocess

import pytest

from histovault import Project
from histovault.plugin.catalogue import Catalogue
from histovault.project import workspace
from support.marked import ENCODER, marked_cohort
from support.registries import ready_project


@pytest.fixture
def project(tmp_path):
    """The project that the `cli` fixture works on, with an empty registry."""
    return Project(ready_project(tmp_path / "vault"))


@pytest.fixture
def registry(project):
    return project.registry


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    project = Project(ready_project(folder / "vault"), plugins=[ENCODER])
    cohort = marked_cohort(folder / "slides")
    project.embed(folder / "slides", encoder=ENCODER, features="toy", workers=0)
    project.train(cohort, features="toy", target="mark", aggregator="abmil", model="mark", audit=False)
    return project.path, cohort


@pytest.fixture
def trained(_trained, tmp_path, monkeypatch):
    """The `cli` fixture's project, with the model `mark` trained on slides, and their encoder installed."""
    shutil.copytree(_trained[0], tmp_path / "vault")
    _trained[1].to_csv(tmp_path / "cohort.csv", index=False)
    (tmp_path / "slides").symlink_to(_trained[0].with_name("slides"))
    monkeypatch.setattr(workspace, "Catalogue", lambda plugins: Catalogue([ENCODER, *plugins]))
    return Project(tmp_path / "vault")


@pytest.fixture
def browse(tmp_path):
    """Gives a page's document, once headless Chromium has run its scripts."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not installed")
    options = [
        *("--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'chromium'}"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"),
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--window-size=1400,1000", "--virtual-time-budget=15000", "--dump-dom"),
    ]
    return lambda url: (
        subprocess.run(
            [program, *options, url], capture_output=True, check=True, encoding="utf-8", timeout=240
        ).stdout
    )
