"""Tiny slides, and an encoder that needs no download."""

import struct
import zlib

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


def pyramid(pixels, factors, pad_px=1, fill=GLASS):
    """The levels of a scan, each padded to a multiple of `pad_px`."""
    levels = (np.asarray(Image.fromarray(pixels).reduce(factor)) for factor in factors)
    return [
        np.pad(level, [*((0, -side % pad_px) for side in level.shape[:2]), (0, 0)], constant_values=fill)
        for level in levels
    ]


def write_dicom(path, pixels, mpp=0.5, tile=64, extra=()):
    """One uncompressed level of a DICOM series. `extra` are more (group, element, type, value)."""

    def encoded(elements):
        content = b""
        for group, number, kind, value in sorted(elements):
            if kind == "SQ":
                inner = encoded(value)
                value = struct.pack("<HHI", 0xFFFE, 0xE000, len(inner)) + inner
            elif kind in ("US", "UL"):
                value = value.to_bytes(2 if kind == "US" else 4, "little")
            elif kind != "OB":
                value = value.encode().ljust(len(value) + len(value) % 2, b"\0" if kind == "UI" else b" ")
            head = "<HH2sxxI" if kind in ("SQ", "OB") else "<HH2sH"
            content += struct.pack(head, group, number, kind.encode(), len(value)) + value
        return content

    (whole,) = pyramid(pixels, [1], tile)
    frames = (
        whole.reshape(-1, tile, whole.shape[1] // tile, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)
    )
    storage, instance = "1.2.840.10008.5.1.4.1.1.77.1.6", f"2.25.{zlib.crc32(path.name.encode())}"
    meta = encoded(
        [
            (2, 1, "OB", b"\0\1"),
            (2, 2, "UI", storage),
            (2, 3, "UI", instance),
            (2, 16, "UI", "1.2.840.10008.1.2.1"),
        ]
    )
    spacing = [(0x28, 0x9110, "SQ", [(0x28, 0x30, "DS", f"{mpp / 1000:f}\\{mpp / 1000:f}")])]
    counts = {2: 3, 6: 0, 0x10: tile, 0x11: tile, 0x100: 8, 0x101: 8, 0x102: 7, 0x103: 0}
    body = [
        *[
            (8, 8, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
            (8, 0x16, "UI", storage),
            (8, 0x18, "UI", instance),
        ],
        *[(0x20, 0xE, "UI", "2.25.1"), (0x20, 0x9311, "CS", "TILED_FULL")],
        *[(0x28, 4, "CS", "RGB"), (0x28, 8, "IS", str(len(frames)))],
        *((0x28, number, "US", count) for number, count in counts.items()),
        *[
            (0x48, 6, "UL", pixels.shape[1]),
            (0x48, 7, "UL", pixels.shape[0]),
            (0x5200, 0x9229, "SQ", spacing),
        ],
        *[(0x7FE0, 0x10, "OB", frames.tobytes()), *extra],
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(128) + b"DICM" + encoded([(2, 0, "UL", len(meta))]) + meta + encoded(body))
    return path.parent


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
