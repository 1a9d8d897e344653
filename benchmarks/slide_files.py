"""Slides for timing, made of real colorectal tiles (Kather et al. 2016, CC-BY)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from harness import DATA

SOURCE_UM = 150 * 0.495
GLASS = 243
CODECS = {
    "JPEG": {"compression": "jpeg", "compressionargs": {"level": 70}},
    "RGB JPEG": {
        "compression": "jpeg",
        "compressionargs": {"level": 70, "outcolorspace": "rgb"},
        "subsampling": (1, 1),
    },
    "JPEG 2000": {
        "compression": 33005,
        "compressionargs": {"codecformat": "j2k", "level": 36, "reversible": False},
    },
    "deflate": {"compression": "zlib"},
}


@dataclass(frozen=True)
class Scan:
    """How a slide is stored."""

    mpp: float
    stored_px: int
    codec: str

    def __str__(self) -> str:
        return f"{self.mpp} mpp, {self.codec} tiles of {self.stored_px}"

    def write(self, path: Path, side_um: float, seed: int = 0) -> Path:
        """A disc of tissue on glass, as an Aperio pyramid."""
        picture = mosaic(self.mpp, side_um, seed)
        with tifffile.TiffWriter(path, bigtiff=True) as tiff:
            for factor in (1, 4, 16):
                tiff.write(np.asarray(picture.reduce(factor)), **self._layout(), **CODECS[self.codec])
        return path

    def write_huge(self, path: Path, side_px: int) -> Path:
        """All tissue, and no pyramid: the worst case for memory. A few encoded tiles are repeated."""
        source, side = np.asarray(mosaic(self.mpp, 2000, 0)), self.stored_px
        middle = len(source) // 2
        corners = product(range(middle - 4 * side, middle + 4 * side, side), repeat=2)
        encoded = [
            imagecodecs.jpeg8_encode(source[y : y + side, x : x + side].copy(), 70) for y, x in corners
        ]

        def tiles() -> Iterator[bytes]:
            count = (-(-side_px // side)) ** 2
            yield from (encoded[pick] for pick in np.random.default_rng(0).integers(len(encoded), size=count))

        shape = (side_px, side_px, 3)
        tifffile.imwrite(
            path, tiles(), shape=shape, dtype="u1", bigtiff=True, compression="jpeg", **self._layout()
        )
        return path

    def _layout(self) -> dict[str, object]:
        description = f"Aperio Image Library\n|AppMag = {round(10 / self.mpp)}|MPP = {self.mpp}"
        return {
            "tile": (self.stored_px,) * 2,
            "photometric": "rgb",
            "metadata": None,
            "description": description,
        }


def mosaic(mpp: float, side_um: float, seed: int) -> Image.Image:
    """Tiles of every class but the empty one, at random, inside a circle."""
    random, cell_px, cells = np.random.default_rng(seed), round(SOURCE_UM / mpp), round(side_um / SOURCE_UM)
    files = [file for file in sorted((DATA / "tiles").glob("*/*.png")) if file.parent.name != "empty"]
    tiles = [
        Image.open(file).convert("RGB").resize((cell_px, cell_px), Image.Resampling.BICUBIC) for file in files
    ]
    picture = Image.new("RGB", (cells * cell_px,) * 2, (GLASS,) * 3)
    for row, column in product(range(cells), repeat=2):
        if np.hypot(row + 0.5 - cells / 2, column + 0.5 - cells / 2) < 0.47 * cells:
            tile = tiles[random.integers(len(tiles))].rotate(90 * random.integers(4))
            picture.paste(tile, (column * cell_px, row * cell_px))
    return picture
