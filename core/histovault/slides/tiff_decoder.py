"""Aperio, OME, ImageJ and generic TIFF, decoded directly."""

import logging
import math
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from histovault.errors import InputError
from histovault.slides.brightfield import check_stated_light, not_brightfield
from histovault.slides.focus import sharpness
from histovault.slides.geometry import (
    MAX_MISMATCH,
    WINDOW_PX,
    StoredLevel,
    detailed_windows,
    levels_of,
    mismatch,
    same_shape,
    several_scans,
)
from histovault.slides.pixel_size import PLAUSIBLE_MPP
from histovault.slides.pixels import Box, DamagedPixels, Header, Level, Read, positive_number
from histovault.slides.tiff_tiles import StoredTiles

# What tifffile would print about a damaged file is that slide's reason already.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

MAX_PIXELS_IN_A_STORED_TILE = 175_000_000
MAX_PAGES = 2_000
MAX_SIDE_PICTURE_PIXELS = 16_000_000
FOCUS_WINDOW_PX = 256
MICROMETRES_PER_TIFF_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
MICROMETRES_PER_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(
    ("µm", "μm", "um", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"), 1.0
)
SIDE_PICTURE = re.compile(
    r"(?<![a-z])(label|macro|overview|thumbnail|preview|map|mask)(image)?(?![a-z])", re.IGNORECASE
)
OME_COLOURS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}
OME_LIGHT = ("Name", "Fluor", "IlluminationType", "ContrastMethod")

Pages = list[Any]
"""The pages of one image: one, or one for each colour."""


@dataclass
class Layout:
    """What a TIFF holds.

    Attributes:
        planes: For each focal plane, its full image and then those that may be its levels.
        suspects: Images that may be scans of other areas, unless they turn out to be reduced copies.
        order: Which channels are red, green and blue.
        bits: The stated number of bits in use.
    """

    planes: list[list[Pages]]
    suspects: list[Pages]
    header: Header = field(default_factory=Header)
    order: list[int] | None = None
    bits: int = 0


