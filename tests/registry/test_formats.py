"""Registries in each format, with one model and its audits, must open for ever. Never make them anew."""

import zipfile
from pathlib import Path

import pytest

from histovault import Project


def test_a_version_1_registry_still_works(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("version1.zip")) as archive:
        archive.extractall(tmp_path)
    project = Project(tmp_path)
    (row,) = project.models("alias == 'production' and verdict.site == 'clear'").to_dict("records")
    assert (row["name"], row["version"], row["aggregator"], row["verdict"]) == ("frozen", 1, "abmil", "clear")
    card = project.model("frozen@production")
    assert card.cohort["patients"] == 120 and card.promotions["verdict"].tolist() == ["clear"]
    scores = project.predict("frozen", features="f").slides["score"].tolist()
    assert scores == pytest.approx([0.00352, 0.98923], abs=1e-4)


def test_a_version_2_registry_still_works(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("version2.zip")) as archive:
        archive.extractall(tmp_path)
    project, policy = Project(tmp_path), "signal == 'independent' and external_auroc > 0.75"
    (row,) = project.models("alias == 'production'").to_dict("records")
    assert (row["verdict"], row["signal"], row["tested"]) == ("clear", "independent", ["sex", "site"])
    figures = [row[name] for name in ("joint_auroc", "external_auroc", "adjusted_auroc", "worst_stratum")]
    assert figures == pytest.approx([0.9809, 0.9739, 0.9742, 0.96], abs=1e-4)
    assert project.policy()[["alias", "require", "who"]].to_numpy().tolist() == [
        ["production", policy, "lab"]
    ]
    assert [promotion.policy for promotion in project.promote("m", "staging").promotions] == [policy, ""]
