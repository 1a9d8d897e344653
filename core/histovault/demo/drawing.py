"""Draws a cohort of H&E-like slides from two sites that stain differently."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFilter

from histovault.hardware import core_count

PATIENTS = 80
SIDE_PX = 1024
MPP = 0.5
GLASS = 244
# How much red, green and blue light haematoxylin and eosin take, at each site.
STAINS = {
    "north": ((1.5, 2.1, 0.8), (0.12, 1.15, 0.45)),
    "south": ((1.1, 1.9, 1.0), (0.08, 1.5, 0.95)),
}
MARKER_RATE = {"north": 0.15, "south": 0.85}


def draw_cohort(folder: Path) -> Path:
    """Write the slides that are not there yet, and return the table of their labels.

    `tumour` is a nest of large, crowded nuclei. `marker` is not in the tissue at all: it is only more
    common at one site.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rows, slides = ["slide,patient,site,tumour,marker"], []
    for number in range(PATIENTS):
        site, tumour, rank = list(STAINS)[number % 2], number // 2 % 2, number // 4
        marker = int(rank < MARKER_RATE[site] * PATIENTS / 4)
        rows.append(f"S{number:02},P{number:02},{site},{tumour},{marker}")
        slides.append((folder / f"S{number:02}.svs", number, site, bool(tumour)))
    with ThreadPoolExecutor(core_count()) as threads:
        missing = [slide for slide in slides if not slide[0].exists()]
        list(threads.map(lambda slide: _write(slide[0], _draw(*slide[1:])), missing))
    table = folder.parent / "cohort.csv"
    table.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return table


def _draw(seed: int, site: str, tumour: bool) -> Image.Image:
    random = np.random.default_rng(seed)

    def clouds(across: int, down: int) -> Image.Image:
        coarse = Image.fromarray(random.integers(0, 256, (down, across), np.uint8))
        return coarse.resize((SIDE_PX, SIDE_PX), Image.Resampling.BICUBIC)

    fibres = clouds(40, 220).transpose(Image.Transpose(random.choice([0, 2])))
    eosin = Image.blend(fibres, clouds(9, 9), 0.4).point(lambda value: 40 + value // 2)
    haematoxylin = clouds(200, 200).point(lambda value: 8 + value // 12)
    pen = ImageDraw.Draw(haematoxylin)

    def nuclei(centres: np.ndarray, radii_px: tuple[float, float]) -> None:
        radii = random.uniform(*radii_px, centres.shape)
        for box, density in zip(
            np.hstack([centres - radii, centres + radii]).tolist(),
            random.integers(120, 220, len(centres)).tolist(),
            strict=True,
        ):
            pen.ellipse(box, fill=density)

    nuclei(random.uniform(0, SIDE_PX, (random.integers(600, 900), 2)), (3, 7))
    if tumour:
        angle, distance = random.uniform(0, 2 * np.pi, 420), 260 * np.sqrt(random.random(420))
        nest = random.uniform(400, 624, 2) + distance[:, None] * np.stack(
            [np.cos(angle), np.sin(angle)], axis=1
        )
        nuclei(nest, (7, 15))

    angles = np.linspace(0, 2 * np.pi, 90)
    reach = 440 + sum(random.uniform(8, 22) * np.sin(k * angles + random.uniform(0, 6)) for k in (2, 3, 5))
    outline = Image.new("L", (SIDE_PX, SIDE_PX))
    ImageDraw.Draw(outline).polygon(
        (SIDE_PX / 2 + reach * np.stack([np.cos(angles), np.sin(angles)])).T.ravel().tolist(), 255
    )

    # Beer–Lambert, as a table over the two amounts of stain.
    amounts = np.indices((256, 256)).reshape(2, -1).T / 255 * random.uniform(0.9, 1.1)
    colours = (GLASS * np.exp(-amounts @ np.array(STAINS[site]))).astype(np.uint8)
    blurred = np.asarray(haematoxylin.filter(ImageFilter.BoxBlur(1)), np.uint16)
    return Image.fromarray(
        colours.take((blurred * 256 + np.asarray(eosin)) * (np.asarray(outline) > 0), axis=0)
    )


def _write(path: Path, picture: Image.Image) -> None:
    unfinished = path.with_suffix(".part")
    with tifffile.TiffWriter(unfinished) as tiff:
        for factor in (1, 4):
            tiff.write(
                np.asarray(picture.reduce(factor)),
                tile=(256, 256),
                compression="jpeg",
                photometric="rgb",
                metadata=None,
                description=f"Aperio Image Library\nDrawn by histovault|AppMag = 20|MPP = {MPP}",
            )
    unfinished.replace(path)
