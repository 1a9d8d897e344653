"""What makes two sets of features comparable."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import xxhash

MIN_PROBE_COSINE = 0.998
BINDING_FACTS = (
    "encoder",
    "weights_digest",
    "preprocessing",
    "tile_um",
    "tile_px",
    "stride_um",
    "tissue",
    "width",
    "level",
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How features were made. `None` stands for a fact that is unknown.

    Attributes:
        encoder: The encoder's name.
        weights_digest: A hash of its weights.
        preprocessing: Input size, resizing, normalisation and pooling, as JSON values.
        tile_um: The side of a tile on the slide.
        tile_px: The side of a tile in pixels, at the resolution it was cut for.
        stride_um: The distance between neighbouring tiles.
        tissue: The tissue finder and its settings, as JSON values.
        width: The length of one vector.
        level: Whether a slide has one vector for each `tile`, or one for the whole `slide`.
        probe: The encoder's output on a fixed image.
        unknowns_id: Given to an imported set, so that its unknown facts equal those of no other set.
        licence: The encoder's terms. Never compared.
        source: Where the weights or the imported files came from. Never compared.
    """

    encoder: str | None = None
    weights_digest: str | None = None
    preprocessing: Mapping[str, Any] | None = None
    tile_um: float | None = None
    tile_px: int | None = None
    stride_um: float | None = None
    tissue: Mapping[str, Any] | None = None
    width: int
    level: Literal["tile", "slide"] = "tile"
    probe: tuple[float, ...] | None = field(default=None, repr=False)
    unknowns_id: str | None = None
    licence: str | None = None
    source: str | None = None

    def __post_init__(self) -> None:
        # A recipe must equal its own stored form, in which tuples are lists and 128 is 128.0.
        for name in ("preprocessing", "tissue"):
            object.__setattr__(self, name, json.loads(json.dumps(getattr(self, name), allow_nan=False)))
        for name in ("tile_um", "stride_um"):
            if (length_um := getattr(self, name)) is not None:
                object.__setattr__(self, name, round(float(length_um), 6))
        if self.probe is not None:
            object.__setattr__(self, "probe", tuple(map(float, self.probe)))

    def differences(self, other: Recipe) -> list[str]:
        """Each way in which features of the two recipes differ, as `fact: ours, not theirs`."""
        found = [
            text
            for name in BINDING_FACTS
            for text in _unequal(name, getattr(self, name), getattr(other, name))
        ]
        if self.probe and other.probe and len(self.probe) == len(other.probe):
            cosine = _cosine(self.probe, other.probe)
            if not cosine >= MIN_PROBE_COSINE:
                found.append(f"output on the probe image: cosine {cosine:.4f}, below {MIN_PROBE_COSINE}")
        if self.unknowns_id != other.unknowns_id:
            found.append(
                "imported features have unknown weights and preprocessing, which equal no other set's "
                "(if you know that they do, import with --same-recipe-as)"
            )
        return found

    @property
    def digest(self) -> str:
        """A hash of the facts that must be exactly equal."""
        text = json.dumps([getattr(self, name) for name in BINDING_FACTS], sort_keys=True)
        return xxhash.xxh3_64_hexdigest(text.encode())

    def to_dict(self) -> dict[str, Any]:
        """The recipe as JSON values."""
        return {**asdict(self), "probe": None if self.probe is None else list(self.probe)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Recipe:
        """The recipe that `to_dict` wrote."""
        return cls(**values)


def _unequal(name: str, ours: Any, theirs: Any) -> list[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = sorted(ours.keys() | theirs.keys())
        return [text for key in keys for text in _unequal(f"{name}.{key}", ours.get(key), theirs.get(key))]
    absent = "none" if "." in name else "unknown"
    shown = [absent if value is None else value for value in (ours, theirs)]
    return [] if ours == theirs else [f"{name}: {shown[0]}, not {shown[1]}"]


def _cosine(ours: tuple[float, ...], theirs: tuple[float, ...]) -> float:
    lengths = math.hypot(*ours) * math.hypot(*theirs)
    return (
        sum(a * b for a, b in zip(ours, theirs, strict=True)) / lengths if lengths else float(ours == theirs)
    )
