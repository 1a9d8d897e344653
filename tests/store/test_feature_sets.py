import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from histovault import StoreError
from histovault_stores import arrays as stored_arrays
from histovault_stores import sealed
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.names import CUT_MARK, key_of, name_of
from histovault_stores.precision import all_finite, storable
from histovault_stores.recipe import Recipe
from histovault_stores.store import FeatureStore
from support.stores import RECIPE, bag, same_bag

AWKWARD = [
    "007",
    "7",
    "a.1",
    "A.1",
    "..",
    "../up",
    "a/b",
    "a%2Fb",
    "切片 一",
    "x~1",
    "[a]*?",
    "a@b",
    "长" * 90,
]


def test_a_slide_comes_back_as_written(store):
    features = store.create("set", RECIPE)
    record = features.write("s", bag(), SlideRecord(mpp=np.float32(0.25), origin_px=(3, 4), stamp="1:2"))
    again = pickle.loads(pickle.dumps(FeatureStore(store.url).open("set")))  # noqa: S301
    assert same_bag(again.read("s"), bag())
    assert again.record("s") == record == again.records()["s"]
    assert (record.tiles, record.status, record.origin_px, record.um_per_coordinate) == (
        5,
        "stored",
        (3, 4),
        0.25,
    )
    assert again.recipe == RECIPE
    assert "s" in again and "S" not in again
    with pytest.raises(KeyError, match="has no slide 'S'"):
        again.read("S")


def test_zarr_and_xarray_read_it(store, monkeypatch):
    monkeypatch.setattr(stored_arrays, "CHUNK_BYTES", 50)
    features = store.create("set", RECIPE)
    features.write("s", bag(11), SlideRecord(mpp=0.5))
    group = zarr.open_group(features.url("s"), mode="r")
    assert group["features"].nchunks == 4 and np.isnan(group["features"].fill_value)
    assert same_bag(bag(11), Bag(**{name: array[:] for name, array in group.arrays()}))
    dataset = xr.open_zarr(features.url("s"), consolidated=False)
    assert dataset["features"].dims == ("tile", "dim") and dataset.attrs["mpp"] == 0.5
    assert same_bag(bag(11), Bag(**{name: array.values for name, array in dataset.items()}))
    assert same_bag(bag(11), features.read("s"))


def test_any_text_names_a_set_or_a_slide(store, files):
    features = store.create("../ER+ 集/1", RECIPE)
    for seed, slide in enumerate(AWKWARD):
        features.write(slide, Bag(bag(seed=seed).features))
    assert store.names() == ["../ER+ 集/1"]
    assert features.slides() == sorted(AWKWARD) == list(features.records())
    for seed, slide in enumerate(AWKWARD):
        assert np.array_equal(features.read(slide).features, bag(seed=seed).features)
    features.discard("[a]*?")
    assert len(features) == len(AWKWARD) - 1
    store.remove("../ER+ 集/1")
    assert store.names() == [] == files.find(store.url)


@given(st.text(min_size=1, max_size=70))
def test_keys_are_plain_and_distinct_without_case(name):
    key = key_of(name)
    assert key.isascii() and len(key) < 200 and "/" not in key and not key.startswith(".")
    assert name_of(key) == name or CUT_MARK in key
    assert name.swapcase() == name or key_of(name.swapcase()).lower() != key.lower()


def test_an_empty_slide_keeps_its_reason(local):
    local.write("blank", Bag(np.empty((0, 8))), SlideRecord(reason="no tissue"))
    assert (local.record("blank").status, local.record("blank").reason) == ("empty", "no tissue")
    assert local.read("blank").features.shape == local["blank"].features.values.shape == (0, 8)
    assert zarr.open_group(local.url("blank"), mode="r")["features"].shape == (0, 8)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"tile_um": 256}, "tile_um: 128.0, not 256.0"),
        ({"weights_digest": "new"}, "weights_digest: abc, not new"),
        ({"preprocessing": {"mean": [0.5] * 3, "size": 256}}, "preprocessing.size: 224, not 256"),
        ({"probe": (1, 2, 3.6)}, "cosine 0.996"),
        ({"probe": (1, 2, np.nan)}, "cosine nan"),
        ({"unknowns_id": "other"}, "--same-recipe-as"),
    ],
)
def test_another_recipe_is_refused_with_the_difference(tmp_path, change, shown):
    FeatureStore(tmp_path).create("set", RECIPE)
    with pytest.raises(StoreError, match=shown):
        FeatureStore(tmp_path).create("set", replace(RECIPE, **change))


