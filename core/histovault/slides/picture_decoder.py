"""Plain pictures, such as PNG and JPEG, which are read whole."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from histovault.errors import InputError
from histovault.slides.pixels import WHITE, Box, Header, Level, Read

MOST_PIXELS = 175_000_000


class PictureDecoder:
    """A picture's dots per inch describe a printer, so it never has a pixel size."""

    name = "pillow"
    header = Header()

    def __init__(self, path: Path) -> None:
        too_large = InputError(
            f"A plain picture may have {MOST_PIXELS:,} pixels. Convert this one to a tiled TIFF, "
            "for instance with `vips tiffsave --tile --pyramid`."
        )
        try:
            opened = Image.open(path)
        except Image.DecompressionBombError:
            raise too_large from None
        with opened:
            if opened.width * opened.height > MOST_PIXELS:
                raise too_large
            if opened.mode.startswith(("I", "F")):
                raise InputError("The picture has more than 8 bits of grey. Save it as 8-bit RGB.")
            self._picture = Image.new("RGB", opened.size, WHITE)
            coloured = opened.convert("RGBA")
        self._picture.paste(coloured, mask=coloured)
        self.levels = [Level(*self._picture.size, downsample=1.0)]

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        return self._read

    def close(self) -> None:
        self._picture.close()

    def _read(self, box: Box) -> np.ndarray:
        canvas = Image.new("RGB", (box.width, box.height), WHITE)
        canvas.paste(self._picture, (-box.x, -box.y))
        return np.array(canvas)
