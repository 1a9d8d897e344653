"""No GPU is needed: a script stands in for nvidia-smi."""

import os

import pytest
import torch

from histovault import InputError, Project
from histovault.embedding.engine import Engine
from histovault.hardware import choose_device, device_name
from support.slides import TOY, tissue, toy_encoder, write_svs
from support.training import TINY, toy_project, trainer

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
REMEDY = r"has a GPU that torch cannot use \(.+\)\. Update the NVIDIA driver.*--device cpu"


@pytest.fixture
def listed_gpu(tmp_path, monkeypatch):
    script = tmp_path / "bin/nvidia-smi"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\necho GPU-0a1b\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@without_gpu
def test_embed_stops_at_a_gpu_that_torch_cannot_use(listed_gpu, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "histovault")
    project, slide = Project(tmp_path), write_svs(tmp_path / "s.svs", tissue(256, 256))
    with pytest.raises(InputError, match=REMEDY):
        project.embed(slide, encoder=TOY, workers=0)
    assert project.store.names() == []
    assert project.embed(slide, encoder=TOY, workers=0, device="cpu")["status"].item() == "written"
    assert caplog.messages.count("Embedding on cpu.") == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="sees no GPU"):
        choose_device("cuda")


@without_gpu
def test_so_do_train_predict_and_aggregate(listed_gpu, tmp_path, cli, caplog):
    caplog.set_level("INFO", "histovault")
    project, table = toy_project(tmp_path / "vault", patients=24)
    train = trainer(project, table)
    with pytest.raises(InputError, match=REMEDY):
        train(aggregator="abmil", settings=TINY, folds=2)
    train(aggregator="abmil", settings=TINY | {"device": "cpu", "epochs": 1}, folds=2)
    train(model="no-network", folds=2)
    assert caplog.messages.count("Training on cpu.") == 2
    for command, doing in (
        (("predict", "tumour", "001.0"), "Scoring"),
        (("aggregate", "toy", "--model", "tumour"), "Aggregating"),
    ):
        refused, done = cli(*command), cli(*command, "--device", "cpu")
        assert (refused.status, done.status) == (2, 0)
        assert "has a GPU that torch cannot use" in refused.err
        assert f"{doing} on cpu." in done.err
    assert "Did you mean 'cpu'" in cli("predict", "tumour", "001.0", "--device", "cpuu").err


def test_gpus_are_tried_and_taken_in_turn(monkeypatch):
    def ones(count, device):
        if device.index == 1:
            raise torch.AcceleratorError("CUDA error: no kernel image is available\nFor debugging consider")
        return torch.zeros(count)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"Model {device.index}")
    monkeypatch.setattr(torch, "ones", ones)
    assert device_name(choose_device("auto", 2)) == "cuda (Model 0)"
    with pytest.raises(InputError, match=r"cannot use \(CUDA error: no kernel image is available\)\. Update"):
        choose_device("auto", 3)


def test_float32_is_not_tf32():
    def note(pixels, vectors):
        seen.append((torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))
        return vectors

    seen = []
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("high")
    Engine(toy_encoder(after=note), precision="float32").embed([tissue(64, 64)])
    assert seen[-1] == ("ieee", "ieee")
    assert not torch.backends.cudnn.allow_tf32
