"""Aperio, OME and generic TIFF, decoded directly."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from histovault.errors import InputError
from histovault.slides.pixels import Box, Header, Read, levels_of, positive_number
from histovault.slides.tiff_tiles import PlannedReader, StoredTiles

# What tifffile would print about a damaged file is that slide's reason already.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

MOST_PIXELS_IN_A_STORED_TILE = 175_000_000
MICROMETRES_PER_TIFF_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
MICROMETRES_PER_OME_UNIT = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}


class TiffDecoder:
    """Reads the stored tiles itself, which is several times faster than painting them through OpenSlide."""

    name = "tiff"

    def __init__(self, path: Path) -> None:
        self._tiff = tiff = tifffile.TiffFile(path)
        self._lock = threading.Lock()
        try:
            # Aperio puts the directory behind the pixels, so a cut takes it away.
            if not tiff.pages:
                raise _cut_short(tiff.filehandle.size)
            pyramid, self.header = _ome(tiff) if tiff.is_ome else _plain(tiff)
            self._tiles = [StoredTiles(pages, self._read_bytes) for pages in pyramid]
            _check(pyramid[0], self._tiles, tiff.filehandle.size)
        except BaseException:
            tiff.close()
            raise
        if tiff.is_svs and all(self._tiles[0].sizes):
            # Some Aperio scanners leave gaps in the reduced levels only. Those gaps are not glass.
            self._tiles = [tiles for tiles in self._tiles if all(tiles.sizes)]
        self.levels = levels_of([(tiles.width_px, tiles.height_px) for tiles in self._tiles])

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        return PlannedReader(self._tiles[level], boxes)

    def close(self) -> None:
        self._tiff.close()

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._tiff.filehandle.seek(offset)
            return self._tiff.filehandle.read(size)


def _plain(tiff: tifffile.TiffFile) -> tuple[list[list[Any]], Header]:
    pages: list[Any] = [*tiff.pages, *(tiff.pages.first.pages or ())]
    full = max(pages, key=lambda page: page.imagewidth)
    by_width = {
        page.imagewidth: page for page in reversed(pages) if page is full or _is_reduction(page, full)
    }
    pyramid = [[by_width[width]] for width in sorted(by_width, reverse=True)]
    if tiff.is_svs:
        pairs = (item.partition("=") for item in full.description.split("|"))
        facts = {key.strip(): positive_number(value) for key, _, value in pairs}
        return pyramid, Header(facts.get("MPP"), facts.get("MPP"), facts.get("AppMag"))
    unit_um = MICROMETRES_PER_TIFF_UNIT.get(full.resolutionunit)
    if unit_um is None or "XResolution" not in full.tags or not all(full.resolution):
        return pyramid, Header()
    return pyramid, Header(unit_um / full.resolution[0], unit_um / full.resolution[1])


def _is_reduction(page: Any, full: Any) -> bool:
    """A label or an overview photograph has another shape than the scan."""
    downsample = full.imagewidth / page.imagewidth
    expected_height = full.imagelength / downsample
    slack_px = 2 + 2 * full.imagelength / full.imagewidth
    return (
        page.is_tiled
        and downsample > 1
        and abs(page.imagelength - expected_height) <= slack_px
        and (page.dtype, page.samplesperpixel) == (full.dtype, full.samplesperpixel)
    )


def _ome(tiff: tifffile.TiffFile) -> tuple[list[list[Any]], Header]:
    series = max(tiff.series, key=lambda each: each.size)
    scans = [
        each
        for each in tiff.series
        if each is series
        or (each.keyframe.size > 5e7 / 3 and each.is_pyramidal)
        or each.size > series.size / 2
    ]
    named = [
        each
        for each in scans
        if not any(word in each.name.lower() for word in ("label", "macro", "overview"))
    ]
    if len(named) > 1 or series.is_multifile:
        raise InputError(
            "The OME-TIFF holds several scans, or spans files. Save each scan as one file of its own."
        )
    if any(axis not in "YXSC" for axis in series.axes):
        raise InputError(f"The OME-TIFF has the axes {series.axes}. Save one focal plane as 8-bit RGB.")
    images = tifffile.xml2dict(tiff.ome_metadata or "")["OME"]["Image"]
    described = [image["Pixels"] for image in (images if isinstance(images, list) else [images])]
    pixels: dict[str, Any] = next(
        (each for each in described if each["SizeX"] == series.keyframe.imagewidth), {}
    )

    def mpp(axis: str) -> float | None:
        size = positive_number(pixels.get(f"PhysicalSize{axis}"))
        unit_um = MICROMETRES_PER_OME_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        return size * unit_um if size and unit_um else None

    return [list(level.pages) for level in series.levels], Header(mpp("X"), mpp("Y"))


def _check(pages: Sequence[Any], levels: Sequence[StoredTiles], file_bytes: int) -> None:
    full, page = levels[0], levels[0].page
    is_colour = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR
        and page.compression in (COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC)
    )
    if page.bitspersample != 8 or not (len(pages) == 3 or (is_colour and len(pages) == 1)):
        raise InputError(
            "The TIFF is not 8-bit RGB. Only brightfield slides can be embedded; save it as RGB."
        )
    if full.tile_width_px * full.tile_height_px > MOST_PIXELS_IN_A_STORED_TILE:
        raise InputError(
            "The TIFF is stored in one huge piece. Convert it with `vips tiffsave --tile --pyramid`."
        )
    for tiles in levels:
        ends = (offset + size for offset, size in zip(tiles.offsets, tiles.sizes, strict=False))
        if min(len(tiles.offsets), len(tiles.sizes)) < tiles.count or max(ends) > file_bytes:
            raise _cut_short(file_bytes)


def _cut_short(file_bytes: int) -> InputError:
    return InputError(f"The file is cut short at {file_bytes:,} bytes. Copy or download it again.")
