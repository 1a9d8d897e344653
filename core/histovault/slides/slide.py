"""An open slide of known pixel size, whatever decodes it."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from PIL import Image

from histovault.errors import InputError
from histovault.slides.pixel_size import PixelSize
from histovault.slides.pixels import Box, DamagedPixels, Decoder

# A level may have this much less detail than was asked for, since a nominal 0.5 mpp is often 0.505.
LEVEL_SLACK = 1.05
MOST_OVERVIEW_PIXELS = 25_000_000
OVERVIEW_BLOCK_PX = 2048
SMALLEST_DAMAGED_BLOCK_PX = 128
MAX_BLIND_SPOTS = 50_000


class Slide:
    """Reads by level-0 coordinates and physical sizes. Past the edge lies the background colour."""

    def __init__(self, slide_id: str, decoder: Decoder, pixel_size: PixelSize) -> None:
        self.id = slide_id
        self.decoder = decoder
        self.mpp, self.mpp_source = pixel_size
        self.width_px, self.height_px = decoder.levels[0].width_px, decoder.levels[0].height_px
        self.origin_px = decoder.header.origin_px
        self.blind_spots: list[Box] = []
        """Level-0 boxes that an overview had to leave white, because no level has them whole."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.decoder.close()

    def best_level(self, downsample: float) -> int:
        """The coarsest level that still has the detail of this downsample."""
        fine_enough = (level.downsample <= downsample * LEVEL_SLACK for level in self.decoder.levels)
        return max((number for number, fine in enumerate(fine_enough) if fine), default=0)

    def read(self, x: int, y: int, side_px: int, out_px: int) -> np.ndarray:
        """A square given in level-0 pixels, as RGB bytes of side `out_px`."""
        level = self.best_level(side_px / out_px)
        downsample = self.decoder.levels[level].downsample
        box = Box(*(round(value / downsample) for value in (x, y, side_px, side_px)))
        region = Image.fromarray(self.decoder.plan(level, [box])(box))
        return np.array(region.resize((out_px, out_px), Image.Resampling.BILINEAR))

    def overview(self, mpp: float) -> tuple[np.ndarray, float]:
        """The whole slide as RGB bytes at about this pixel size, and the level-0 pixels in one of its own.

        It is put together block by block, so a slide without a pyramid needs no more memory than one with.
        """
        least = np.sqrt(self.width_px * self.height_px / MOST_OVERVIEW_PIXELS)
        wanted = max(mpp / self.mpp, least)
        for level in range(self.best_level(wanted), 0, -1):
            try:
                return self._reduce(level, wanted)
            except DamagedPixels:
                continue
        return self._reduce(0, wanted)

    def _reduce(self, number: int, wanted_downsample: float) -> tuple[np.ndarray, float]:
        level = self.decoder.levels[number]
        factor = max(1, round(wanted_downsample / level.downsample))
        step = factor * max(1, OVERVIEW_BLOCK_PX // factor)
        blocks = list(_split(Box(0, 0, level.width_px, level.height_px), step))
        picture = Image.new("RGB", (-(-level.width_px // factor), -(-level.height_px // factor)), "white")
        read = self.decoder.plan(number, blocks)

        def paint(box: Box, side_px: int) -> None:
            try:
                picture.paste(Image.fromarray(read(box)).reduce(factor), (box.x // factor, box.y // factor))
            except DamagedPixels:
                if number:
                    raise
                if side_px <= max(SMALLEST_DAMAGED_BLOCK_PX, 2 * factor):
                    self.blind_spots.append(box)
                    if len(self.blind_spots) > MAX_BLIND_SPOTS:
                        raise InputError(
                            "Much of it cannot be decoded. Copy the file again, or rescan it."
                        ) from None
                    return
                half_px = factor * -(-side_px // (2 * factor))
                for part in _split(box, half_px):
                    paint(part, half_px)

        for block in blocks:
            paint(block, step)
        return np.array(picture), level.downsample * factor


def _split(box: Box, side_px: int) -> Iterator[Box]:
    right, bottom = box.x + box.width, box.y + box.height
    for y in range(box.y, bottom, side_px):
        for x in range(box.x, right, side_px):
            yield Box(x, y, min(side_px, right - x), min(side_px, bottom - y))
