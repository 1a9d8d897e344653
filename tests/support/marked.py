"""Tiny slides with a mark that a toy encoder sees, and stored bags with a planted signal."""

import numpy as np
import pandas as pd
import tifffile

from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe
from support.slides import tissue, toy_encoder, write_svs

TILE_PX = 64
ENCODER = toy_encoder("toy64", tile_px=TILE_PX, licence="CC-BY-4.0")
SCN = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection sizeX="{0}" sizeY="{0}"><image>
<pixels><dimension sizeX="{1}" sizeY="{2}" r="0" ifd="0"/></pixels>
<view sizeX="{3}" sizeY="{4}" offsetX="{5}" offsetY="{6}"/>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="test" version="1"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings>
</scanSettings></image></collection></scn>"""


def marked(height=320, width=320, mark=None, seed=0):
    """Pink tissue, with a purple square of 2 × 2 tiles whose top left corner is `mark` (x, y)."""
    pixels = tissue(height, width, seed)
    if mark:
        x, y = mark
        part = pixels[y : y + 2 * TILE_PX, x : x + 2 * TILE_PX]
        part[:] = tissue(*part.shape[:2], seed, colour=(110, 50, 170))
    return pixels


def write_scn(path, pixels, origin_px):
    """A Leica slide at 0.5 mpp, whose scanned area starts at `origin_px`."""
    height, width, _ = pixels.shape
    nanometres = [500 * value for value in (width, height, *origin_px)]
    description = SCN.format(500 * 2048, width, height, *nanometres)
    options = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER", "metadata": None}
    tifffile.imwrite(
        path, pixels, bigtiff=True, tile=(128, 128), photometric="rgb", description=description, **options
    )
    return path


def marked_cohort(folder, patients=40):
    """Every other patient has the mark. The first two have a second slide, without it."""
    random, rows = np.random.default_rng(0), []
    for number in range(patients):
        for section in (1, 2) if number < 2 else (1,):
            mark = tuple(TILE_PX * random.integers(0, 4, 2)) if number % 2 and section == 1 else None
            slide = f"{number:03}.{section}"
            write_svs(folder / f"{slide}.svs", marked(mark=mark, seed=10 * number + section))
            rows.append((slide, f"{number:03}", "AB"[number // 2 % 2], number % 2))
    return pd.DataFrame(rows, columns=["slide", "patient", "site", "mark"])


def stored_cohort(project, patients=120, features="f", prefix="p"):
    """Bags of 4 × 6 that show `y` clearly, and the site, with which `marker` goes."""
    random = np.random.default_rng([patients, *prefix.encode()])
    feature_set = project.store.create(features, Recipe(width=6, encoder="planted"))
    table = pd.DataFrame({"patient": [f"{prefix}{number:03}" for number in range(patients)]})
    table = table.assign(slide=table["patient"], y=table.index % 2, site=table.index // 2 % 2)
    table["marker"] = (random.random(patients) < 0.1 + 0.8 * table["site"]).astype(int)
    for row in table.itertuples():
        signal = np.array([3.0 * row.y, 3.0 * row.site, 0, 0, 0, 0])
        feature_set.write(row.slide, Bag(random.normal(signal, 1, (4, 6)).astype(np.float16)))
    return table.assign(site=table["site"].map({0: "A", 1: "B"}))
