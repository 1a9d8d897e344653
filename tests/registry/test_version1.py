"""A registry in format 1, with one model and its audit, must open for ever. Never make it anew."""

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
