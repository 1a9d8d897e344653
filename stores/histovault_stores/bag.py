"""One slide's arrays, and the facts kept with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, eq=False)
class Bag:
    """The vectors of one slide.

    Attributes:
        features: `(tiles, width)`. It is read as stored, mostly float16: sum it in float32.
        x: The left edge of each tile, in the record's `coordinate_unit`.
        y: The top edge of each tile.
        tissue_fraction: The share of each tile that is tissue.
        mask_preview: A small two-dimensional tissue mask, boolean or uint8.
        sharpness: How well each tile is in focus. Under 0.25 it shows no fine detail.
    """

    features: np.ndarray
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    tissue_fraction: np.ndarray | None = None
    mask_preview: np.ndarray | None = None
    sharpness: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        placed = "without" if self.x is None else "with"
        return f"Bag({len(self):,} × {self.features.shape[-1]} {self.features.dtype}, {placed} coordinates)"


@dataclass(frozen=True, kw_only=True)
class SlideRecord:
    """All that is kept about a slide. Its own metadata is not: that can identify a patient.

    The store fills in `tiles`, `features_digest`, `dtype`, `has_coordinates`, `damage` and `stale`.

    Attributes:
        tiles: The number of vectors.
        features_digest: A hash of the stored vectors, equal for one slide under two names.
        dtype: How the vectors are stored, `float16` or `float32`.
        has_coordinates: Whether the bag has `x` and `y`.
        damage: Why the stored slide cannot be read. All other facts are then blank.
        stale: Why the vectors, which are whole, no longer stand for the slide and must not be used.
        fingerprint: A hash of the source's content.
        stamp: The source's size and time of change, by which a rerun skips it unread.
        source_path: Where the slide, or the imported file, was.
        imported_from: The format of the imported file. `None` if the source is a slide.
        tile_set: For a slide's vector, the feature set whose tiles it was made from.
        coordinate_unit: Level-0 pixels (`px`) or microns (`um`).
        centred: Whether `x` and `y` are the tiles' centres, as imported, since their size is not known.
        mpp: Microns per level-0 pixel.
        mpp_source: Who stated the pixel size.
        magnification: The nominal objective power at level 0, as an imported file states it.
        width_px: The width of level 0.
        height_px: The height of level 0.
        origin_px: Where the scanned area starts in level 0.
        tile_level0_px: The side of a tile in level-0 pixels.
        stride_level0_px: The distance between tiles, where an imported file gives it in pixels.
        mask_downsample: Level-0 pixels per pixel of the mask preview.
        tissue_inputs: A hash of the files that the tissue finder read for this slide.
        tissue_note: What the tissue finder had to say about its mask.
        dropped_tiles: Tiles that could not be decoded.
        blurred_share: The share of the tissue that is out of focus, where that was measured.
        precision: The arithmetic that the encoder ran in.
        device: The processor that it ran on.
        decoder: What read the pixels.
        reading_version: Of the code that read the slide or last examined it.
        reason: Why the slide has no tiles.
    """

    tiles: int = 0
    features_digest: str | None = None
    dtype: str | None = None
    has_coordinates: bool = False
    damage: str | None = None
    stale: str | None = None
    fingerprint: str | None = None
    stamp: str | None = None
    source_path: str | None = None
    imported_from: str | None = None
    tile_set: str | None = None
    coordinate_unit: Literal["px", "um"] = "px"
    centred: bool | None = None
    mpp: float | None = None
    mpp_source: str | None = None
    magnification: float | None = None
    width_px: int | None = None
    height_px: int | None = None
    origin_px: tuple[int, int] | None = None
    tile_level0_px: float | None = None
    stride_level0_px: float | None = None
    mask_downsample: float | None = None
    tissue_inputs: str | None = None
    tissue_note: str | None = None
    dropped_tiles: int = 0
    blurred_share: float | None = None
    precision: str | None = None
    device: str | None = None
    decoder: str | None = None
    reading_version: int | None = None
    reason: str | None = None

    def __post_init__(self) -> None:
        if self.origin_px is not None:
            object.__setattr__(self, "origin_px", tuple(self.origin_px))

    @property
    def status(self) -> Literal["stored", "empty", "stale", "damaged"]:
        """Whether the slide has vectors, has no tiles, or must be written again."""
        return "damaged" if self.damage else "stale" if self.stale else "stored" if self.tiles else "empty"

    @property
    def problem(self) -> str | None:
        """Why a damaged or stale slide cannot be used."""
        return self.damage or (self.stale and f"Its stored features are stale. {self.stale}")

    @property
    def um_per_coordinate(self) -> float | None:
        """What turns `x` and `y` into microns, if that is known."""
        return 1.0 if self.coordinate_unit == "um" else self.mpp
