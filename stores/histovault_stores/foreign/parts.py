"""What a reader makes of one slide's file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.errors import StoreError
from histovault_stores.recipe import Recipe

FEATURE_KEYS = ("features", "feats", "embeddings", "patch_embeddings", "tile_embeddings")
COORDINATE_KEYS = ("coords", "coordinates")
MAX_ARRAY_GB = 16


@dataclass(frozen=True)
class ForeignSlide:
    """A slide's vectors, with as much of a record and a recipe as its file states."""

    bag: Bag
    record: SlideRecord
    recipe: Recipe

    def stating(self, **facts: Any) -> ForeignSlide:
        """The same slide with more facts, each of the record or of the recipe. `None` states nothing."""
        known = {name: value for name, value in facts.items() if value is not None}
        of_recipe = {name: known.pop(name) for name in vars(self.recipe).keys() & known.keys()}
        return ForeignSlide(self.bag, replace(self.record, **known), replace(self.recipe, **of_recipe))


def foreign_slide(tool: str, features: np.ndarray, coords: np.ndarray | None = None) -> ForeignSlide:
    """A slide from an array of `(tiles, width)` or `(width,)`, and one of `(tiles, 2)`."""
    features, coords = _as_matrix(features), None if coords is None else _as_matrix(coords)
    if features.ndim not in (1, 2) or features.dtype.kind not in "fiub":
        raise StoreError(
            f"It holds {features.dtype} of shape {features.shape}. Save numbers of shape (tiles, width), "
            "or one vector."
        )
    if not features.size:
        record = SlideRecord(imported_from=tool, reason="The file has no tiles.")
        return ForeignSlide(Bag(np.empty((0, 0))), record, Recipe(width=0))
    record, width = SlideRecord(imported_from=tool), features.shape[-1]
    if features.ndim == 1:
        return ForeignSlide(Bag(features[None]), record, Recipe(width=width, level="slide"))
    if coords is None:
        if width == 2 and (features == np.round(features)).all() and features.max() > 1:
            raise StoreError(
                "It holds pairs of whole numbers, which are coordinates and no features. "
                "Put them beside the slide's features, as SLIDE_coords.npy."
            )
        return ForeignSlide(Bag(features), record, Recipe(width=width))
    if coords.shape != (len(features), 2) or coords.dtype.kind not in "fiu":
        raise StoreError(
            f"It has {len(features):,} vectors, and coordinates of shape {coords.shape}. Extract it again."
        )
    return ForeignSlide(Bag(features, coords[:, 0], coords[:, 1]), record, Recipe(width=width))


def _as_matrix(values: np.ndarray) -> np.ndarray:
    """Without the axes of length one that batches and convolutions leave, as in `(tiles, 1, width)`."""
    while values.ndim > 2 and 1 in values.shape:
        values = values.squeeze(values.ndim - 1 - values.shape[::-1].index(1))
    return values


def features_key(keys: Any) -> str:
    """Which of a file's arrays holds the features."""
    names = [str(key) for key in keys]
    if usual := [key for key in FEATURE_KEYS if key in names]:
        return usual[0]
    if len(names) == 1 and names[0] not in (*COORDINATE_KEYS, "x", "y"):
        return names[0]
    raise StoreError(
        f"It has no array named 'features' or 'feats', only: {', '.join(names[:6]) or 'nothing'}. "
        "Name files of features, not of coordinates or model weights."
    )


def check_size(size_bytes: int) -> None:
    """Refuse an array that is past the stated limit, before it is read."""
    if size_bytes > MAX_ARRAY_GB * 1e9:
        raise StoreError(
            f"It holds {size_bytes / 1e9:,.0f} GB, and the limit is {MAX_ARRAY_GB} GB. Split it."
        )


def positive(attributes: Mapping[str, Any], *names: str) -> Any:
    """The first of these attributes that is a positive number. Whole ones come as `int`."""
    for name in names:
        value = np.ravel(attributes.get(name, ()))[:1]
        if len(value) and value.dtype.kind in "fiu" and 0 < value[0] < math.inf:
            return int(value[0]) if value[0] == int(value[0]) else float(value[0])
    return None


def text(attributes: Mapping[str, Any], name: str) -> str | None:
    """An attribute as text, if it is there."""
    value = attributes.get(name)
    return (
        value.decode(errors="replace") if isinstance(value, bytes) else None if value is None else str(value)
    )
