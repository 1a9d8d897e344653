"""Bare arrays in PyTorch and NumPy files, with what slide2vec and Slideflow write beside them."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from histovault_stores.errors import StoreError
from histovault_stores.foreign.parts import (
    COORDINATE_KEYS,
    FEATURE_KEYS,
    ForeignSlide,
    check_size,
    features_key,
    foreign_slide,
    positive,
    text,
)
from histovault_stores.precision import storable

ID_KEYS = ("slide_id", "slide_ids", "slides")
COORDINATES, SLIDEFLOW_INDEX = ".coordinates", ".index"
SIDECARS = (SLIDEFLOW_INDEX, "_coords")
"""What follows a slide's id in the name of a NumPy file of its coordinates, beside its features."""


def read_torch(path: Path) -> ForeignSlide:
    """A tensor, or a dictionary with `features` and `coords`. No code in the file is run."""
    import torch

    from histovault_stores.foreign.pickles import as_array, load_named

    check_size(path.stat().st_size)
    named = load_named(path)
    used = (features_key(named), *COORDINATE_KEYS, "x", "y")
    arrays = {key: as_array(named[key]) for key in used if named.get(key) is not None}
    slide = _from_arrays("PyTorch", path, arrays)
    if slide.recipe.level == "slide" or slide.bag.features.dtype != np.float32:
        return slide
    # Since torch is loaded anyway: it rounds to float16 many times faster than NumPy.
    features = storable(
        slide.bag.features, halve=lambda values: torch.from_numpy(values).half().contiguous().numpy()
    )
    return replace(slide, bag=replace(slide.bag, features=features))


def read_numpy(path: Path) -> ForeignSlide:
    """An `.npy` array, or an `.npz` archive of one slide."""
    return _from_arrays("NumPy", path, _numpy_arrays(path))


def archived_slides(path: Path) -> list[str] | None:
    """The ids in an `.npz` archive of many slides. `None` if it holds one slide."""
    with _opened(path) as archive:
        key = next((key for key in ID_KEYS if key in archive), None)
        if key is None or not (ids := _plain(archive, key)).ndim:
            return None
        return list(dict.fromkeys(_texts(ids))) if "offsets" not in archive else _texts(ids)


def read_archive(path: Path) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
    """The features and coordinates of many slides.

    Slide `slide_id[i]` has the rows from `offsets[i]` to `offsets[i + 1]`. Else each row has an id.
    """
    arrays = _numpy_arrays(path)
    ids = _texts(arrays.pop(next(key for key in ID_KEYS if key in arrays)))
    offsets, coords = arrays.pop("offsets", None), _coords(arrays)
    features = arrays[features_key(arrays)]
    rows: dict[str, Any] = {}
    if offsets is None and len(ids) == len(features):
        for row, slide in enumerate(ids):
            rows.setdefault(slide, []).append(row)
        if len(rows) == len(ids) and coords is None:
            rows = {slide: row for row, slide in enumerate(ids)}
    elif offsets is None and len(ids) == 1:
        rows = {ids[0]: slice(None)}
    elif offsets is not None and _tile_the_rows(offsets, len(ids), len(features)):
        rows = {slide: slice(*offsets[at : at + 2]) for at, slide in enumerate(ids)}
    if not rows or (coords is not None and len(coords) != len(features)):
        raise StoreError(
            f"Its {len(ids):,} ids, {len(features):,} vectors, offsets and coordinates do not fit. "
            "Give each vector an id, or offsets from 0 to the number of vectors, one more than the ids."
        )
    return {slide: (features[own], None if coords is None else coords[own]) for slide, own in rows.items()}


def _tile_the_rows(offsets: np.ndarray, slides: int, rows: int) -> bool:
    if offsets.shape != (slides + 1,) or offsets.dtype.kind not in "iu":
        return False
    return bool(offsets[0] == 0 and offsets[-1] == rows and (offsets[1:] >= offsets[:-1]).all())


def _texts(ids: np.ndarray) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in ids.ravel().tolist()]


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        yield archive