def test_rounding_and_notes_are_no_difference(store):
    store.create("set", RECIPE).write("s", bag())
    assert store.create(
        "set", replace(RECIPE, probe=(1, 2, 3.01), licence="MIT", tile_um=128.0)
    ).slides() == ["s"]
    assert Recipe.from_dict(RECIPE.to_dict()) == RECIPE


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Bag(np.full((2, 8), np.nan, np.float32)), "NaN or infinite"),
        (Bag(np.full((2, 8), -np.inf, np.float16)), "overflowed"),
        (Bag(np.full((2, 8), 1e300)), "NaN or infinite"),
        (Bag(np.ones((2, 9))), r"shape \(2, 9\)"),
        (Bag(np.ones((2, 8)), x=np.ones(2)), "only one of x and y"),
        (Bag(np.ones((2, 8)), x=np.ones(3), y=np.ones(3)), "each of its 2 tiles"),
    ],
)
def test_bad_bags_are_refused_and_the_older_result_stays(local, bad, cause):
    local.write("s", bag())
    with pytest.raises(StoreError, match=cause):
        local.write("s", bad)
    assert same_bag(local.read("s"), bag())


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"), [(1, 0, "f2"), (1e6, 0, "f4"), (1e-9, 0, "f4"), (0.01, 1000, "f4")]
)
def test_float32_is_kept_where_float16_would_damage_one_dimension(scale, offset, dtype):
    values = np.random.default_rng(0).normal(size=(500, 8)).astype(np.float32)
    values[:, 3] = values[:, 3] * scale + offset
    assert np.array_equal(storable(values), values.astype(dtype)) and storable(values).dtype == dtype


@given(arrays(st.sampled_from([np.float16, np.float32, np.float64]), st.integers(0, 4)))
def test_the_fast_check_for_finite_values_agrees_with_numpy(values):
    assert all_finite(values) == np.isfinite(values).all()


def test_a_newer_format_is_refused_by_name(local, monkeypatch):
    store = FeatureStore(Path(local.backend.url).parent)
    with monkeypatch.context() as patch:
        patch.setattr(sealed, "FORMAT_VERSION", 2)
        store.create("later", RECIPE)
        local.write("s", bag())
    for attempt in (lambda: store.open("later"), lambda: local.read("s"), local.records):
        with pytest.raises(StoreError, match=r"format version 2.*Upgrade"):
            attempt()


def test_version_1_stays_readable_and_is_what_is_written(tmp_path):
    frozen = FeatureStore(Path(__file__).parent / "version1").open("tiny")
    stored = frozen.read("a.1")
    assert stored.features.tolist() == [[0.5, -1.0], [2.0, 0.25], [1024.0, 0.0]]
    assert (stored.x.tolist(), stored.y.tolist()) == ([0, 256, 512], [0, 0, 256])
    assert (frozen.recipe.encoder, frozen.recipe.tile_um, frozen.record("a.1").mpp) == ("toy", 128, 0.5)
    assert frozen.record("blank").reason == "no tissue"
    copy = FeatureStore(tmp_path).create("tiny", frozen.recipe)
    for slide, record in frozen.records().items():
        copy.write(slide, frozen.read(slide), record)

    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}

    assert contents(copy.backend.url) == contents(frozen.backend.url)


def test_a_store_that_cannot_be_used_says_why(bucket):
    with pytest.raises(StoreError, match="Check that the bucket exists"):
        FeatureStore(f"{bucket}-absent/x").create("set", RECIPE)
    with pytest.raises(StoreError, match="neither a folder nor"):
        FeatureStore("ftp://127.0.0.1/x")


def test_a_folder_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    for attempt in (lambda s: s.create("mine", RECIPE), lambda s: s.remove("mine")):
        with pytest.raises(StoreError, match="no feature set"):
            attempt(FeatureStore(tmp_path))
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "notes.txt"]
