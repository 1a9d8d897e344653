from pathlib import Path

import numpy as np
import pytest

from histovault import StoreError
from histovault_stores import arrays, pooling
from histovault_stores.bag import Bag
from support.stores import RECIPE, bag

BAGS = {"a": bag(3, 1), "b": bag(7, 2), "c": bag(1, 3)}


def mean_of(one):
    return one.features.astype(np.float64).mean(axis=0)


@pytest.fixture
def three(local):
    for slide, one in BAGS.items():
        local.write(slide, one)
    local.write("blank", Bag(np.empty((0, 8))))
    return local


def test_a_slide_is_a_lazy_dataset(local, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 50)
    local.write("s", bag(11))
    dataset = local["s"]
    assert dataset.features.chunks == ((3, 3, 3, 2), (8,))
    assert set(dataset.coords) == {"x", "y"} and np.array_equal(dataset.y, bag(11).y)
    assert np.array_equal(dataset.features[4:10], bag(11).features[4:10])


def test_reductions_do_not_run_in_float16(local):
    local.write("long", Bag(np.ones((100_000, 8), np.float16)))
    for features in (local["long"].features, local.to_xarray().features):
        assert features.mean("tile").values.tolist() == [1] * 8
    assert local.pooled().values.tolist() == [[1] * 8]


def test_the_cohort_is_one_lazy_dataset(three):
    view = three.to_xarray()
    assert view.features.chunks[0] == (3, 7, 1)
    assert view.slide.values.tolist() == list("aaabbbbbbbc")
    assert np.array_equal(view.features, np.concatenate([one.features for one in BAGS.values()]))
    assert np.array_equal(three.to_xarray(["c", "a"]).x, [*BAGS["c"].x, *BAGS["a"].x])
    assert three.to_xarray([]).sizes == {"tile": 0, "dim": 8}
    three.write("b", bag(7, 9))
    with pytest.raises(StoreError, match="replaced while it was in use"):
        view.features.compute()


def test_pooled_vectors_are_cached_and_never_stale(store, monkeypatch):
    features, computed, means = store.create("set", RECIPE), [], pooling._means
    monkeypatch.setattr(pooling, "TILES_PER_TASK", 4)
    monkeypatch.setattr(pooling, "_means", lambda *given: computed.extend(dict(given[1])) or means(*given))
    for slide, one in BAGS.items():
        features.write(slide, one)
    pooled = features.pooled(["c", "a", "b"])
    assert pooled.dtype == np.float32 and pooled.tiles.values.tolist() == [1, 3, 7]
    np.testing.assert_allclose(pooled, [mean_of(BAGS[slide]) for slide in "cab"], rtol=1e-6)
    features.write("b", bag(7, 9))
    np.testing.assert_allclose(features.pooled().sel(slide="b"), mean_of(bag(7, 9)), rtol=1e-6)
    assert sorted(computed) == ["a", "b", "b", "c"]


def test_a_damaged_cache_is_rebuilt(three):
    expected = three.pooled()
    cache = Path(three.backend.url, "cache", "means")
    cache.write_bytes(cache.read_bytes()[:140] + b"\x7f" * 4 + cache.read_bytes()[144:])
    assert three.pooled().equals(expected)


def test_pooling_runs_on_a_cluster(three):
    from histovault.cluster import connect

    with connect(None, []) as client:
        np.testing.assert_allclose(three.pooled(client=client), list(map(mean_of, BAGS.values())), rtol=1e-6)


@pytest.mark.parametrize(("slide", "cause"), [("blank", "has no tiles"), ("absent", "has no slide")])
def test_a_named_slide_is_never_dropped(three, slide, cause):
    with pytest.raises(StoreError, match=cause):
        three.pooled(["a", slide])


def test_a_set_is_a_pytorch_dataset(three):
    import torch

    items = list(torch.utils.data.DataLoader(three.to_torch(), batch_size=None))
    assert [item["slide"] for item in items] == ["a", "b", "c"]
    assert items[1]["features"].dtype == torch.float32
    assert np.array_equal(items[1]["features"], BAGS["b"].features)
    assert np.array_equal(items[1]["coords"][:, 1], BAGS["b"].y)