def _plain(archive: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    try:
        return archive[key]
    except ValueError as error:
        raise StoreError(
            f"Its array '{key}' is damaged, or pickled, which could run code ({error}). "
            "Save it as plain numbers or text."
        ) from None


def _numpy_arrays(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".npy":
        check_size(path.stat().st_size)
        with path.open("rb") as file:
            return {"features": np.lib.format.read_array(file, allow_pickle=False)}
    with zipfile.ZipFile(path) as packed:
        check_size(sum(part.file_size for part in packed.infolist()))
    with _opened(path) as archive:
        # Whatever else is in the archive stays unread, be it a pickle.
        others = [key for key in archive if key not in (*ID_KEYS, "offsets", *COORDINATE_KEYS, "x", "y")]
        unused = set(others) - set(FEATURE_KEYS) if set(others) & set(FEATURE_KEYS) else set()
        return {key: _plain(archive, key) for key in archive if key not in unused}


def _coords(arrays: dict[str, np.ndarray]) -> np.ndarray | None:
    """Take the coordinates out of a file's arrays."""
    if "x" in arrays and "y" in arrays and arrays["x"].ndim == 1:
        return np.column_stack([arrays.pop("x"), arrays.pop("y")])
    return next(iter([arrays.pop(key) for key in COORDINATE_KEYS if key in arrays]), None)


def sidecar_of(path: Path) -> Path | None:
    """The file of coordinates beside a file of features, if there is one."""
    stem = str(path).removesuffix(path.suffix)
    names = (f"{stem}{ending}{suffix}" for ending in SIDECARS for suffix in (".npz", ".npy"))
    return next((Path(name) for name in names if os.path.lexists(name)), None)


def with_sidecar(slide: ForeignSlide, sidecar: Path) -> ForeignSlide:
    """A slide with the coordinates in this file. Slideflow's are the tiles' centres."""
    arrays = _numpy_arrays(sidecar)
    coords = _coords(arrays)
    coords = arrays[features_key(arrays)] if coords is None else coords
    slide = replace(slide, bag=foreign_slide("NumPy", slide.bag.features, coords).bag)
    if not sidecar.stem.endswith(SLIDEFLOW_INDEX):
        return slide
    beside = sidecar.with_name("bags_config.json")
    config = json.loads(beside.read_bytes()) if beside.is_file() else {}
    steps = {
        step: text(config.get(step) or {}, key)
        for step, key in (("extractor", "class"), ("normalizer", "method"))
    }
    return slide.stating(
        imported_from="Slideflow",
        centred=True,
        tile_px=positive(config, "tile_px"),
        tile_um=positive(config, "tile_um"),
        preprocessing={step: name for step, name in steps.items() if name} or None,
    )


def _from_arrays(tool: str, path: Path, arrays: dict[str, np.ndarray]) -> ForeignSlide:
    features_key(arrays.keys() - set(COORDINATE_KEYS) or arrays)
    coords = _coords(arrays)
    features = arrays[features_key(arrays)]
    # slide2vec may put a folder for each class of tissue under both `tile_embeddings` and `tiles`.
    places = (
        path.parent.parent / "tiles",
        path.parent.parent.parent / "tiles" / path.parent.name,
        path.parent / "tiles",
    )
    tiling = next((p for place in places if (p := place / f"{path.stem}{COORDINATES}.npz").is_file()), None)
    notes = _notes(path) | (_notes(tiling) if tiling else {})
    if not notes and tiling is None:
        return foreign_slide(tool, features, coords)
    tiles: dict[str, Any] = {}
    if tiling and features.ndim > 1:
        with _opened(tiling) as archive:
            tiles = {key: _plain(archive, key) for key in archive}
        coords = _coords(tiles)
    slide = _slide2vec(foreign_slide("slide2vec", features, coords), tiles | notes)
    fractions = tiles.get("tissue_fractions", tiles.get("tissue_fraction"))
    return replace(slide, bag=replace(slide.bag, tissue_fraction=fractions)) if len(slide.bag) else slide


def _notes(path: Path) -> dict[str, Any]:
    """The facts in the `.meta.json` beside a file, out of their sections."""
    beside = path.with_name(f"{path.stem}.meta.json")
    notes = json.loads(beside.read_bytes()) if beside.is_file() else {}
    sections = [section for section in notes.values() if isinstance(section, dict)]
    return {name: value for section in (*sections, notes) for name, value in section.items()}


def _slide2vec(slide: ForeignSlide, notes: Mapping[str, Any]) -> ForeignSlide:
    tile_px = positive(notes, "requested_tile_size_px", "target_tile_size_px")
    tile_mpp = positive(notes, "requested_spacing_um", "target_spacing_um")
    read_px = positive(notes, "effective_tile_size_px", "read_tile_size_px")
    read_mpp = positive(notes, "effective_spacing_um", "read_spacing_um")
    level0_px = positive(notes, "tile_size_lv0")
    derived_mpp = read_px and read_mpp and level0_px and read_px * read_mpp / level0_px
    return slide.stating(
        encoder=text(notes, "encoder_name"),
        tile_px=tile_px,
        tile_um=tile_px and tile_mpp and tile_px * tile_mpp,
        tile_level0_px=level0_px,
        mpp=positive(notes, "base_spacing_um") or derived_mpp,
    )
