"""Tiny slides, and an encoder that needs no download."""

import numpy as np
import tifffile
from PIL import Image

from histovault.plugin import EncoderSpec, Preprocessing

GLASS = 243
PLAIN = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), input_px=32)


def tissue(height=1024, width=1024, seed=0, colour=(200, 120, 180)):
    """Mottled pink all over."""
    random = np.random.default_rng(seed)
    coarse = (np.array(colour) * random.uniform(0.65, 1.1, (height // 12 + 1, width // 12 + 1, 1))).clip(
        0, 255
    )
    return np.array(
        Image.fromarray(coarse.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    )


def on_glass(pixels, margin=256):
    return np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), constant_values=GLASS)


def write_svs(path, pixels=None, mpp=0.5, power=None, tile=240, factors=(1, 4), **options):
    """An Aperio pyramid. By default it is 16 tiles of tissue."""
    pixels = tissue() if pixels is None else pixels
    facts = "".join(f"|{key} = {value}" for key, value in (("AppMag", power), ("MPP", mpp)) if value)
    options = {"compression": "jpeg", "photometric": "rgb", **options}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for factor in factors:
            level = np.asarray(Image.fromarray(pixels).reduce(factor))
            tiff.write(
                level,
                tile=(tile, tile),
                metadata=None,
                description=f"Aperio Image Library\n{facts}",
                **options,
            )
    return path


def spoil_stored_tiles(path, numbers, page=0):
    """Overwrite the middle of some stored tiles, leaving their headers whole."""
    with tifffile.TiffFile(path) as tiff:
        offsets, sizes = tiff.pages[page].dataoffsets, tiff.pages[page].databytecounts
    with path.open("r+b") as file:
        for number in numbers:
            file.seek(offsets[number] + sizes[number] // 2)
            file.write(b"\xff\xd9" + bytes(sizes[number] // 4))


def toy_encoder(name="toy", seed=0, after=None, **facts):
    """Eight numbers from a fixed random convolution. `after(pixels, vectors)` may change them."""

    def build(request):
        import torch

        class Toy(torch.nn.Module):
            def __init__(self):
                super().__init__()
                weight = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(seed)) / 7
                self.weight = torch.nn.Parameter(weight)

            def forward(self, pixels):
                vectors = torch.nn.functional.conv2d(pixels, self.weight, stride=4).abs().mean((2, 3))
                return after(pixels, vectors) if after else vectors

        return Toy()

    return EncoderSpec(**{"name": name, "build": build, "preprocessing": PLAIN, "width": 8, **facts})


TOY = toy_encoder()
