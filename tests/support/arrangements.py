"""Slides whose label lies only in how their tiles are arranged."""

import numpy as np
import pandas as pd

from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.recipe import Recipe


def arranged_cohort(project, patients, side=8, width=8, name="arranged"):
    """Half of every slide's tiles are of one kind: in one band if it is positive, else scattered."""
    random = np.random.default_rng(0)
    tiles = project.store.create(name, Recipe(encoder="toy", width=width, tile_um=128, stride_um=128))
    rows, columns = np.indices((side, side)).reshape(2, -1)
    for number in range(patients):
        band = ((rows, columns)[random.integers(2)] + random.integers(side)) % side < side // 2
        features = random.normal(size=(side * side, width)) / 2
        features[:, : width // 2] += (band if number % 2 else random.permutation(band))[:, None] * 2
        # Stored in no order, so that only the coordinates tell.
        order = random.permutation(side * side)
        bag = Bag(features[order].astype(np.float16), columns[order] * 256, rows[order] * 256)
        tiles.write(f"s{number}", bag, SlideRecord(mpp=0.5))
    return pd.DataFrame({"slide": [f"s{n}" for n in range(patients)], "banded": np.arange(patients) % 2})
