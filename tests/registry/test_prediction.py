"""`predict` and `heatmap`, from slide files and from stored features."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.data import immunohistochemistry

from histovault import InputError, Project
from histovault.reports.heatmap import COLOURS, PICTURE_SIDE_PX, heat_raster
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.recipe import Recipe
from support.marked import TILE_PX, marked, stored_cohort, write_scn
from support.registries import finding, record
from support.slides import GLASS, write_svs

HERE = ("--workers", 0)


def by_slide(outcome):
    return {row["slide"]: row for row in outcome.json["predictions"]}


def test_new_slides_are_scored_and_bad_ones_never(trained, cli, tmp_path):
    write_svs(tmp_path / "new/with.svs", marked(mark=(64, 128), seed=901))
    write_svs(tmp_path / "new/without.svs", marked(seed=902))
    write_svs(tmp_path / "new/blank.svs", np.full((320, 320, 3), GLASS, np.uint8))
    write_svs(tmp_path / "new/no-mpp.svs", marked(seed=903), mpp=None)
    shutil.copy(tmp_path / "slides/003.1.svs", tmp_path / "new/renamed.svs")
    outcome = cli("predict", "mark", "new", *HERE, "--json")
    rows = by_slide(outcome)
    assert outcome.status == 1
    assert rows["with"]["score"] > 0.5 > rows["without"]["score"]
    assert rows["with"]["spread"] > 0 and rows["with"]["verdict"] == "unaudited"
    assert [(rows[name]["status"], rows[name]["score"]) for name in ("blank", "no-mpp")] == [
        ("empty", None),
        ("failed", None),
    ]
    assert "--slide-mpp" in rows["no-mpp"]["reason"]
    assert [name for name, row in rows.items() if row["trained_on"]] == ["renamed"]
    assert len(trained.features("toy")) == 42
    assert cli("predict", "mark", "new/no-mpp.svs", *HERE).status == 1
    assert cli("predict", "mark", "new/no-mpp.svs", "--slide-mpp", 0.5, *HERE).status == 0


def test_another_file_under_a_known_name_gets_its_own_score(trained, tmp_path):
    for folder, mark in (("a", (0, 0)), ("b", None), ("a", None)):
        path = write_svs(tmp_path / folder / "002.1.svs", marked(mark=mark, seed=904))
        assert (trained.predict("mark", path, workers=0).slides["score"].item() > 0.5) == bool(mark)


def test_raw_and_stored_slides_agree_and_nothing_is_embedded_twice(trained, tmp_path, monkeypatch):
    copy = shutil.copy(tmp_path / "slides/003.1.svs", tmp_path / "copy.svs")
    fresh = trained.predict("mark", copy, workers=0).slides["score"].item()
    monkeypatch.setattr(Project, "embed_like", None)
    for slide in (copy, tmp_path / "slides/003.1.svs", "003.1"):
        assert trained.predict("mark", slide).slides["score"].item() == pytest.approx(fresh, abs=1e-6)


def test_a_patients_slides_are_one_bag(trained, cli, tmp_path):
    with (tmp_path / "cohort.csv").open("a") as table:
        table.write("absent,=1+1,A,0\n")
    outcome = cli("predict", "mark", "--cohort", "cohort.csv", "--json", "--csv", "scores.csv")
    patients, slides = {row["patient"]: row for row in outcome.json["patients"]}, by_slide(outcome)
    assert outcome.status == 1 and patients["=1+1"]["score"] is None
    assert cli("predict", "mark", "003.1").out.split()[:4] == ["slide", "target", "probability_of", "score"]
    assert "'=1+1" in (tmp_path / "scores.patients.csv").read_text()
    assert patients["003"]["score"] == slides["003.1"]["score"] and slides["001.2"]["patient"] == "001"

    features = trained.features("toy")
    joined = np.concatenate([features.read(slide).features for slide in ("001.1", "001.2")])
    trained.store.create("joined", features.recipe).write("both", Bag(joined))
    expected = trained.predict("mark", features="joined").slides["score"].item()
    assert patients["001"]["slides"] == 2 and patients["001"]["score"] == pytest.approx(expected, abs=1e-5)


def test_a_blurred_slide_is_scored_only_when_that_is_asked_for(trained, cli, tmp_path):
    write_svs(tmp_path / "soft.svs", gaussian_filter(immunohistochemistry(), (4, 4, 0)))
    for options, status in (((), "failed"), (("--keep-blurred",), "scored"), ((), "failed")):
        row = by_slide(cli("predict", "mark", "soft.svs", "--json", *options, *HERE))["soft"]
        assert row["status"] == status and (status == "scored" or "out of focus" in row["reason"])


def test_a_damaged_slide_fails_with_its_patient_and_stops_no_other(trained, tmp_path):
    chunk = next(
        path for path in (trained.path / "features").glob("*/*/001.1.zarr/features/c/**/*") if path.is_file()
    )
    chunk.write_bytes(bytes(chunk.stat().st_size))
    result = trained.predict("mark", cohort=tmp_path / "cohort.csv")
    assert result.slides.query("score.isna()")[["slide", "status"]].to_numpy().tolist() == [
        ["001.1", "failed"]
    ]
    assert result.patients.query("score.isna()")["patient"].tolist() == ["001"]


def test_refusals(trained, cli):
    features = trained.features("toy")
    trained.store.create("other", replace(features.recipe, tile_um=64.0)).write("s", features.read("003.1"))
    for arguments, words in [
        (["--features", "other"], "tile_um"),
        (["slides/003.1.svs", "--features", "other"], "tile_um"),
        (["nowhere.svs"], "no file nowhere.svs"),
        (["bag.pt"], "histovault import"),
        ([], "nothing to score"),
    ]:
        outcome = cli("predict", "mark", *arguments)
        assert outcome.status == 2 and words in outcome.err
    with pytest.raises(InputError, match="own recipe"):
        trained.predict("mark", "003.1", mpp=1.0)


def test_a_missing_plugin_is_named_with_its_version_before_any_embedding(trained, tmp_path, monkeypatch):
    del trained.catalogue.entries["aggregator", "abmil"]
    monkeypatch.setattr(Project, "embed_like", None)
    with pytest.raises(InputError, match=r"abmil.*histovault \d"):
        trained.predict("mark", write_svs(tmp_path / "new.svs"))
    assert trained.model("mark").model["aggregator"] == "abmil"


def test_a_new_finding_is_shown_wherever_the_version_is_used(trained, cli):
    version = trained.registry.record_audit(trained.registry.resolve("mark"), record(finding(target="mark")))
    trained.promote("mark", "production")
    trained.registry.record_audit(version, record(finding("scanner", "confounded", "mark")))
    for command in (["predict"], ["heatmap"], ["models", "show"], ["models", "lineage"]):
        outcome = cli(*command, "mark@production", *["003.1"] * (len(command) == 1))
        assert "New since it was promoted to 'production': mark by scanner" in outcome.out + outcome.err


def test_every_task_has_a_score(project):
    table = stored_cohort(project, 60)
    table = table.assign(
        origin=table["site"] + table["y"].astype(str), months=20 - 15 * table["y"] + table.index / 20, dead=1
    )
    options = {"features": "f", "aggregator": "linear", "audit": False}
    project.train(table, target="origin", model="origin", **options)
    project.train(table, time="months", event="dead", model="survival", **options)
    project.train(table, target=["y", "marker"], model="both", joint=True, **options)
    origin = project.predict("origin", features="f").slides
    assert (origin["class"] == table["origin"]).mean() > 0.9
    assert origin["score"].tolist() == origin.filter(like="P_origin_").max(axis=1).tolist()
    assert np.corrcoef(project.predict("survival", features="f").slides["score"], table["y"])[0, 1] > 0.8
    assert project.predict("both", "p001").slides["target"].tolist() == ["y", "marker"]


def test_pyfunc_gives_the_same_scores_in_a_fresh_process(trained, tmp_path):
    trained.promote("mark", "best", accept="a test")
    code = """if True:
        import json, pickle, mlflow, pandas, histovault
        pickle.load = None
        mlflow.set_tracking_uri("sqlite:///vault/registry/mlflow.db")
        model = mlflow.pyfunc.load_model("models:/mark@best")
        features = histovault.Project("vault").features("toy")
        bags = {slide: features.read(slide).features for slide in features}
        table = pandas.concat(pandas.DataFrame(tiles).assign(slide=slide) for slide, tiles in bags.items())
        inputs = features, bags, list(bags.values()), table, bags["000.1"]
        print(json.dumps([model.predict(each)["P_mark"].tolist() for each in inputs]))"""
    *whole, first = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    expected = trained.predict("mark", features="toy").slides["score"].tolist()
    assert whole == [pytest.approx(expected, abs=1e-5)] * 4 and first == pytest.approx(expected[:1], abs=1e-5)
    files = [path for path in trained.registry.resolve("mark").folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".json", ".safetensors", ".parquet"}


def test_pyfunc_refuses_changed_weights(trained):
    from histovault import RegistryError
    from histovault.pyfunc import _load_pyfunc

    folder = trained.registry.resolve("mark").folder
    with pytest.raises(InputError, match=r"Give \(tiles, 8\)"):
        _load_pyfunc(str(folder)).predict(np.ones((3, 9)))
    (folder / "extra").touch()
    with pytest.raises(RegistryError, match="files have changed"):
        _load_pyfunc(str(folder))


@pytest.mark.parametrize("overlap", [0, 0.85])
def test_the_heatmap_lands_on_a_mark_in_the_far_corner(trained, cli, tmp_path, overlap):
    height, width = 5 * TILE_PX + 55, 7 * TILE_PX + 50
    corner = 6 * TILE_PX, 4 * TILE_PX
    pixels = marked(height, width, corner, seed=905)
    write_svs(tmp_path / "$1+1$ 胃.svs", pixels)
    drawn = cli(
        "heatmap", "mark", "$1+1$ 胃.svs", "--out", "map.png", "--overlap", overlap, *HERE, "--json"
    ).json
    (predicted,) = cli("predict", "mark", "$1+1$ 胃.svs", *HERE, "--json").json["predictions"]
    assert (drawn["score"], drawn["spread"]) == (predicted["score"], predicted["spread"])
    assert (drawn["tiles"] > 25 * 48) if overlap else (drawn["tiles"] == 48)

    with Image.open(drawn["png"]) as image:
        assert f"{predicted['score']:.3f}" in image.info["Description"]
        overlay = image.convert("RGB").crop((0, 0, PICTURE_SIDE_PX, round(PICTURE_SIDE_PX * height / width)))
    # Take the slide back out of the picture, and look each colour up on the scale.
    colours = 2.0 * np.array(overlay.resize((width, height)))[4::8, 4::8] - pixels[4::8, 4::8]
    heat = np.abs(colours[..., None, :] - 255 * COLOURS(np.arange(256))[:, :3]).sum(-1).argmin(-1) / 255
    on_mark = np.zeros(heat.shape, bool)
    on_mark[corner[1] // 8 :, corner[0] // 8 :] = True
    assert on_mark.flat[heat.argmax()] and heat[on_mark].mean() > heat[~on_mark].mean() + 0.3
    with Image.open(drawn["sheet"]) as sheet:
        highest, lowest = (
            np.array(sheet.convert("RGB").crop((20, top, 120, top + 100))) for top in (60, 620)
        )
    assert highest[..., 0].mean() < 120 < lowest[..., 0].mean()


def test_geojson_counts_from_the_scanned_area(trained, tmp_path):
    import openslide
    from shapely.geometry import box, shape

    path = write_scn(tmp_path / "leica.scn", marked(mark=(64, 128), seed=906), origin_px=(640, 256))
    with openslide.OpenSlide(path) as slide:
        assert (slide.properties["openslide.bounds-x"], slide.properties["openslide.bounds-y"]) == (
            "640",
            "256",
        )
    heatmap = trained.heatmap("mark", path, workers=0)
    tiles = json.loads(heatmap.geojson.read_text())["features"]
    tiles.sort(key=lambda tile: -tile["properties"]["measurements"]["heat"])
    assert len(tiles) == 25 and all(box(0, 0, 320, 320).contains(shape(tile["geometry"])) for tile in tiles)
    assert all(box(64, 128, 192, 256).contains(shape(tile["geometry"])) for tile in tiles[:4])
    assert heatmap.tiles["x"].min() == 640 and "data:image/png" in heatmap._repr_html_()


def test_a_heatmap_replaces_only_itself(trained, tmp_path):
    briefly = {"aggregator": "abmil", "folds": 2, "settings": {"epochs": 1}, "audit": False}
    trained.train(tmp_path / "cohort.csv", features="toy", target="mark", model="other", **briefly)
    first = trained.heatmap("mark", "003.1", out=tmp_path / "maps")
    before = {path: path.read_bytes() for path in (first.png, first.sheet, first.geojson)}
    assert [path.name for path in before] == ["003.1.png", "003.1.tiles.png", "003.1.geojson"]
    assert trained.heatmap("other", "003.1", out=tmp_path / "maps").geojson.name == "003.1.other@1.geojson"
    assert all(path.read_bytes() == content for path, content in before.items())
    assert trained.heatmap("mark", "003.1", out=tmp_path / "maps").png == first.png
    (tmp_path / "maps" / "001.1.geojson").write_text("outlines")
    assert trained.heatmap("mark", "001.1", out=tmp_path / "maps").png.name == "001.1.mark@1.png"


def test_heatmap_refusals(trained, cli, tmp_path):
    write_svs(tmp_path / "blank.svs", np.full((320, 320, 3), GLASS, np.uint8))
    trained.embed(write_svs(tmp_path / "swapped.svs", marked()), features="toy", workers=0)
    write_svs(tmp_path / "swapped.svs", marked(seed=1))
    for arguments, words in [
        (["slides"], "one slide"),
        (["blank.svs"], "empty"),
        (["swapped"], "moved or changed"),
        (["003.1", "--target", "marker"], "Did you mean 'mark'"),
        (["003.1", "--overlap", 85], "--overlap"),
    ]:
        outcome = cli("heatmap", "mark", *arguments, *HERE)
        assert outcome.status == 2 and words in outcome.err


@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 8), st.integers(1, 5), st.floats(0, 1)), min_size=1)
)
def test_overlapping_heat_is_the_mean(rows):
    layers = np.ma.masked_all((len(rows), 9, 12))
    for layer, (x, y, side, heat) in zip(range(len(rows)), rows, strict=True):
        layers[layer, y : y + side, x : x + side] = heat
    tiles = pd.DataFrame(rows, columns=["x", "y", "side", "heat"]) * [4, 4, 4, 1]
    np.testing.assert_allclose(heat_raster(tiles, 4, (9, 12)), layers.mean(0).filled(np.nan), atol=1e-9)


def test_imported_features_in_microns_land_on_their_slide(trained, tmp_path):
    toy = trained.features("toy")
    imported = trained.store.create("stamp", Recipe(width=8, tile_um=32, unknowns_id="stamp"))
    for slide in toy:
        bag = toy.read(slide)
        imported.write(slide, Bag(bag.features, bag.x / 2, bag.y / 2), SlideRecord(coordinate_unit="um"))
    options = {"target": "mark", "aggregator": "linear", "audit": False}
    for features in ("toy", "stamp"):
        trained.train(tmp_path / "cohort.csv", features=features, model=features, **options)
    own, theirs = (trained.heatmap(model, tmp_path / "slides/003.1.svs").tiles for model in ("toy", "stamp"))
    pd.testing.assert_frame_equal(own, theirs, atol=1e-4)
    bag, centred = toy.read("003.1"), SlideRecord(centred=True)
    imported.write("003.1", Bag(bag.features, bag.x + TILE_PX // 2, bag.y + TILE_PX // 2), centred)
    pd.testing.assert_frame_equal(
        own, trained.heatmap("stamp", tmp_path / "slides/003.1.svs").tiles, atol=1e-4
    )
    with pytest.raises(InputError, match="imported"):
        trained.predict("stamp", tmp_path / "slides/003.1.svs")
