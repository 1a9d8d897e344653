"""Decodes the stored tiles of one TIFF level, each once."""

import struct
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from histovault.slides.pixels import Box, DamagedPixels, Read

# Aperio's JPEG tiles often hold RGB and do not say so. This start of a stream says it for them.
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_START_AS_RGB = JPEG_START + b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
JPEG2000_CODES = (33003, 33004, 33005, 34712)
JPEG2000_START, JPEG2000_CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"
JPEG2000_CHROMA_STEP_OFFSET = 46
MAX_DEPTH_SAMPLES = 64


class StoredTiles:
    """The tiles, or strips, of a level. Its colours are in one page, in three planes or in three pages.

    Attributes:
        order: Which of the stored channels are red, green and blue, if they are not the first three.
        bits: How many bits of a sample are in use.
    """

    def __init__(self, pages: Sequence[TiffPage], read_bytes: Callable[[int, int], bytes]) -> None:
        self.page = page = pages[0].keyframe
        self.width_px, self.height_px = page.imagewidth, page.imagelength
        self.tile_width_px = page.tilewidth or page.imagewidth
        self.tile_height_px = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self.columns = -(-self.width_px // self.tile_width_px)
        self.count = self.columns * -(-self.height_px // self.tile_height_px)
        self.offsets = [offset for each in pages for offset in each.dataoffsets]
        self.sizes = [size for each in pages for size in each.databytecounts]
        self.channels = len(pages) * page.samplesperpixel
        self.order: list[int] | None = None
        self.bits = page.bitspersample
        self._planes = len(pages) * page.shaped[0]
        self._missing = {number for number, size in enumerate(self.sizes[: self.count]) if not size}
        self._finer: tuple[StoredTiles, float] | None = None
        self._read_bytes = read_bytes
        self._decode: Callable[..., Any] = page.decode
        self._jpeg_tables = (page.jpegtables or b"")[2:-2]

    def plan(self, boxes: Sequence[Box]) -> Read:
        """Prepare to read each of these boxes once."""
        return PlannedReader(self, boxes)

    def under(self, box: Box) -> Iterator[tuple[int, int, int]]:
        """The number and corner of each stored tile that a box touches."""
        width, height = self.tile_width_px, self.tile_height_px
        if box.x >= self.width_px or box.y >= self.height_px:
            return
        lefts = range(max(box.x, 0) // width * width, min(box.x + box.width, self.width_px), width)
        for top in range(max(box.y, 0) // height * height, min(box.y + box.height, self.height_px), height):
            for left in lefts:
                yield top // height * self.columns + left // width, left, top

    def redraw_from(self, finer: "StoredTiles", step: float) -> bool:
        """Draw missing tiles from a level that is `step` times as large. Tells whether any are missing."""
        self._finer = finer, round(step) if abs(step / round(step) - 1) < 0.01 else step
        if self.page.parent.is_svs:
            # Aperio's encoder paints a missing tile black in all the coarser levels.
            for number in finer._missing:
                box = finer._box(number, 1 / self._finer[1])
                self._missing.update(number for number, _, _ in self.under(box))
        return bool(self._missing)

    def bits_in_use(self, stated: int) -> int:
        """Cameras of 10, 12 and 14 bits are stored as 16, mostly without a word. Bright glass tells."""
        brightest = 0
        stored = [number for number in range(self.count) if number not in self._missing]
        for number in stored[:: len(stored) // MAX_DEPTH_SAMPLES + 1]:
            with suppress(DamagedPixels):
                colours = self._samples(number)[..., :3]
                # Padding may be filled with the type's largest number.
                brightest = max(brightest, int(colours.max(initial=0, where=colours < 0xFFFF)))
        needed = brightest.bit_length()
        return stated if max(needed, 8) <= stated < 16 else max(8, needed + needed % 2) if needed else 16

    def decode(self, number: int) -> np.ndarray:
        """One stored tile as RGB bytes. Where no level has stored anything, it is white."""
        if number in self._missing:
            return self._redrawn(number)
        samples = self._samples(number)
        pixels = samples if self.order is None else samples[..., self.order]
        if pixels.dtype != np.uint8:
            pixels = np.minimum(pixels >> max(0, self.bits - 8), 255).astype(np.uint8)
        if pixels.shape[2] == 3:
            return pixels
        if self.page.extrasamples[:1] not in ((1,), (2,)):
            return pixels[..., :3]
        colour, opacity = pixels[..., :3], pixels[..., 3:4] / np.float32(255)
        premultiplied = colour if self.page.extrasamples[0] == 1 else colour * opacity
        return (premultiplied + 255 * (1 - opacity)).round().clip(0, 255).astype(np.uint8)

    def _box(self, number: int, scale: float) -> Box:
        row, column = divmod(number, self.columns)
        sides = (self.tile_width_px, self.tile_height_px)
        return Box(
            round(column * sides[0] * scale),
            round(row * sides[1] * scale),
            *(max(1, round(side * scale)) for side in sides),
        )

    def _is_blank(self, number: int) -> bool:
        if number not in self._missing or self._finer is None:
            return number in self._missing
        finer, step = self._finer
        return all(finer._is_blank(each) for each, _, _ in finer.under(self._box(number, step)))

    def _redrawn(self, number: int) -> np.ndarray:
        if self._finer is None or self._is_blank(number):
            return np.broadcast_to(np.uint8(255), (self.tile_height_px, self.tile_width_px, 3))
        finer, step = self._finer
        box = self._box(number, step)
        picture = Image.fromarray(finer.plan([box])(box))
        return np.asarray(picture.resize((self.tile_width_px, self.tile_height_px), Image.Resampling.BOX))

    def _samples(self, number: int) -> np.ndarray:
        try:
            planes = [self._plane(number + plane * self.count) for plane in range(self._planes)]
            samples = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        except (ValueError, RuntimeError, LookupError, TypeError, OverflowError, struct.error) as error:
            raise DamagedPixels(str(error)) from None
        if samples.ndim != 3 or samples.shape[2] < 3 or samples.dtype != self.page.dtype:
            raise DamagedPixels("a stored tile has other colours than the header says")
        return samples

    def _plane(self, index: int) -> np.ndarray:
        stored, page = self._read_bytes(self.offsets[index], self.sizes[index]), self.page
        if page.compression == COMPRESSION.JPEG and page.bitspersample == 8:
            if page.jpegheader:  # NDPI stores one JPEG, which is cut at its restart markers
                stream = page.jpegheader + stored[:-2] + JPEG_END
            else:
                start = JPEG_START_AS_RGB if page.photometric == PHOTOMETRIC.RGB else JPEG_START
                stream = start + self._jpeg_tables + stored[2:]
            self._check_size(*simplejpeg.decode_jpeg_header(stream)[:2])
            # Unlike the other JPEG bindings, this one raises on corrupt data and does not paint it grey.
            return simplejpeg.decode_jpeg(stream, "RGB" if self._planes == 1 else "GRAY", strict=True)
        if page.compression in JPEG2000_CODES:
            self._check_size(*struct.unpack_from(">II", stored, stored.index(JPEG2000_START) + 8))
            if page.compression == COMPRESSION.APERIO_JP2000_YCBC and self._holds_ycbcr(stored):
                return _decode_jpeg2000_ycbcr(stored)
        return self._decode(stored, index % len(page.dataoffsets), jpegtables=page.jpegtables)[0][0]

    def _check_size(self, one_side_px: int, other_side_px: int) -> None:
        """A damaged stream could ask for gigabytes."""
        if one_side_px * other_side_px > 4 * self.tile_width_px * self.tile_height_px + (1 << 20):
            raise DamagedPixels("a stored tile is larger than the header says")

    def _holds_ycbcr(self, stored: bytes) -> bool:
        """Aperio's code for JPEG 2000 in YCbCr is also Bio-Formats' code for any JPEG 2000."""
        tiff = self.page.parent
        if self._planes > 1 or self.channels != 3:
            return False
        if tiff.is_svs:
            return True
        converts_itself = (
            not stored.startswith(JPEG2000_START) or stored[stored.index(JPEG2000_CODING_STYLE, 51) + 8]
        )
        return not converts_itself and (self.page.photometric == PHOTOMETRIC.YCBCR or not tiff.is_ome)


def _decode_jpeg2000_ycbcr(stored: bytes) -> np.ndarray:
    pixels = imagecodecs.jpeg2k_decode(stored)
    # The codec takes subsampled chroma as the sign of YCbCr, and then converts it by itself.
    if stored[JPEG2000_CHROMA_STEP_OFFSET] > 1:
        return pixels
    return np.array(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))


class PlannedReader:
    """Keeps a decoded tile exactly until the last planned box that needs it has been read."""

    def __init__(self, tiles: StoredTiles, boxes: Sequence[Box]) -> None:
        self._tiles = tiles
        self._uses_left = Counter(number for box in boxes for number, _, _ in tiles.under(box))
        self._decoded: dict[int, np.ndarray | DamagedPixels] = {}
        self._locks = [threading.Lock() for _ in range(1021)]

    def __call__(self, box: Box) -> np.ndarray:
        tiles = self._tiles
        right, bottom = min(box.x + box.width, tiles.width_px), min(box.y + box.height, tiles.height_px)
        region = np.empty((box.height, box.width, 3), np.uint8)
        if min(box.x, box.y) < 0 or (right, bottom) != (box.x + box.width, box.y + box.height):
            region.fill(255)
        for tile, left, top in [(self._take(number), left, top) for number, left, top in tiles.under(box)]:
            if isinstance(tile, DamagedPixels):
                raise DamagedPixels(str(tile))
            x0, x1 = max(box.x, left), min(right, left + tiles.tile_width_px)
            y0, y1 = max(box.y, top), min(bottom, top + tiles.tile_height_px)
            if tile.shape[0] < y1 - top or tile.shape[1] < x1 - left:
                raise DamagedPixels("a stored tile is smaller than the header says")
            region[y0 - box.y : y1 - box.y, x0 - box.x : x1 - box.x] = tile[
                y0 - top : y1 - top, x0 - left : x1 - left
            ]
        return region

    def _take(self, number: int) -> np.ndarray | DamagedPixels:
        with self._locks[number % len(self._locks)]:
            tile = self._decoded.pop(number, None)
            if tile is None:
                try:
                    tile = self._tiles.decode(number)
                except DamagedPixels as error:
                    tile = error
            self._uses_left[number] -= 1
            if self._uses_left[number] > 0:
                self._decoded[number] = tile
            return tile
