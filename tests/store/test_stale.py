"""A stale slide keeps its bytes, and is out of service everywhere."""

import numpy as np
import pytest

from histovault import InputError, StoreError
from histovault_stores.bag import Bag, SlideRecord
from support.stores import RECIPE, bag, same_bag
from support.training import TINY, toy_project, trainer

WHY = "The file is cut short."


def test_a_stale_slide_is_kept_but_not_read(store, files, caplog):
    features = store.create("set", RECIPE)
    before = features.write("bad", bag(), SlideRecord(fingerprint="f"))
    features.write("good", bag(seed=1))
    features.pooled()
    opened_before = features.to_xarray(), features.to_torch()
    features.mark_stale("bad", WHY)
    features.mark_stale("absent", WHY)
    features.backend.delete("suspects")
    assert {slide: record.status for slide, record in features.verify()} == {"bad": "stale", "good": "stored"}
    for use in (
        *(features.read, features.__getitem__, features.pooled, features.to_xarray, features.to_torch),
        *(lambda _: opened_before[0].compute(), lambda _: opened_before[1][0]),
    ):
        with pytest.raises(StoreError, match=f"'bad'.* stale. {WHY}"):
            use("bad")
    assert features.to_torch().slides == features.pooled().slide.values.tolist() == ["good"]
    assert "1 stale slides of 'set' are left out" in caplog.text
    assert features.clear_stale("bad") == before == features.record("bad")
    assert same_bag(features.read("bad"), bag())


def test_a_new_write_clears_the_mark_and_wide_floats_survive_it(local):
    wide = Bag(1000 + np.random.default_rng(0).normal(size=(20, 8)) / 100)
    before = local.write("s", wide)
    local.mark_stale("s", WHY)
    assert (local.record("s").dtype, local.record("s").features_digest) == ("float32", before.features_digest)
    assert local.write("s", bag(), local.record("s")).status == "stored"


def test_commands_name_a_stale_slide(local, cli, tmp_path):
    local.write("bad", bag())
    local.write("good", bag())
    local.mark_stale("bad", WHY)
    assert cli("features", "list", "--json").json["features"][0]["stale"] == 1
    for command in (("features", "show", "set"), ("features", "verify", "set")):
        shown = cli(*command)
        assert shown.status == 1
        assert "stale" in shown.out
        assert WHY in shown.out
    exported = cli("export", "set", "out", "--format", "trident", "--json").json
    assert [row["status"] for row in exported["slides"]] == ["failed", "written"]
    assert [path.name for path in (tmp_path / "out").glob("*.h5")] == ["good.h5"]


def test_no_model_learns_from_or_scores_a_stale_slide(tmp_path):
    project, table = toy_project(tmp_path / "vault", patients=24)
    train, tiles = trainer(project, table), project.features("toy")
    train(aggregator="abmil", settings=TINY | {"epochs": 1}, model="m", folds=2)
    project.aggregate("toy", model="m", features="vectors")
    tiles.mark_stale("000.1", WHY)

    train(model="later", folds=2)
    lost = project._saved_model(project.registry.resolve("later")).lost
    assert lost.values.tolist() == [["000", "stale features: The file is cut short"]]
    scores = project.predict("m", ["000.0", "000.1"]).slides
    assert list(scores["status"]) == ["scored", "failed"]
    with pytest.raises(InputError, match=WHY):
        project.heatmap("m", "000.1")
    made = project.aggregate("toy", model="m", features="vectors").set_index("slide")
    assert made["status"]["000.1"] == "failed"
    assert project.features("vectors").record("000.1").stale == WHY
    tiles.clear_stale("000.1")
    project.aggregate("toy", model="m", features="vectors")
    assert project.features("vectors").record("000.1").status == "stored"


def test_a_removed_slide_takes_its_vector_and_its_mean_along(tmp_path):
    project, table = toy_project(tmp_path / "vault", patients=24)
    trainer(project, table)(aggregator="abmil", settings=TINY | {"epochs": 1}, model="m", folds=2)
    tiles = project.features("toy")
    project.store.create("other lab", tiles.recipe).write("001.0", tiles.read("002.0"))
    made = {name: project.aggregate(name, model="m").attrs["features"] for name in ("toy", "other lab")}
    mean = tiles.pooled().sel(slide="001.0").values.tobytes()
    assert mean in tiles.backend.read("cache/means")
    project.remove_features("toy", slides=["001.0"], force=True)
    project.aggregate("toy", model="m")
    assert project.features(made["toy"]).slides() == tiles.slides() and "001.0" not in tiles
    assert project.features(made["other lab"]).slides() == ["001.0"]
    tiles.pooled()
    assert mean not in tiles.backend.read("cache/means")
