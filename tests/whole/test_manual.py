"""The examples of the reference pages. The two tutorials have tests of their own."""

import numpy as np
import pandas as pd
import pytest
import torch
import typer
import xarray

import histovault as hv
from histovault.cli.main import app
from support.manual import PAGES, ROOT, blocks, commands, run_example
from support.slides import TOY, tissue, write_svs

DOCS = ROOT / "docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_is_one_that_the_program_takes(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "CHIEF_pretraining.pth").touch()
    for arguments, _ in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        assert command.make_context("histovault", arguments).args == []


def test_the_examples_on_a_small_cohort(cli, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    names = [f"{number:03}.1" for number in range(80)]
    table = pd.DataFrame({"slide": names, "patient": [name[:3] for name in names], "age": 60})
    table = table.assign(ER=np.arange(80) % 2, TP53=np.arange(80) // 2 % 2, TMB=random.uniform(0, 20, 80))
    table["grade"] = random.choice(["G1", "G2"], 80)
    table["site"] = np.where(np.arange(80) // 4 % 2, "A", "B")
    for row, (name, er) in enumerate(zip(names, table["ER"], strict=True)):
        write_svs(
            tmp_path / f"slides/{name}.svs", tissue(256, 512, row, (200, 120 - 50 * er, 180)), factors=(1,)
        )
    write_svs(tmp_path / "new-slides/new.svs")
    write_svs(tmp_path / "slide.svs", tissue(512, 512))
    for name in ("cohort", "brca", "cptac", "clinical", "patients", "more_columns"):
        table[:50].to_csv(tmp_path / f"{name}.csv", index=False)
    table[50:].to_csv(tmp_path / "other_hospital.csv", index=False)
    table[["patient", "ER"]].assign(P_ER=random.random(80)).to_csv(tmp_path / "scores.csv", index=False)
    # A stand-in for the encoder, and a worker in this process, keep this quick.
    project = hv.Project(plugins=[TOY])
    monkeypatch.setattr(hv.Project, "catalogue", project.catalogue)
    monkeypatch.setattr("histovault.embedding.job.local_workers", lambda settings, count: [])
    project.embed("slides", encoder=TOY, features="r50")

    for page in ("training.md", "audit.md", "registry.md"):
        for arguments, status in commands(DOCS / page):
            outcome = cli(*arguments)
            gated = arguments[:2] == ["models", "promote"] and "--accept" not in arguments
            assert outcome.status in ((0, 3) if gated else (status,)), (arguments, outcome.err)
    seen = []
    for page in ("audit.md", "formats.md", "moving.md"):
        for text in blocks(DOCS / page, "python", "py"):
            run_example(text, tmp_path, hv=hv, torch=torch, xarray=xarray, model=seen.append)
    assert [bag.shape for bag in seen] == [(2, 8)] * 80
