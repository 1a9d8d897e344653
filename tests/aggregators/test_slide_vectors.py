import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from histovault import DamagedError, InputError, Project
from histovault.cluster import connect
from histovault_plugins.aggregators import titan as titan_plugin
from histovault_plugins.aggregators.titan import grid_cells
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.recipe import Recipe
from support import published
from support.published import chief_checkpoint, chief_forward
from support.registries import ready_project
from support.slides import TOY, tissue, write_svs

titan, hub_cache = published.titan, published.hub_cache
QUICKLY = {"target": "label", "folds": 2, "audit": False}
SMALL_CHIEF = {"aggregator": "chief", "settings": {"epochs": 1, "hidden": 8, "attention_hidden": 4}}


def fill(project, name="tiles", slides=range(3), width=768, mpp=0.2521):
    """Slides of 4 × 3 tiles, far from the origin, whose features tell their labels."""
    tiles = project.store.create(name, Recipe(encoder="conch", width=width))
    rows, columns = np.indices((3, 4)).reshape(2, -1) * 2031 + 150_000
    for number in slides:
        features = np.random.default_rng(number).normal(number % 2, 1, (12, width)).astype(np.float16)
        tiles.write(f"s{number}", Bag(features, columns, rows), SlideRecord(mpp=mpp))
    return pd.DataFrame({"slide": [f"s{n}" for n in slides], "label": [n % 2 for n in slides]})


def vector(project, name, slide):
    return project.store.open(name).read(slide).features[0].astype(np.float32)


@pytest.fixture
def project(tmp_path):
    return Project(ready_project(tmp_path / "vault"))


def test_a_published_chief_gives_the_attention_weighted_mean(project, cli, tmp_path):
    fill(project)
    tiles = project.store.open("tiles")
    tiles.write("blank", Bag(np.empty((0, 768))), SlideRecord(reason="No tissue."))
    torch.save(published := chief_checkpoint(), tmp_path / "chief.pth")
    command = ("aggregate", "tiles", "--aggregator", "chief", "--weights", "chief.pth", "--json")
    made = cli(*command).json
    assert made["features"] == "tiles-chief"
    assert [row["status"] for row in made["slides"]] == ["empty", "written", "written", "written"]
    assert made["slides"][0]["reason"] == "No tissue."
    assert project.store.open("tiles-chief").recipe.level == "slide"
    _, expected = chief_forward(published, torch.tensor(tiles.read("s1").features).float())
    assert vector(project, "tiles-chief", "s1") == pytest.approx(expected.numpy(), abs=2e-3)

    tiles.write("s1", tiles.read("s0"))
    assert [row["status"] for row in cli(*command).json["slides"]] == ["empty", "cached", "written", "cached"]
    published["attention_net.0.bias"] += 1
    torch.save(published, tmp_path / "chief.pth")
    assert "another recipe" in cli(*command).err


def test_what_cannot_give_vectors_is_refused(project, tmp_path):
    fill(project)
    fill(project, "narrow", width=8)
    torch.save(chief_checkpoint(), whole := tmp_path / "chief.pth")
    torch.save({"project.0.bias": torch.zeros(128)}, part := tmp_path / "part.pth")
    project.aggregate("tiles", aggregator="chief", weights=whole, features="vectors")
    for tiles, options, message in [
        ("tiles", {}, "--model alone, or --aggregator"),
        ("tiles", {"aggregator": "chief"}, "no weights of its own"),
        ("tiles", {"aggregator": "linear", "weights": whole}, "no slide embedding"),
        ("tiles", {"aggregator": "abmil", "weights": part}, "leaves some weights of 'abmil' random"),
        ("narrow", {"aggregator": "chief", "weights": whole}, "same width"),
        ("narrow", {"aggregator": "titan", "trust_remote_code": True}, "--encoder conch-v1.5"),
        ("vectors", {"aggregator": "chief", "weights": whole}, "one vector for each slide already"),
    ]:
        with pytest.raises(InputError, match=message):
            project.aggregate(tiles, **options)
    assert project.store.names() == ["narrow", "tiles", "vectors"]


def test_titans_code_runs_only_with_consent(project, titan, cli, tmp_path):
    fill(project, slides=range(24)).to_csv(tmp_path / "cohort.csv", index=False)
    source = ("--aggregator", "titan", "--set", f"source={titan}")
    for command in [
        ("aggregate", "tiles", *source),
        ("train", "cohort.csv", "--features", "tiles", "--target", "label", *source),
        ("plugins", "check", "titan", *source[2:]),
    ]:
        refused = cli(*command)
        assert refused.status != 0
        assert "--trust-remote-code" in refused.err + refused.out
    assert not (tmp_path / "ran").exists()
    assert cli("aggregate", "tiles", *source, "--trust-remote-code").status == 0
    assert (tmp_path / "ran").exists()


