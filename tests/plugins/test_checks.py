"""Every built-in passes the checks, and each check catches the fault that it is for."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

from histovault import Project
from histovault.plugin import (
    AggregatorSpec,
    AnalysisSpec,
    BagOutput,
    CheckOptions,
    Evidence,
    TissueFinderSpec,
    TissueMask,
    conformance_checks,
)
from histovault.plugin.catalogue import Catalogue
from support.slides import TOY, toy_encoder

# Encoders need downloads, and these need a user's files; each is checked where it has them.
NEED_FILES = ("masks", "network", "titan")
BUILT_INS = [
    entry.spec
    for entry in Catalogue().entries.values()
    if entry.kind != "encoder" and entry.spec.name not in NEED_FILES and entry.origin.package == "histovault"
]


def test_every_built_in_passes(worker):
    project = Project(scheduler=worker)
    reports = [project.check_plugin(spec) for spec in [*BUILT_INS, TOY]]
    assert len(reports) > 15
    assert all(reports), "\n".join(repr(report) for report in reports if not report)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_built_ins_that_need_files_pass_with_them(worker, tmp_path):
    Image.new("L", (80, 60), 255).save(tmp_path / "check.png")
    torch.onnx.export(nn.Conv2d(3, 2, 1), (torch.zeros(1, 3, 32, 32),), tmp_path / "net.onnx", dynamo=False)
    for name, settings in [
        ("masks", {"folder": tmp_path}),
        ("network", {"model": tmp_path / "net.onnx", "patch_px": 32}),
        ("timm:resnet18.a1_in1k", {}),
    ]:
        assert (report := Project(scheduler=worker).check_plugin(name, settings=settings)), report


def aggregator(pool=lambda self, tiles, mask: (tiles * mask).sum(1) / mask.sum(1), extra=None, **facts):
    """A sound mean-pooling aggregator, with one part swapped."""

    class Pooling(nn.Module):
        def __init__(self, shape, settings):
            super().__init__()
            self.project, self.head = nn.Linear(shape.width, 8), nn.Linear(8, shape.outputs)
            self.extra = extra and extra()

        def forward(self, bags):
            return BagOutput(self.head(pool(self, self.project(bags.features), bags.mask[..., None])))

    return AggregatorSpec(**{"name": "mine", "build": Pooling, **facts})


def with_auxiliary_loss(loss):
    return aggregator(build=type("Losing", (aggregator().build,), {"auxiliary_loss": loss}))


def analysis(run):
    return AnalysisSpec(name="mine", run=run)


def finder(make):
    return TissueFinderSpec(name="mine", find=lambda slide, settings: make(*slide.overview(8.0)))


def estimator(make):
    return AggregatorSpec(name="mine", estimator=lambda settings: make())


class Note:
    pass


class OwnRegression(LogisticRegression):
    def fit(self, vectors, labels):
        self.note_ = Note()
        return super().fit(vectors, labels)


class ShortLives(Ridge):
    def fit(self, vectors, outcomes):
        return super().fit(vectors, -outcomes["time"])


FAULTS = [
    (aggregator(lambda self, x, mask: x), "shapes", "`logits` is (4, 300, 4). Make it (4, 4)"),
    (aggregator(build=lambda shape, settings: nn.Linear(2, 2)), "shapes", "takes Bags"),
    (aggregator(lambda self, x, mask: x[:, 0] + torch.rand(8)), "determinism", "self.training"),
    (aggregator(lambda self, x, mask: x.mean(1)), "independence of padding", "bags.mask"),
    (aggregator(lambda self, x, mask: x.amax(1)), "independence of padding", "bags.mask"),
    (aggregator(lambda self, x, mask: x[:, 0].softmax(0)), "independence of batch", "never over bags"),
    (
        aggregator(lambda self, x, mask: x.topk(5, 1).values.mean(1)),
        "bags of one tile",
        "test_checks.py, line",
    ),
    (
        aggregator(lambda self, x, mask: self.extra(x[:, 0]), lambda: nn.BatchNorm1d(8)),
        "bags of one tile",
        "BatchNorm",
    ),
    (aggregator(lambda self, x, mask: x[:, 0].detach()), "gradients", "No gradient reaches project.weight"),
    (aggregator(lambda self, x, mask: (x * mask).square().sum(2).sqrt()[:, :8]), "gradients", "not finite"),
    (with_auxiliary_loss(lambda self, bags, out, labels: (out.logits - labels).sum()), "gradients", "NaN"),
    (aggregator(lambda self, x, mask: torch.lerp(x[:, 0], torch.ones(8), 0.5)), "bfloat16", ".float()"),
    (
        aggregator(lambda self, x, mask: self.extra[0](x[:, 0]), lambda: [nn.Linear(8, 8)]),
        "saving and loading",
        "nn.ModuleList",
    ),
    (aggregator(settings={"layer": nn.ReLU}), "settings", "a number, a bool or a text"),
    (aggregator(training={"learning_rat": 0.1}), "trainer settings", "Did you mean 'learning_rate'"),
    (aggregator(extra=lambda lock=threading.Lock(): None), "use on a Dask worker", "locks"),  # noqa: B008
    (
        aggregator(lambda self, x, mask: x[:, 0] * (os.getpid() % 997)),
        "use on a Dask worker",
        "A worker gets another result",
    ),
    (estimator(OwnRegression), "saving and loading", "trusted_types"),
    (estimator(lambda: "forest"), "shapes", "scikit-learn"),
    (replace(TOY, width=9), "shapes", "gives 8 values, not 9"),
    (replace(TOY, preprocessing=replace(TOY.preprocessing, mean=(128,) * 3)), "shapes", "between 0 and 1"),
    (replace(TOY, remote_code=True), "shapes", "--trust-remote-code"),
    (toy_encoder(after=lambda pixels, x: x + torch.rand(8)), "determinism", "self.training"),
    (toy_encoder(after=lambda pixels, x: x + x.mean(0)), "independence of batch", "each tile alone"),
    (toy_encoder(after=lambda pixels, x: x / pixels[:, 0].std((1, 2))[:, None]), "blank tiles", "epsilon"),
    (toy_encoder(after=lambda pixels, x: x * 1e6), "blank tiles", "float16"),
    (
        replace(TOY, build=lambda request: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 8))),
        "loading again",
        "none may stay random",
    ),
    (analysis(lambda case: {"gap": 1}), "result", "Return an Evidence"),
    (analysis(lambda case: Evidence(verdict="bad", reason="x")), "result", "one of clear"),
    (analysis(lambda case: Evidence(strata={"mean": [1]})), "result", "one entry for each"),
    (analysis(lambda case: Evidence(values={"x": np.random.default_rng().random()})), "determinism", "seed"),
    (analysis(lambda case: np.ndarray.sort(case.levels)), "unchanged input", "copy"),
    (
        analysis(lambda case: Evidence(values={"x": np.sort(case.scores[case.levels == 0])[1]})),
        "every task and small strata",
        "one class",
    ),
    (analysis(lambda case: Evidence(figures={"Plot": lambda axes: None})), "figures", "'Plot' stays blank"),
    (finder(lambda pixels, scale: TissueMask(pixels[..., 1] < 200, 1.0)), "shapes", "does not cover"),
    (finder(lambda pixels, scale: TissueMask(pixels[..., 1], scale)), "shapes", "array of bool"),
    (
        finder(lambda pixels, scale: TissueMask(pixels[..., 1] <= pixels[pixels < 200].max(), scale)),
        "blank slides",
        "all false",
    ),
]


@pytest.mark.parametrize(
    ("spec", "name", "advice"), FAULTS, ids=[f"{name}: {advice}" for _, name, advice in FAULTS]
)
def test_a_fault_fails_its_check_with_advice(spec, name, advice, worker):
    (check,) = (
        each for each in conformance_checks(spec, CheckOptions(scheduler=worker)) if str(each) == name
    )
    with pytest.raises(AssertionError) as failure:
        check()
    assert advice in str(failure.value)


@pytest.mark.parametrize("spec", [aggregator(), estimator(LogisticRegression), estimator(ShortLives)])
def test_the_same_plugins_without_a_fault_pass(spec):
    # A worker cannot import this file, where their classes are.
    for check in conformance_checks(spec):
        if "worker" not in str(check):
            check()


def test_the_command_exits_with_the_outcome(cli, worker, tmp_path):
    passed = cli("plugins", "check", "otsu", "--json", "--scheduler", worker.scheduler.address)
    assert (passed.status, passed.json["passed"]) == (0, True)
    (tmp_path / "mine.py").write_text(
        "from histovault.plugin import *\n"
        "spec = AnalysisSpec(name='mine', run=lambda case: print('hi') or 1 / 0)\n"
        "register_analyses = hookimpl(lambda: [spec])"
    )
    failed = cli("plugins", "check", "mine.py", "--json")
    first, *rest = failed.json["checks"]
    assert failed.status == 1
    assert "division by zero (mine.py, line 2)" in first["message"]
    assert {row["status"] for row in rest} == {"skipped"}
    for arguments, message in [
        (["chef"], "Did you mean 'chief'"),
        (["timm"], "timm:NAME"),
        (["gone.py"], "no file gone.py"),
        (["chief", "--set", "hiden=4"], "Did you mean 'hidden'"),
    ]:
        refused = cli("plugins", "check", *arguments)
        assert refused.status == 2
        assert message in refused.err
