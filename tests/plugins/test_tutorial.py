"""Runs the code of docs/plugins.md, as it stands there."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from safetensors.torch import save_file

import histovault as hv
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe
from support.authors import pip_install, python
from support.registries import ready_project

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8")
BLOCKS = dict(re.findall(r'```\w+ title="(.+?)"\n(.*?)```', PAGE, re.DOTALL))


@pytest.fixture(autouse=True)
def _files(cli, tmp_path):
    for name, code in BLOCKS.items():
        if name.endswith(".py"):
            (tmp_path / name).write_text(code)


def test_each_kind_takes_about_twenty_lines():
    for name in ("best_tiles.py", "my_resnet.py", "missed.py", "saturated.py"):
        assert len(list(filter(None, BLOCKS[name].splitlines()))) <= 21


def test_the_file_passes_the_checks_and_fails_without_its_mask(cli, worker, tmp_path):
    command = [*shlex.split(BLOCKS["check"])[1:], "--scheduler", worker.scheduler.address]
    assert (checked := cli(*command)).status == 0, checked.out
    (tmp_path / "best_tiles.py").write_text(re.sub(r"\.masked_fill\(.*?inf\)", "", BLOCKS["best_tiles.py"]))
    assert "failed   independence of padding" in cli(*command).out


def test_the_script_trains_with_it(tmp_path, monkeypatch):
    tiles = hv.Project(ready_project(tmp_path / "vault")).store.create("tiles", Recipe(width=4))
    for n in range(40):
        tiles.write(f"s{n}", Bag(np.random.default_rng(n).normal(n % 2, 1, (1 + n % 9, 4))))
    pd.DataFrame({"slide": [f"s{n}" for n in range(40)], "ER": [0, 1] * 20}).to_csv("cohort.csv", index=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert runpy.run_path("use.py")["result"].metrics["auroc"] > 0.85


def test_the_file_becomes_an_installed_package(cli, tmp_path, monkeypatch):
    site = tmp_path / "site"
    for program, *arguments in map(shlex.split, BLOCKS["package"].splitlines()):
        if program == "histovault":
            assert (outcome := cli(*arguments)).status == 0
        elif program == "pip":
            pip_install(tmp_path / arguments[-1], site=site)
            monkeypatch.syspath_prepend(site)
        elif program == "pytest":
            python("-m", "pytest", *arguments, "-k", "not worker", cwd=tmp_path, site=site)
        else:
            {"rm": lambda file: Path(file).unlink(), "mv": shutil.move}[program](*arguments)
    assert re.search(r"aggregator +best-tiles +best-tiles +0\.1\.0", outcome.out)


def test_the_other_kinds_pass_the_checks(worker, tmp_path):
    save_file(
        timm.create_model("resnet10t", num_classes=0).state_dict(), weights := tmp_path / "w.safetensors"
    )
    project = hv.Project(scheduler=worker)
    for file in ("my_resnet.py", "missed.py", "saturated.py"):
        assert (report := project.check_plugin(file, weights=weights)), report
    printed = python("-m", "pytest", "-k", "not worker", cwd=tmp_path, site=tmp_path)
    assert "5 passed" in printed


def test_the_analysis_decides_a_verdict():
    random, site = np.random.default_rng(0), np.repeat([0, 1], 1500)
    label = random.integers(2, size=3000)
    # Scores near 0.5 for positives, so that a shift too small for the built-in rules crosses the threshold.
    score = np.where(label, 0.5 + 0.01 * (site - 0.5), 0.1) + random.normal(0, 0.005, 3000)
    table = pd.DataFrame({"patient": range(3000), "ER": label, "P": score, "site": site})
    asked = {"label": "ER", "score": "P", "by": ["site"], "permutations": 200, "resamples": 100}
    assert hv.audit(table, **asked).verdict == "clear"
    assert hv.audit(table, **asked, plugins=[runpy.run_path("missed.py")["SPEC"]]).verdict == "inconclusive"
