"""One slide as a Zarr group, whose sealed attributes are the slide's record."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from histovault_stores.arrays import DIMENSIONS, StoredArray, encode_array
from histovault_stores.backend import RECORD, Backend, Files
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.errors import DamagedError, StoreError
from histovault_stores.precision import storable
from histovault_stores.recipe import Recipe
from histovault_stores.sealed import check_members, schema_of, seal, unseal

_FACTS = schema_of(SlideRecord)
_SCHEMA = {**_FACTS, "tiles": (int,), "subgroup": (str,), "arrays": (dict,)}
_REQUIRED = ("slide", "recipe_digest", "tiles", "dtype", "has_coordinates", "arrays", "coordinate_unit")
_SUBGROUP = re.compile(r"[\w-]{0,180}", re.ASCII)


def digest_of(features: np.ndarray) -> str:
    """The hash of a slide's vectors, as they are stored."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(features).data)


def encode_group(
    slide: str, bag: Bag, record: SlideRecord, recipe: Recipe
) -> tuple[SlideRecord, Files, Callable[[str | None], bytes]]:
    """The completed record, the arrays' files, and what makes the group's own file."""
    arrays = _checked_arrays(bag, recipe)
    features = arrays["features"]
    record = replace(
        record,
        tiles=len(features),
        features_digest=digest_of(features) if len(features) else None,
        dtype=features.dtype.name,
        has_coordinates="x" in arrays,
        damage=None,
    )
    entries, files = {}, {}
    for name, values in arrays.items():
        entries[name], array_files = encode_array(name, values)
        files.update(array_files)

    def group_file(subgroup: str | None) -> bytes:
        facts = {"slide": slide, "recipe_digest": recipe.digest, **vars(record), "subgroup": subgroup}
        known = {name: value for name, value in facts.items() if value is not None}
        return seal({**known, "arrays": entries}, zarr_format=3, node_type="group")

    _attributes(group_file(None), "Its record")  # what could not be read is not written
    return record, files, group_file


def _attributes(content: bytes, what: str) -> dict[str, Any]:
    attributes = unseal(content, what)
    check_members(attributes, _SCHEMA, _REQUIRED, what)
    arrays, tiles = attributes["arrays"], attributes["tiles"]
    sound = {
        "slide": isinstance(attributes["slide"], str),
        "arrays": "features" in arrays
        and ("x" in arrays) == ("y" in arrays) == attributes["has_coordinates"],
        "tiles": tiles == 0 or (tiles > 0 and attributes.get("features_digest")),
        "dtype": attributes["dtype"] in ("float16", "float32"),
        "coordinate_unit": attributes["coordinate_unit"] in ("px", "um"),
        "origin_px": all(type(side) in (int, float) for side in attributes.get("origin_px") or ()),
        "subgroup": _SUBGROUP.fullmatch(attributes.get("subgroup") or ""),
    }
    for name, is_sound in sound.items():
        if not is_sound:
            raise DamagedError(f"{what} has an impossible '{name}'")
    return attributes


def _checked_arrays(bag: Bag, recipe: Recipe) -> dict[str, np.ndarray]:
    features = np.asarray(bag.features)
    if features.ndim != 2 or features.shape[1] != recipe.width or features.dtype.kind not in "fiub":
        raise StoreError(
            f"Its features are {features.dtype} of shape {features.shape}, and the set holds vectors of "
            f"{recipe.width} numbers. Keep them in another feature set."
        )
    if recipe.level == "slide" and len(features) > 1:
        raise StoreError(
            f"It has {len(features):,} vectors, and the set holds one a slide. Keep it in another set."
        )
    if (bag.x is None) != (bag.y is None):
        raise StoreError("It has only one of x and y. Give both or neither.")
    # One vector a slide takes no room, and shows too little to judge what rounding would hide.
    arrays = {"features": storable(features, narrow=recipe.level == "tile")}
    for name in ("x", "y", "tissue_fraction", "sharpness"):
        if (given := getattr(bag, name)) is not None:
            values = np.asarray(given)
            if values.shape != (len(features),) or not np.isfinite(values).all():
                raise StoreError(
                    f"Its {name} is not one finite number for each of its {len(features):,} tiles. "
                    "Compute it again."
                )
            coordinate_type = np.float64 if values.dtype.kind == "f" else np.int64
            arrays[name] = values.astype(coordinate_type if name in ("x", "y") else np.float32)
    if bag.mask_preview is not None:
        mask = np.asarray(bag.mask_preview)
        if mask.ndim != 2 or not mask.size or mask.dtype not in (np.bool_, np.uint8):
            raise StoreError("Its mask preview must be a two-dimensional array, boolean or uint8.")
        arrays["mask_preview"] = mask
    return arrays


@dataclass(frozen=True)
class Group:
    """A stored slide whose record has been read and found whole."""

    backend: Backend
    folder: str
    content: bytes
    attributes: dict[str, Any]

    @classmethod
    def parse(cls, backend: Backend, folder: str, content: bytes | None) -> Group:
        """The group in a folder, from the content of its own file."""
        if content is None:
            raise DamagedError(f"its record {RECORD} is missing or unreadable")
        return cls(backend, folder, content, _attributes(content, f"its record {RECORD}"))

    @property
    def record(self) -> SlideRecord:
        return SlideRecord(**{name: value for name, value in self.attributes.items() if name in _FACTS})

    @property
    def path(self) -> str:
        """The folder that holds the arrays."""
        subgroup = self.attributes.get("subgroup")
        return f"{self.folder}/{subgroup}" if subgroup else self.folder

    def arrays(self) -> dict[str, StoredArray]:
        """The arrays, unread."""
        if self.path != self.folder and self.backend.read(f"{self.path}/{RECORD}") != self.content:
            raise DamagedError(f"the copy of its record in {self.path} is missing or changed")
        arrays = {
            name: StoredArray.of_entry(self.backend, self.path, name, entry)
            for name, entry in self.attributes["arrays"].items()
            if name in DIMENSIONS
        }
        for name, array in arrays.items():
            if DIMENSIONS[name][0] == "tile" and array.shape[0] != self.attributes["tiles"]:
                raise DamagedError(f"its array {name} has not one row for each tile")
        return arrays

    def read(self) -> Bag:
        """Every array, checked."""
        return Bag(**{name: array.read() for name, array in self.arrays().items()})
