"""Stored slides as the files that TRIDENT, CLAM and STAMP read."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np

from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.errors import StoreError
from histovault_stores.recipe import Recipe

MARK = "histovault_export"
"""The attribute that tells what a file was exported from."""
STAMP_VERSION = "2.3.0"
"""STAMP refuses files that name a later version than its own."""
MPP_AT_1X = 10
USUAL_MAGNIFICATIONS = (1.25, 2.5, 5, 10, 20, 40, 60, 80)
Attributes = Mapping[str, Any]


def export_paths(layout: str, folder: Path, slide: str) -> list[Path]:
    """The files that a slide becomes. Only letters that would lead out of the folder are escaped."""
    name = re.sub(r"^\.|[/\\\x00-\x1f]", lambda match: quote(match[0], safe="").replace(".", "%2E"), slide)
    if layout == "clam":
        return [folder / "pt_files" / f"{name}.pt", folder / "h5_files" / f"{name}.h5"]
    return [folder / f"{name}.h5"]


def is_exported(paths: list[Path], mark: str) -> bool:
    """Whether a slide's HDF5 file, which is written first, bears this mark."""
    with suppress(OSError), h5py.File(paths[-1], locking=False) as file:
        return str(file.attrs.get(MARK)) == mark
    return False


def unfinished(paths: Iterable[Path], present: Iterable[Path]) -> list[Path]:
    """Those of the present files that a killed export has left in place of these."""
    hidden = {path.with_name(f".{path.name}") for path in paths}
    return [path for path in present if path.suffix[1:].isdecimal() and path.with_suffix("") in hidden]


def write_trident(paths: list[Path], bag: Bag, record: SlideRecord, recipe: Recipe, root: Attributes) -> None:
    """`features` in float32, and `coords` in level-0 pixels with the tiling as their attributes."""
    tile_level0_px = record.tile_level0_px or _ratio(recipe.tile_um, record.mpp)
    magnification = record.magnification or _magnification(record.mpp)
    downsample = _ratio(tile_level0_px, recipe.tile_px)
    cut = recipe.preprocessing or {}
    stride_share = _ratio(recipe.stride_um, recipe.tile_um) or _ratio(record.stride_level0_px, tile_level0_px)
    tiling = {
        "name": paths[0].stem,
        "patch_size": recipe.tile_px,
        "patch_size_level0": tile_level0_px and round(tile_level0_px),
        "level0_magnification": magnification,
        "target_magnification": cut.get("magnification")
        or _magnification(_ratio(recipe.tile_um, recipe.tile_px))
        or _ratio(magnification, downsample),
        "overlap": stride_share and recipe.tile_px and round(recipe.tile_px * (1 - stride_share)),
        "level0_width": record.width_px,
        "level0_height": record.height_px,
        "level0_mpp": record.mpp,
        "tile_size_um": recipe.tile_um,
    }
    coords = _coordinates(bag, record, "px")
    with _hdf5(paths[0], root) as file:
        _put(file, "features", _vectors(bag, recipe), {"encoder": recipe.encoder, "name": paths[0].stem})
        _put(file, "coords", coords, tiling)


def write_clam(paths: list[Path], bag: Bag, record: SlideRecord, recipe: Recipe, root: Attributes) -> None:
    """A bare float32 tensor, and an HDF5 file of `features` and `coords` in level-0 pixels."""
    import torch

    features, coords = _vectors(bag, recipe), _coordinates(bag, record, "px")
    # A bare tensor has no place for a mark, so it may only ever lie beside its own HDF5 file.
    paths[0].unlink(missing_ok=True)
    with _hdf5(paths[1], root) as file:
        _put(file, "features", features, {})
        _put(file, "coords", coords, {})
    with _replacing(paths[0]) as partial, partial.open("wb") as stream:
        torch.save(torch.from_numpy(features), stream)


def write_stamp(paths: list[Path], bag: Bag, record: SlideRecord, recipe: Recipe, root: Attributes) -> None:
    """`feats` as stored, and `coords` in microns."""
    coords = _coordinates(bag, record, "um")
    tile_um = recipe.tile_um or (record.tile_level0_px and record.mpp and record.tile_level0_px * record.mpp)
    if recipe.level == "tile" and (coords is None or not tile_um):
        raise StoreError(
            "STAMP needs the tiles' coordinates and their size in microns, and these are not known. "
            "Import files that have coordinates, with --tile-px and --mpp, or choose another format."
        )
    facts = {
        "stamp_version": STAMP_VERSION,
        "histovault_encoder": recipe.encoder,
        "feat_type": recipe.level,
        "unit": "um",
        "tile_size_um": tile_um,
        "tile_size_px": recipe.tile_px,
        "level0_mpp": record.mpp,
    }
    with _hdf5(paths[0], {**facts, **root}) as file:
        _put(file, "feats", bag.features[0] if recipe.level == "slide" else bag.features, {})
        _put(file, "coords", coords, {})


WRITERS: dict[str, Callable[[list[Path], Bag, SlideRecord, Recipe, Attributes], None]] = {
    "trident": write_trident,
    "clam": write_clam,
    "stamp": write_stamp,
}


def _vectors(bag: Bag, recipe: Recipe) -> np.ndarray:
    return (bag.features[0] if recipe.level == "slide" else bag.features).astype(np.float32)


def _coordinates(bag: Bag, record: SlideRecord, unit: str) -> np.ndarray | None:
    if bag.x is None or bag.y is None:
        return None
    if record.centred:
        raise StoreError(
            "Its coordinates are the tiles' centres, and their corners follow only from their size. "
            "Give --slide-mpp; if that does not do, import it again with --tile-px and --mpp."
        )
    coords = np.column_stack([bag.x, bag.y])
    if unit != record.coordinate_unit:
        if not record.mpp:
            raise StoreError(
                "This format's coordinates have another unit, and the slide's pixel size is not known. "
                "Give it with --slide-mpp."
            )
        coords = coords * record.mpp if unit == "um" else coords / record.mpp
    return coords if unit == "um" else np.rint(coords).astype(np.int64)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _magnification(mpp: float | None) -> float | None:
    """The usual objective power nearest to a pixel size."""
    return min(USUAL_MAGNIFICATIONS, key=lambda power: abs(np.log(power * mpp / MPP_AT_1X))) if mpp else None


def _known(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value is not None}


def _put(file: h5py.File, name: str, values: np.ndarray | None, attributes: Mapping[str, Any]) -> None:
    if values is not None:
        file.create_dataset(name, data=values).attrs.update(_known(attributes))


@contextmanager
def _hdf5(path: Path, root: Attributes) -> Iterator[h5py.File]:
    with _replacing(path) as partial, h5py.File(partial, "w", locking=False) as file:
        file.attrs.update(_known(root))
        yield file


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
