"""The mean vector of each slide. The cache is keyed by the features' own digest, so it is never stale."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import dask.threaded
import numpy as np
import xarray as xr
import xxhash

from histovault_stores.backend import MEANS
from histovault_stores.bag import SlideRecord
from histovault_stores.errors import StoreError

if TYPE_CHECKING:
    from distributed import Client

    from histovault_stores.feature_set import FeatureSet

CHECKSUM_BYTES = 8
TILES_PER_TASK = 20_000


def pooled_vectors(
    feature_set: FeatureSet, slides: Sequence[tuple[str, SlideRecord]], client: Client | None
) -> xr.DataArray:
    """The means of these slides, from the cache where it has them."""
    row_type = np.dtype([("digest", "U32"), ("mean", "<f4", (feature_set.recipe.width,))])
    means = _cached(feature_set, row_type)
    lacking = {record.features_digest: (slide, record) for slide, record in slides}
    lacking = {digest: slide for digest, slide in lacking.items() if digest not in means}
    if lacking:
        means.update(zip(lacking, _computed(feature_set, list(lacking.values()), client), strict=True))
        content = np.array(list(means.items()), row_type).tobytes()
        with suppress(OSError, StoreError):  # the store may be read-only
            feature_set.backend.put(MEANS, content + xxhash.xxh3_64_digest(content))
    vectors = np.array([means[record.features_digest] for _, record in slides], np.float32)
    coordinates = {
        "slide": np.array([slide for slide, _ in slides], object),
        "tiles": ("slide", np.array([record.tiles for _, record in slides], np.int64)),
    }
    return xr.DataArray(
        vectors.reshape(-1, feature_set.recipe.width), coordinates, ("slide", "dim"), "features"
    )


def _cached(feature_set: FeatureSet, row_type: np.dtype) -> dict[str | None, np.ndarray]:
    stored = memoryview(feature_set.backend.read(MEANS) or b"")
    content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    if checksum != xxhash.xxh3_64_digest(content) or len(content) % row_type.itemsize:
        return {}
    rows = np.frombuffer(content, row_type)
    return dict(zip(rows["digest"].tolist(), rows["mean"], strict=True))


def _computed(
    feature_set: FeatureSet, slides: Sequence[tuple[str, SlideRecord]], client: Client | None
) -> list[np.ndarray]:
    # Small slides share a task, which would otherwise cost more than their sums.
    task_numbers = np.cumsum([record.tiles for _, record in slides]) // TILES_PER_TASK
    batches: dict[int, list[tuple[str, SlideRecord]]] = {}
    for number, slide in zip(task_numbers.tolist(), slides, strict=True):
        batches.setdefault(number, []).append(slide)
    token = xxhash.xxh3_128_hexdigest(repr([record.features_digest for _, record in slides]).encode())
    graph = {f"mean-{token}-{n}": (partial(_means, feature_set, batch),) for n, batch in batches.items()}
    get = dask.threaded.get if client is None else client.get
    return [mean for means in get(graph, list(graph)) for mean in means]


def _means(feature_set: FeatureSet, slides: Sequence[tuple[str, SlideRecord]]) -> list[np.ndarray]:
    bags = (feature_set.read_array(slide, "features", record) for slide, record in slides)
    return [features.mean(axis=0, dtype=np.float64).astype(np.float32) for features in bags]
