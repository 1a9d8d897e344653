"""Draws where on a slide a model looked: an overlay, a sheet of tiles, and GeoJSON for QuPath."""

import json
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps, font_manager, rc_context
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from histovault.slides.slide import Slide

COLOURS = ListedColormap(colormaps["turbo"](np.linspace(0.1, 0.92, 256)))  # its dark ends would hide tissue
OPACITY = 0.5
PICTURE_SIDE_PX = 2000
CAPTION_HEIGHT_PX = 150
LEAST_WIDTH_PX = 1200
DPI = 100
SHEET_COLUMNS, SHEET_TILES, SHEET_TILE_PX = 8, 16, 224
# Matplotlib's own font has no Chinese, Japanese or Korean.
MORE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Hiragino Sans GB", "Microsoft YaHei")


def heat_raster(tiles: pd.DataFrame, downsample: float, shape: tuple[int, int]) -> np.ndarray:
    """The mean heat of the tiles over each pixel, and NaN where there is none. Overlap costs nothing."""
    x, y, side = (tiles[name].to_numpy() for name in ("x", "y", "side"))
    top, bottom = (np.rint(edge / downsample).astype(int).clip(0, shape[0]) for edge in (y, y + side))
    left, right = (np.rint(edge / downsample).astype(int).clip(0, shape[1]) for edge in (x, x + side))

    def total(values: np.ndarray) -> np.ndarray:
        corners = np.zeros((shape[0] + 1, shape[1] + 1))
        for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
            np.add.at(corners, (rows, columns), sign * values)
        return corners.cumsum(0).cumsum(1)[:-1, :-1]

    counts = total(np.ones(len(tiles)))
    return total(tiles["heat"].to_numpy(float)) / np.where(counts > 0, counts, np.nan)


def write_overlay(path: Path, slide: Slide, tiles: pd.DataFrame, caption: Sequence[str], scale: str) -> None:
    """The whole slide, 2,000 px on its longer side and at the top left, with the caption below."""
    downsample = max(slide.width_px, slide.height_px) / PICTURE_SIDE_PX
    overview, own_downsample = slide.overview(slide.mpp * downsample)
    width, height = (max(1, round(side / downsample)) for side in (slide.width_px, slide.height_px))
    # An overview's last pixels may reach past the slide's edge.
    right = min(width * downsample / own_downsample, overview.shape[1])
    bottom = min(height * downsample / own_downsample, overview.shape[0])
    resized = Image.fromarray(overview).resize(
        (width, height), Image.Resampling.BILINEAR, (0, 0, right, bottom)
    )
    picture, heat = np.array(resized), heat_raster(tiles, downsample, (height, width))
    covered = ~np.isnan(heat)
    colours = COLOURS(heat[covered].clip(0, 1), bytes=True)[:, :3]
    picture[covered] = np.rint((1 - OPACITY) * picture[covered] + OPACITY * colours)

    with _lettering():
        figure = _captioned(picture, caption)
        whole_width, whole_height = figure.bbox.size
        bar = figure.add_axes(
            (1 - 330 / whole_width, 95 / whole_height, 300 / whole_width, 20 / whole_height)
        )
        figure.colorbar(ScalarMappable(cmap=COLOURS), cax=bar, orientation="horizontal", label=scale)
        _save(figure, path, caption)


def write_tile_sheet(path: Path, slide: Slide, tiles: pd.DataFrame, caption: Sequence[str]) -> None:
    """The hottest and the coldest tiles, each with its heat and its place."""
    ranked = tiles.sort_values("heat", ascending=False, kind="stable")
    count = min(SHEET_TILES, -(-len(ranked) // 2))
    groups = {"Highest": ranked.iloc[:count], "Lowest": ranked.iloc[count:].iloc[::-1].iloc[:count]}
    gap_px, heading_px, label_px = 12, 50, 30
    pitch_x, pitch_y = SHEET_TILE_PX + gap_px, SHEET_TILE_PX + label_px
    group_px = heading_px + -(-count // SHEET_COLUMNS) * pitch_y
    picture = np.full((2 * group_px, SHEET_COLUMNS * pitch_x + gap_px, 3), 255, np.uint8)
    labels = []
    for number, (heading, group) in enumerate(groups.items()):
        labels.append((gap_px, number * group_px + 16, heading, 16))
        for at, tile in enumerate(group.itertuples()):
            row, column = divmod(at, SHEET_COLUMNS)
            left, top = gap_px + column * pitch_x, number * group_px + heading_px + row * pitch_y
            pixels = slide.read(tile.x, tile.y, tile.side, SHEET_TILE_PX)
            picture[top : top + SHEET_TILE_PX, left : left + SHEET_TILE_PX] = pixels
            labels.append((left, top + SHEET_TILE_PX + 5, f"{tile.heat:.2f} at {tile.x}, {tile.y}", 11))
    with _lettering():
        figure = _captioned(picture, caption)
        for left, top, text, size in labels:
            figure.text(left / figure.bbox.width, 1 - top / figure.bbox.height, text, size=size, va="top")
        _save(figure, path, caption)


def write_geojson(path: Path, tiles: pd.DataFrame, origin_px: tuple[int, int]) -> None:
    """One QuPath tile object for each tile. QuPath counts from the corner of the scanned area."""
    measures = tiles.drop(columns=["x", "y", "side"]).astype(float).round(5).to_dict("records")
    colours = COLOURS(tiles["heat"].to_numpy(float), bytes=True)[:, :3].tolist()
    boxes = (tiles[["x", "y", "side"]].to_numpy() - (*origin_px, 0)).tolist()
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]],
            },
            "properties": {"objectType": "tile", "color": colour, "measurements": measurements},
        }
        for (x, y, side), colour, measurements in zip(boxes, colours, measures, strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")


def caption_of(path: Path) -> str:
    """The caption of a picture that was written here, and nothing for any other file."""
    with suppress(OSError, SyntaxError, ValueError), PngImageFile(path) as picture:
        return str(picture.info.get("Description", ""))
    return ""


def _lettering() -> AbstractContextManager[object]:
    """Users' text is drawn as it is, never as a formula."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in MORE_FONTS if name in installed)]
    return rc_context(
        {"font.family": fonts, "text.parse_math": False, "text.usetex": False, "savefig.bbox": None}
    )


def _captioned(picture: np.ndarray, caption: Sequence[str]) -> Figure:
    width = max(picture.shape[1], LEAST_WIDTH_PX)
    lines = [line for text in caption[1:] for line in textwrap.wrap(text, (width - 400) // 11)]
    caption_px = max(CAPTION_HEIGHT_PX, 80 + 27 * len(lines))
    height = len(picture) + caption_px
    figure = Figure(((width + 0.01) / DPI, (height + 0.01) / DPI), DPI)
    figure.figimage(picture, 0, caption_px, origin="upper")
    figure.text(20 / width, (caption_px - 20) / height, caption[0], size=18, weight="bold", va="top")
    figure.text(20 / width, (caption_px - 62) / height, "\n".join(lines), size=14, va="top", linespacing=1.3)
    return figure


def _save(figure: Figure, path: Path, caption: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the file's description still has the text
        description = {"Description": "\n".join(caption)}
        figure.savefig(path, format="png", dpi=DPI, metadata=description, pil_kwargs={"compress_level": 3})
