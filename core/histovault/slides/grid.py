"""Lays tiles of a true physical size on the tissue."""

from dataclasses import dataclass

import numpy as np

from histovault.errors import InputError
from histovault.plugin.tissue import TissueMask
from histovault.slides.pixels import Box
from histovault.slides.slide import Slide

MOST_TILES = 5_000_000
MOST_GRID_POINTS = 100_000_000
LEAST_READ_PX = 8
ROUNDING = 5e-4
LEAST_MARGIN_SHARE = 0.2


@dataclass(frozen=True)
class Tiling:
    """The tiles that are wanted."""

    tile_um: float
    tile_px: int
    stride_um: float
    min_tissue: float


@dataclass(frozen=True)
class Grid:
    """The tiles of one slide, row by row. `x` and `y` are their level-0 corners."""

    level: int
    boxes: list[Box]
    x: np.ndarray
    y: np.ndarray
    tissue_fraction: np.ndarray
    tile_level0_px: int


def lay_grid(slide: Slide, mask: TissueMask, tiling: Tiling) -> Grid:
    """Tiles start on whole pixels of the level that they are read from, so reading blurs nothing."""
    number = slide.best_level(tiling.tile_um / tiling.tile_px / slide.mpp)
    level = slide.decoder.levels[number]
    level_mpp = slide.mpp * level.downsample
    side_px, stride_px = round(tiling.tile_um / level_mpp), max(1, round(tiling.stride_um / level_mpp))
    if side_px < LEAST_READ_PX:
        raise InputError(
            f"At {slide.mpp:g} mpp a tile would be {side_px} px. Check the pixel size and --mpp."
        )
    lefts, tops = (_starts(length, side_px, stride_px) for length in (level.width_px, level.height_px))
    too_many = InputError(f"A slide may have {MOST_TILES:,} tiles. Use larger tiles or less overlap.")
    if len(lefts) * len(tops) > MOST_GRID_POINTS:
        raise too_many

    to_mask = level.downsample / mask.downsample

    def tissue_share(from_x: np.ndarray, from_y: np.ndarray) -> np.ndarray:
        across = _window_means(mask.pixels.T, from_x * to_mask, (lefts + side_px) * to_mask)
        return _window_means(across.T, from_y * to_mask, (tops + side_px) * to_mask)

    fraction = tissue_share(lefts, tops)
    # A tile against the edge is there for the margin, so the margin must be tissue too.
    margins = tissue_share(*(_past_regular(starts, side_px, stride_px) for starts in (lefts, tops)))
    # A speck that is smaller than one tile is no specimen, even where it fills most of one.
    enough = np.count_nonzero(mask.pixels) >= 0.95 * (side_px * to_mask) ** 2
    rows, cols = np.nonzero((np.minimum(fraction, margins) >= tiling.min_tissue - ROUNDING) & enough)
    if len(rows) > MOST_TILES:
        raise too_many
    x, y = lefts[cols], tops[rows]
    return Grid(
        level=number,
        boxes=[Box(left, top, side_px, side_px) for left, top in zip(x.tolist(), y.tolist(), strict=True)],
        x=np.rint(x * level.downsample).astype(np.int64),
        y=np.rint(y * level.downsample).astype(np.int64),
        tissue_fraction=fraction[rows, cols].clip(0, 1).astype(np.float32),
        tile_level0_px=round(side_px * level.downsample),
    )


def _starts(length_px: int, side_px: int, stride_px: int) -> np.ndarray:
    """Where the regular tiles leave a margin, a last one lies against the edge, so none is padded."""
    last = max(length_px - side_px, 0)
    regular = np.arange(0, last + 1, stride_px)
    return np.append(regular, last) if last - regular[-1] >= LEAST_MARGIN_SHARE * stride_px else regular


def _past_regular(starts: np.ndarray, side_px: int, stride_px: int) -> np.ndarray:
    """The starts, but for a tile against the edge, where the last regular tile ends."""
    return np.where(starts % stride_px, np.maximum(starts, starts - starts % stride_px + side_px), starts)


def _window_means(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Means down the rows, over windows whose ends may fall inside a row or past the last."""
    running = np.zeros((len(values) + 1, values.shape[1]), np.float32)
    np.cumsum(values, axis=0, out=running[1:])

    def up_to(positions: np.ndarray) -> np.ndarray:
        positions = np.minimum(positions, len(values))
        whole = np.minimum(positions.astype(np.intp), len(values) - 1)
        return running[whole] + (positions - whole).astype(np.float32)[:, None] * values[whole]

    return (up_to(ends) - up_to(starts)) / (ends - starts).astype(np.float32)[:, None]
