"""Stored slides as lazy xarray datasets.

Features come as float32, because Dask sums float16 in float16: the mean of 100,000 ones would be 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import dask.array as da
import numpy as np
import xarray as xr
import xxhash

from histovault_stores.arrays import DIMENSIONS, StoredArray
from histovault_stores.bag import SlideRecord
from histovault_stores.errors import DamagedError
from histovault_stores.group import Group

if TYPE_CHECKING:
    from histovault_stores.feature_set import FeatureSet


def slide_view(feature_set: FeatureSet, slide: str, group: Group) -> xr.Dataset:
    """One slide. Its small arrays are read now, and its features chunk by chunk when they are used."""
    arrays = group.arrays()
    stored = arrays.pop("features")
    stored.check_metadata()
    starts = range(0, stored.shape[0], stored.chunk_rows)
    blocks = [
        (min(stored.chunk_rows, stored.shape[0] - start), partial(_chunk, feature_set, slide, stored, number))
        for number, start in enumerate(starts)
    ]
    features = _stacked(
        f"features-{xxhash.xxh3_128_hexdigest(group.content)}", blocks, stored.shape[1:], "f4"
    )
    variables = {name: (DIMENSIONS[name], array.read()) for name, array in arrays.items()}
    facts = {name: value for name, value in vars(group.record).items() if value is not None}
    dataset = xr.Dataset(
        {"features": (("tile", "dim"), features), **variables}, attrs={"slide": slide, **facts}
    )
    return dataset.set_coords([name for name in "xy" if name in variables])


def cohort_view(feature_set: FeatureSet, slides: Sequence[tuple[str, SlideRecord]]) -> xr.Dataset:
    """Many slides, one after the other along `tile`, with one Dask chunk for each."""
    contents = repr([feature_set.backend.url, *((slide, record.features_digest) for slide, record in slides)])
    token = xxhash.xxh3_128_hexdigest(contents.encode())

    def array(name: str, row_shape: Sequence[int], dtype: str) -> da.Array:
        blocks = [
            (facts.tiles, partial(_array, feature_set, slide, facts, name, dtype)) for slide, facts in slides
        ]
        return _stacked(f"{name}-{token}", blocks, row_shape, dtype)

    ids = [(record.tiles, partial(np.full, record.tiles, slide, object)) for slide, record in slides]
    coordinates = {"slide": ("tile", _stacked(f"slide-{token}", ids, (), "O"))}
    attributes = {"feature_set": feature_set.name}
    units = {record.coordinate_unit for _, record in slides}
    if len(units) == 1 and all(record.has_coordinates for _, record in slides):
        coordinates |= {name: ("tile", array(name, (), "f8")) for name in "xy"}
        attributes["coordinate_unit"] = units.pop()
    features = array("features", (feature_set.recipe.width,), "f4")
    return xr.Dataset({"features": (("tile", "dim"), features)}, coordinates, attributes)


def _stacked(
    name: str, blocks: Sequence[tuple[int, Callable[[], np.ndarray]]], row_shape: Sequence[int], dtype: str
) -> da.Array:
    """An array from blocks of rows, each given as its length and the function that reads it."""
    blocks = blocks or [(0, partial(np.empty, (0, *row_shape), dtype))]
    graph = {(name, number, *[0] * len(row_shape)): (read,) for number, (_, read) in enumerate(blocks)}
    chunks = (tuple(rows for rows, _ in blocks), *((size,) for size in row_shape))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _chunk(feature_set: FeatureSet, slide: str, stored: StoredArray, number: int) -> np.ndarray:
    try:
        return stored.read(range(number, number + 1)).astype(np.float32, copy=False)
    except DamagedError as error:
        raise feature_set.damaged(slide, f"{error} (or the slide was replaced since it was opened)") from None


def _array(feature_set: FeatureSet, slide: str, record: SlideRecord, name: str, dtype: str) -> np.ndarray:
    return feature_set.read_array(slide, name, record).astype(dtype, copy=False)
