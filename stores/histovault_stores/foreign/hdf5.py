"""The HDF5 files of TRIDENT, CLAM and STAMP."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histovault_stores.errors import StoreError
from histovault_stores.foreign.parts import (
    COORDINATE_KEYS,
    ForeignSlide,
    check_size,
    features_key,
    foreign_slide,
    positive,
    text,
)

OLD_STAMP_TILE_UM, OLD_STAMP_TILE_PX = 256, 224


def read_hdf5(path: Path) -> ForeignSlide:
    """One slide. The tool is told by the names of the arrays and attributes."""
    with h5py.File(path, locking=False) as file:
        names = list(file)
        key = features_key(names)
        arrays = {name: file[name] for name in (key, "augmented") if name in names}
        if placing := [name for name in COORDINATE_KEYS if name in names]:
            arrays["coords"] = file[placing[0]]
        features = _whole(arrays[key])
        coords = _whole(arrays["coords"]) if "coords" in arrays else None
        attributes = {
            **file.attrs,
            **arrays[key].attrs,
            **(arrays["coords"].attrs if "coords" in arrays else {}),
        }
        if "augmented" in arrays and (augmented := _whole(arrays["augmented"]).astype(bool)).any():
            features, coords = features[~augmented], None if coords is None else coords[~augmented]
    if key == "feats" or "extractor" in attributes:
        return _stamp(features, coords, attributes)
    if attributes.keys() & {"encoder", "patch_size_level0"}:
        return _trident(features, coords, attributes)
    return _clam(path, features, coords)


def _whole(array: h5py.Dataset) -> np.ndarray:
    check_size(array.nbytes)
    # HDF5 reads what was never written as zeros.
    if array.size and array.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        raise StoreError(f"Part of its array '{array.name[1:]}' was never written. Extract it again.")
    return np.asarray(array[()])


def _trident(features: np.ndarray, coords: np.ndarray | None, attributes: Mapping[str, Any]) -> ForeignSlide:
    tile_px, tile_level0_px = positive(attributes, "patch_size"), positive(attributes, "patch_size_level0")
    overlap_px = positive(attributes, "overlap")
    cut = {"magnification": positive(attributes, "target_magnification"), "overlap_px": overlap_px}
    return foreign_slide("TRIDENT", features, coords).stating(
        encoder=text(attributes, "encoder"),
        preprocessing={name: value for name, value in cut.items() if value} or None,
        tile_px=tile_px,
        tile_level0_px=tile_level0_px,
        stride_level0_px=tile_px and tile_level0_px and tile_level0_px * (1 - (overlap_px or 0) / tile_px),
        magnification=positive(attributes, "level0_magnification"),
        width_px=positive(attributes, "level0_width"),
        height_px=positive(attributes, "level0_height"),
        # TRIDENT writes neither of these, and `export` does.
        mpp=positive(attributes, "level0_mpp"),
        tile_um=positive(attributes, "tile_size_um"),
    )


def _clam(path: Path, features: np.ndarray, coords: np.ndarray | None) -> ForeignSlide:
    slide = foreign_slide("CLAM", features, coords)
    patches = path.parent.parent / "patches" / path.name
    if not patches.is_file():
        return slide
    with h5py.File(patches, locking=False) as file:
        attributes = dict(file["coords"].attrs) if "coords" in file else {}
    tile_px = positive(attributes, "patch_size")
    downsample = 1 if attributes.get("patch_level") == 0 else positive(attributes, "downsample")
    return slide.stating(tile_px=tile_px, tile_level0_px=tile_px and downsample and tile_px * downsample)


def _stamp(features: np.ndarray, coords: np.ndarray | None, attributes: Mapping[str, Any]) -> ForeignSlide:
    tile_um, tile_px = positive(attributes, "tile_size_um"), positive(attributes, "tile_size_px")
    if text(attributes, "feat_type") in ("slide", "patient"):
        features, coords = features.squeeze(), None
    if text(attributes, "unit") == "um":
        tile_um = tile_um or positive(attributes, "tile_size")
    elif coords is not None and coords.size and not tile_um:
        if np.any((coords - coords.min(axis=0)) % OLD_STAMP_TILE_PX):
            raise StoreError(
                "Its coordinates have no unit, and not the step of 224 that old STAMP files have. Set the "
                "attributes unit='um' and tile_size_um, or name the array 'features' if they are pixels."
            )
        tile_um, tile_px = OLD_STAMP_TILE_UM, OLD_STAMP_TILE_PX
        coords = coords.astype(np.float64) * tile_um / tile_px
    return foreign_slide("STAMP", features, coords).stating(
        encoder=text(attributes, "histovault_encoder")
        or text(attributes, "encoder")
        or text(attributes, "extractor"),
        tile_um=tile_um,
        tile_px=tile_px,
        coordinate_unit="um",
        mpp=positive(attributes, "level0_mpp"),
    )
