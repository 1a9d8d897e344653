"""A model must repeat its stored output, whatever has happened to its plugin since."""

import pytest
import torch

import histovault as hv
from histovault.plugin import AggregatorSpec, BagOutput
from histovault.plugin.catalogue import Origin
from histovault.training import journal
from histovault.training.saved import SavedModel
from support.training import toy_project, trainer


class Signed(torch.nn.Module):
    sign = 1

    def __init__(self, shape, settings):
        super().__init__()
        self.head = torch.nn.Linear(shape.width, shape.outputs)

    def forward(self, bags):
        mean = (bags.features * bags.mask[..., None]).sum(1) / bags.mask.sum(1, keepdim=True)
        return BagOutput(self.sign * self.head(mean))


SPEC = AggregatorSpec(name="signed", build=Signed)


@pytest.fixture
def project_and_train(tmp_path, monkeypatch):
    project, table = toy_project(tmp_path, 48)
    project = hv.Project(project.path, plugins=[SPEC])
    monkeypatch.setattr(project.catalogue, "origin", lambda kind, name: Origin("theirs", "1.0"))
    return project, lambda: trainer(project, table)(aggregator="signed", model="m", workers=1)


def test_a_changed_forward_is_refused(project_and_train, monkeypatch):
    project, train = project_and_train
    train()
    assert project.predict("m", ["001.0"]).slides["status"].tolist() == ["scored"]
    monkeypatch.setattr(Signed, "sign", -1)
    with pytest.raises(hv.InputError, match="its code has changed"):
        project.predict("m", ["001.0"])


def test_a_model_without_a_probe_is_held_to_its_stored_scores(project_and_train, monkeypatch):
    project, train = project_and_train
    folder = train().saved.folder
    for probe in folder.glob("fold-*.json"):
        probe.unlink()
    SavedModel.load(folder, project.catalogue).check_unprobed(project.store)
    monkeypatch.setattr(Signed, "sign", -1)
    with pytest.raises(hv.InputError, match="its code has changed"):
        SavedModel.load(folder, project.catalogue).check_unprobed(project.store)


def test_an_interrupted_run_does_not_resume_the_folds_of_changed_code(project_and_train, monkeypatch, caplog):
    project, train = project_and_train
    keep = journal.Journal.add_fold

    def keep_and_stop(*arguments):
        keep(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal.Journal, "add_fold", keep_and_stop)
        train()
    monkeypatch.setattr(Signed, "sign", -1)
    train()
    assert "starts anew" in caplog.text
    assert project.predict("m", ["001.0"]).slides["status"].tolist() == ["scored"]