def test_titan_gets_one_slide_at_a_time_on_its_grid_and_feeds_the_linear_model(project, titan):
    cohort = fill(project, slides=range(24))
    asked = {"aggregator": "titan", "settings": {"source": str(titan)}, "trust_remote_code": True}
    assert project.train(cohort, features="tiles", **asked, **QUICKLY).metrics["auroc"] == 1
    found, bag = vector(project, "tiles-titan", "s5"), project.store.open("tiles").read("s5")
    assert found[:-3] == pytest.approx(2 * bag.features.astype(float).mean(0)[:-3], abs=4e-3)
    assert found[-3:].tolist() == [4, 3, 12]

    project.store.open("tiles").write("s5", Bag(-bag.features))
    fill(project, slides=[31])
    asked["settings"]["most_tiles"] = 11
    slides = project.aggregate("tiles", **asked).set_index("slide")
    assert list(slides.index[slides["status"] == "failed"]) == ["s31", "s5"]
    assert "--slide-mpp" in slides["reason"]["s5"]
    assert "s5" not in project.store.open("tiles-titan")
    assert "most_tiles" in slides["reason"]["s31"]


def test_a_slide_that_titan_has_no_memory_for_fails_alone(project, titan, monkeypatch):
    fill(project)
    x, y = np.indices((100, 30)).reshape(2, -1) * 2031
    project.store.open("tiles").write("large", Bag(np.ones((3000, 768)), x, y), SlideRecord(mpp=0.25))
    monkeypatch.setattr("distributed.system.memory_limit", lambda: psutil.Process().memory_info().rss + 10**9)
    slides = project.aggregate(
        "tiles", aggregator="titan", settings={"source": str(titan)}, trust_remote_code=True
    )
    assert slides["status"].tolist() == ["failed", "written", "written", "written"]
    assert "needs 1.2 GB for the slide's 3,000 tiles, and 1.0 GB are free" in slides["reason"][0]


@pytest.mark.parametrize("device", ["processor", "gpu"])
def test_a_slide_that_runs_out_of_memory_fails_alone(project, titan, monkeypatch, device):
    def cells(points_um):
        if len(points_um) == 1:
            if device == "gpu":
                raise torch.OutOfMemoryError
            torch.empty(1 << 55)
        return grid_cells(points_um)

    fill(project)
    project.store.open("tiles").write("large", Bag(np.ones((1, 768)), [0], [0]), SlideRecord(mpp=0.25))
    monkeypatch.setattr(titan_plugin, "grid_cells", cells)
    slides = project.aggregate(
        "tiles", aggregator="titan", settings={"source": str(titan)}, trust_remote_code=True
    )
    assert slides["status"].tolist() == ["failed", "written", "written", "written"]
    assert "ran out of memory" in slides["reason"][0]


def test_the_titan_stand_in_passes_the_checks(titan):
    with connect(None, []) as client:
        asked = {"settings": {"source": str(titan)}, "trust_remote_code": True}
        report = Project(scheduler=client).check_plugin("titan", **asked)
    assert report, report


@pytest.mark.parametrize("step_um", [19.2, 255.9, 512.0])
def test_titans_grid_survives_rounding_gaps_and_overlap(step_um):
    cells = torch.rand(300, 200, generator=torch.Generator().manual_seed(0)).lt(0.6).nonzero()
    points_um = (cells.double() * step_um + 31_000.7).float()
    assert torch.equal(grid_cells(points_um), cells)


def test_vectors_of_a_trained_model_flag_its_patients_in_later_test_folds(project):
    cohort = fill(project, slides=range(48), width=8)
    project.train(cohort[:24], features="tiles", model="first", **SMALL_CHIEF, **QUICKLY)
    name = project.aggregate("tiles", model="first").attrs["features"]
    assert name == "tiles-first-1"

    def overlap(table):
        return project.train(table, features=name, aggregator="linear", **QUICKLY).saved.facts[
            "pretraining_overlap"
        ]

    assert not overlap(cohort[24:])
    assert overlap(cohort[20:]) == 4
    assert overlap(cohort[20:].assign(patient="renamed-" + cohort["slide"])) == 4
    project.store.open(name).backend.delete("seen.json")
    with pytest.raises(DamagedError, match="aggregate"):
        overlap(cohort)


def test_a_model_on_slide_vectors_predicts_from_raw_slides(tmp_path):
    project = Project(ready_project(tmp_path / "vault"), plugins=[TOY])
    colours = [(200, 120, 180), (120, 60, 160)]
    slides = [write_svs(tmp_path / f"s{n}.svs", tissue(512, 512, n, colours[n % 2])) for n in range(22)]
    (broken := tmp_path / "broken.svs").write_text("no slide")
    project.embed(slides[:20], encoder="toy", features="tiles", workers=0)
    cohort = pd.DataFrame({"slide": [f"s{n}" for n in range(20)], "label": [0, 1] * 10})
    project.train(cohort, features="tiles", model="first", **SMALL_CHIEF, **QUICKLY)
    project.aggregate("tiles", model="first", features="vectors")
    project.train(cohort, features="vectors", aggregator="linear", model="second", **QUICKLY)
    scores = project.predict("second", [*slides[20:], broken], workers=0).slides.set_index("slide")["score"]
    assert scores["s20"] < 0.5 < scores["s21"]
    assert np.isnan(scores["broken"])
