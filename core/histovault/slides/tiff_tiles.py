"""Decodes the stored tiles of one TIFF level, each once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from histovault.slides.pixels import Box, DamagedPixels

# Aperio's JPEG tiles often hold RGB and do not say so. This start of a stream says it for them.
JPEG_START = b"\xff\xd8"
JPEG_START_AS_RGB = JPEG_START + b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
JPEG2000_CHROMA_STEP_OFFSET = 46


class StoredTiles:
    """The tiles, or strips, of a level. Its colours are in one page, in three planes or in three pages."""

    def __init__(self, pages: Sequence[TiffPage], read_bytes: Callable[[int, int], bytes]) -> None:
        self.page = page = pages[0].keyframe
        self.width_px, self.height_px = page.imagewidth, page.imagelength
        self.tile_width_px = page.tilewidth or page.imagewidth
        self.tile_height_px = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self.columns = -(-self.width_px // self.tile_width_px)
        self.count = self.columns * -(-self.height_px // self.tile_height_px)
        self.offsets = [offset for each in pages for offset in each.dataoffsets]
        self.sizes = [size for each in pages for size in each.databytecounts]
        self._read_bytes = read_bytes
        self._decode: Callable[[bytes, int], Any] = page.decode
        self._jpeg_tables = (page.jpegtables or b"")[2:-2]

    def under(self, box: Box) -> Iterator[tuple[int, int, int]]:
        """The number and corner of each stored tile that a box touches."""
        width, height = self.tile_width_px, self.tile_height_px
        lefts = range(max(box.x, 0) // width * width, min(box.x + box.width, self.width_px), width)
        for top in range(max(box.y, 0) // height * height, min(box.y + box.height, self.height_px), height):
            for left in lefts:
                yield top // height * self.columns + left // width, left, top

    def decode(self, number: int) -> np.ndarray:
        """One stored tile as RGB. Where nothing was stored, it is white."""
        if not self.sizes[number]:
            return np.full((self.tile_height_px, self.tile_width_px, 3), 255, np.uint8)
        planes = [self._plane(index) for index in range(number, len(self.sizes), self.count)]
        pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        if pixels.shape[2] == 3:
            return pixels
        if self.page.extrasamples[:1] not in ((1,), (2,)):
            return pixels[..., :3]
        colour, opacity = pixels[..., :3], pixels[..., 3:4] / np.float32(255)
        premultiplied = colour if self.page.extrasamples[0] == 1 else colour * opacity
        return (premultiplied + 255 * (1 - opacity)).round().clip(0, 255).astype(np.uint8)

    def _plane(self, index: int) -> np.ndarray:
        stored, page = self._read_bytes(self.offsets[index], self.sizes[index]), self.page
        try:
            if page.compression == COMPRESSION.JPEG:
                # Unlike the other JPEG bindings, this one raises on corrupt data and does not paint it grey.
                start = JPEG_START_AS_RGB if page.photometric == PHOTOMETRIC.RGB else JPEG_START
                colours = "RGB" if len(self.sizes) == self.count else "GRAY"
                return simplejpeg.decode_jpeg(start + self._jpeg_tables + stored[2:], colours, strict=True)
            if page.compression == COMPRESSION.APERIO_JP2000_YCBC:
                return _decode_jpeg2000_ycbcr(stored)
            return self._decode(stored, index % len(page.dataoffsets))[0][0]
        except (ValueError, RuntimeError, IndexError) as error:
            raise DamagedPixels(str(error)) from None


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