class TiffDecoder:
    """Reads the stored tiles itself, which is several times faster than painting them through OpenSlide."""

    name = "tiff"

    def __init__(self, path: Path) -> None:
        self._tiff = tiff = tifffile.TiffFile(path)
        self._lock = threading.Lock()
        try:
            pages = all_pages(tiff)
            self._layout = _ome(tiff) if tiff.is_ome else (_imagej if tiff.is_imagej else _plain)(tiff, pages)
            self.header = self._layout.header
            self._bits = 0
            self._open_pyramid(self._plane_in_focus())
        except BaseException:
            tiff.close()
            raise

    @property
    def page(self) -> Any:
        """The page of level 0."""
        return self._tiles[0].page

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        return self._tiles[level].plan(boxes)

    def close(self) -> None:
        self._tiff.close()

    def _plane_in_focus(self) -> list[Pages]:
        planes = self._layout.planes
        if len(planes) == 1:
            return planes[0]
        images = [self._image(self._open(plane[0])) for plane in planes]
        windows = next(filter(None, (detailed_windows(image, FOCUS_WINDOW_PX) for image in images)), {})
        if any(mismatch(windows, image, 1, FOCUS_WINDOW_PX // 16) > MAX_MISMATCH for image in images):
            raise several_scans()
        # The planes are only ranked, for which any pixel size would do.
        mpp = min(max(self.header.mpp_x or 0.5, 0.25), 1.0)

        def focus(number: int) -> tuple[float, float]:
            try:
                pictures = list(map(images[number].plan(list(windows)), windows))
            except DamagedPixels:
                return -1, 0
            # Where no plane has fine detail, contrast decides.
            return sum(sharpness(each, mpp) for each in pictures), sum(each.std() for each in pictures)

        return planes[max(range(len(planes)), key=focus)]

    def _open_pyramid(self, pyramid: list[Pages]) -> None:
        suspects = {id(pages) for pages in self._layout.suspects}
        tiles = [self._open(pages) for pages in pyramid]
        images = [
            self._image(each, id(pages) in suspects) for each, pages in zip(tiles, pyramid, strict=True)
        ]
        levels = levels_of(images)
        suspects -= {id(pyramid[number]) for number in levels}
        for pages in self._layout.suspects:
            if id(pages) in suspects:
                other = self._image(self._open(pages), may_be_scene=True)
                if detailed_windows(other, WINDOW_PX) and 1 not in levels_of([images[0], other]):
                    raise several_scans()

        self._tiles: list[StoredTiles] = []
        self.levels: list[Level] = []
        for number, level in levels.items():
            each = tiles[number]
            each.width_px, each.height_px = level.width_px, level.height_px
            step = level.downsample / self.levels[-1].downsample if number else 1
            too_far = each.tile_width_px * each.tile_height_px * step**2 > MAX_PIXELS_IN_A_STORED_TILE
            if not (number and each.redraw_from(self._tiles[-1], step) and too_far):
                self._tiles.append(each)
                self.levels.append(level)

    def _open(self, pages: Pages) -> StoredTiles:
        tiles = StoredTiles(pages, self._read_bytes)
        _check(tiles, self._tiff.filehandle.size)
        if tiles.bits == 16:
            tiles.bits = self._bits = self._bits or tiles.bits_in_use(self._layout.bits)
        tiles.order = self._layout.order
        return tiles

    @staticmethod
    def _image(tiles: StoredTiles, may_be_scene: bool = False) -> StoredLevel:
        tile_px = (tiles.tile_width_px, tiles.tile_height_px) if tiles.page.is_tiled else (1, 1)
        spacing = _tagged_size(tiles.page).mpp_x
        return StoredLevel(tiles.width_px, tiles.height_px, tile_px, tiles.plan, spacing, None, may_be_scene)

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._tiff.filehandle.seek(offset)
            return self._tiff.filehandle.read(size)


def all_pages(tiff: tifffile.TiffFile) -> Pages:
    """The pages of a TIFF's main chain, which in a damaged file may run in a circle."""
    pages = list(islice(tiff.pages, MAX_PAGES + 1))
    # Aperio puts the directory behind the pixels, so a cut takes it away.
    if not pages:
        raise _cut_short(tiff.filehandle.size)
    if len(pages) > MAX_PAGES:
        raise _too_many_pages()
    return pages


def _plain(tiff: tifffile.TiffFile, chain: Pages) -> Layout:
    pages = [each for page in chain for each in (page, *islice(page.pages or (), 64))]
    pages = [page for page in pages if page.size]
    full = max(pages, key=lambda page: (tiff.is_svs and page.is_tiled, page.imagewidth * page.imagelength))
    header = _tagged_size(full)
    if tiff.is_svs:
        pairs = (item.partition("=") for item in full.description.split("|"))
        facts = {key.strip(): positive_number(value) for key, _, value in pairs}
        header = Header(facts.get("MPP"), facts.get("MPP"), facts.get("AppMag"))

    alike = [
        page for page in pages if (page.dtype, page.samplesperpixel) == (full.dtype, full.samplesperpixel)
    ]
    planes: list[list[Pages]] = []
    by_size: dict[tuple[int, ...], list[Pages]] = defaultdict(list)
    for page in sorted(alike, key=lambda page: (-page.imagewidth, -page.imagelength)):
        if (page.shape, page.is_tiled) == (full.shape, full.is_tiled) and page.is_reduced <= full.is_reduced:
            planes.append([[page]])
        else:
            by_size[page.shape].append([page])
    for group in by_size.values():
        # A level that not every plane has could show any of them.
        if len(planes) in (1, len(group)):
            for plane, image in zip(cycle(planes), group):
                if image[0].is_tiled and image[0].imagewidth <= full.imagewidth:
                    plane.append(image)
    suspects = [image for group in by_size.values() for image in group if _may_be_scene(image[0], full)]
    brightest = int(np.max(full.tags.valueof("MaxSampleValue", 0)))
    return Layout(planes, suspects, header, bits=brightest.bit_length())


def _may_be_scene(page: Any, full: Any) -> bool:
    """Whether a smaller page is neither marked nor made like a level, a label or an overview."""
    name = f"{page.description * (page.description != full.description)} {page.tags.valueof('PageName', '')}"
    if page.is_reduced or SIDE_PICTURE.search(name):
        return False
    if page.parent.is_svs:
        return page.is_tiled and not same_shape(
            *((each.imagewidth, each.imagelength) for each in (page, full))
        )
    return _is_like_a_scan(page, _tagged_size(page).mpp_x, full, _tagged_size(full).mpp_x)


def _is_like_a_scan(page: Any, mpp: float | None, full: Any, full_mpp: float | None) -> bool:
    if mpp and mpp == full_mpp and page.is_tiled == full.is_tiled:
        return True
    as_fine = mpp == full_mpp or PLAUSIBLE_MPP[0] <= (mpp or 0) <= PLAUSIBLE_MPP[1]
    area, full_area = (each.imagewidth * each.imagelength for each in (page, full))
    return area > MAX_SIDE_PICTURE_PIXELS or area > (0.3 if as_fine else 0.5) * full_area


def _tagged_size(page: Any, unit_um: float | None = None) -> Header:
    unit_um = unit_um or MICROMETRES_PER_TIFF_UNIT.get(page.resolutionunit)
    if unit_um is None or "XResolution" not in page.tags or not all(page.resolution):
        return Header()
    return Header(
        positive_number(unit_um / page.resolution[0]), positive_number(unit_um / page.resolution[1])
    )


def _imagej(tiff: tifffile.TiffFile, pages: Pages) -> Layout:
    stated = tiff.imagej_metadata or {}
    channels = stated.get("channels", 1) if pages[0].samplesperpixel == 1 else 1
    if stated.get("frames", 1) > 1 or stated.get("slices", 1) * channels > len(pages):
        raise _not_one_image("a time series or a virtual stack")
    layout = _plain(tiff, pages)
    if (
        channels > 1
    ):  # a composite has a page for each colour of each plane, and a colour table for each colour
        planes = [[pages[first : first + channels]] for first in range(0, len(pages), channels)]
        tops = [np.flatnonzero(table[:, -1]).tolist() for table in stated.get("LUTs", ())]
        if tops and sorted(tops) != [[0], [1], [2]]:
            raise not_brightfield("its channels are not red, green and blue")
        layout = Layout(
            planes, [], layout.header, [tops.index([colour]) for colour in range(3)] if tops else None
        )
    if unit_um := MICROMETRES_PER_UNIT.get(str(stated.get("unit")).lower()):
        layout.header = _tagged_size(pages[0], unit_um)
    return layout


def _ome(tiff: tifffile.TiffFile) -> Layout:
    described = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image/{*}Pixels")
    # tifffile sets memory aside for every plane that is declared.
    declared = sum(math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "CZT") for pixels in described)
    if declared > 4 * MAX_PAGES:
        raise _too_many_pages()

    def pixels_of(series: Any) -> ElementTree.Element:
        size = [str(series.keyframe.imagewidth), str(series.keyframe.imagelength)]
        fitting = (pixels for pixels in described if [pixels.get("SizeX"), pixels.get("SizeY")] == size)
        return next(fitting, ElementTree.Element("Pixels"))

    def size_of(series: Any) -> Header:
        pixels, sizes = pixels_of(series), []
        for axis in "XY":
            size = positive_number(pixels.get(f"PhysicalSize{axis}"))
            unit_um = MICROMETRES_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"))
            sizes.append(size * unit_um if size and unit_um else None)
        return Header(sizes[0], sizes[1]) if sizes[0] else _tagged_size(series.keyframe)

    scans = [series for series in tiff.series if not SIDE_PICTURE.search(series.name)] or tiff.series
    main = max(scans, key=lambda series: series.size)
    channels = pixels_of(main).findall("{*}Channel")
    for channel in channels:
        check_stated_light(channel.get(key, "") for key in OME_LIGHT)
    if main.is_multifile or None in main.pages:
        raise several_scans()
    header = size_of(main)
    others = [
        series
        for series in scans
        if series is not main
        and _is_like_a_scan(series.keyframe, size_of(series).mpp_x, main.keyframe, header.mpp_x)
    ]
    if any(series.keyframe.shape == main.keyframe.shape for series in others):
        raise several_scans()
    planes = [list(plane) for plane in zip(*map(_ome_planes, main.levels), strict=True)]
    suspects = [_ome_planes(series)[0] for series in others]
    bits = int(pixels_of(main).get("SignificantBits", 0))
    return Layout(planes, suspects, header, _colour_order(channels), bits)


def _ome_planes(series: Any) -> list[Pages]:
    """The pages of each focal plane."""
    axes = series.axes[: series.ndim - series.keyframe.ndim]
    if set(axes) - set("ZC"):
        raise _not_one_image(f"the axes {series.axes}")
    numbers = np.arange(len(series.pages)).reshape(series.shape[: len(axes)])
    rows = np.moveaxis(numbers, axes.index("Z"), 0) if "Z" in axes else numbers[None]
    return [[series.pages[number] for number in row.ravel().tolist()] for row in rows]


def _colour_order(channels: Sequence[ElementTree.Element]) -> list[int] | None:
    """Which channels are red, green and blue: by their names, else by the colours that viewers give them."""
    names = (
        re.search(r"red|green|blue|(?<![a-z])[rgb](?![a-z])", each.get("Name", "").lower())
        for each in channels
    )
    by_name = [name[0][0] if name else "" for name in names]
    by_colour = [OME_COLOURS.get(int(each.get("Color", 0)) >> 8 & 0xFFFFFF, "") for each in channels]
    for letters in (by_name, by_colour):
        if sorted(letters) == list("bgr"):
            return [letters.index(letter) for letter in "rgb"]
    return None


def _check(tiles: StoredTiles, file_bytes: int) -> None:
    page = tiles.page
    is_colour = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR
        and page.compression in (COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC)
    )
    is_three_greys = tiles.channels == 3 and page.photometric == PHOTOMETRIC.MINISBLACK
    is_bytes = page.dtype in (np.uint8, np.uint16) and page.bitspersample >= 8
    if not is_bytes or not (
        is_three_greys or (is_colour and 3 <= tiles.channels == page.samplesperpixel <= 8)
    ):
        raise InputError(
            "The TIFF is not 8-bit RGB, nor 16-bit RGB. Save it as RGB; "
            "a slide that is not brightfield cannot be embedded."
        )
    if page.imagedepth > 1:
        raise _not_one_image("a volume")
    if tiles.tile_width_px * tiles.tile_height_px > MAX_PIXELS_IN_A_STORED_TILE:
        raise InputError(
            "The TIFF is stored in one huge piece. Convert it with `vips tiffsave --tile --pyramid`."
        )
    places = np.array(list(zip(tiles.offsets, tiles.sizes, strict=False)))
    if len(places) and (places.dtype.kind != "i" or places.min() < 0):
        raise ValueError("the places of its tiles are no offsets")
    if len(places) < tiles.count or max(places.max(), places.sum(axis=1).max()) > file_bytes:
        raise _cut_short(file_bytes)


def _not_one_image(content: str) -> InputError:
    return InputError(f"The TIFF holds {content}. Save the image in focus as a tiled RGB TIFF of its own.")


def _too_many_pages() -> InputError:
    return InputError(f"A TIFF may have {MAX_PAGES:,} pages. Save the scan as a file of its own.")


def _cut_short(file_bytes: int) -> InputError:
    return InputError(f"The file is cut short at {file_bytes:,} bytes. Copy or download it again.")
