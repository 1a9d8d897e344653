"""On real tissue and a real encoder, a model that knows only each slide's label looks at the tumour."""

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from histovault_stores.bag import Bag
from support.slides import write_svs

CELL_PX, PATIENTS = 150, 120


def test_attention_falls_on_the_tumour(data, project, tmp_path):
    random = np.random.default_rng(0)
    kinds = {"tumor": True, "stroma": False, "mucosa": False, "lympho": False}
    files = [file for kind in kinds for file in sorted((data / "tiles" / kind).iterdir())]
    for name, half in (("known", files[::2]), ("new", files[1::2])):
        rows = np.array([np.asarray(Image.open(file)) for file in half]).reshape(4, 10, CELL_PX, CELL_PX, 3)
        write_svs(tmp_path / f"{name}.svs", np.vstack([np.hstack(row) for row in rows]), mpp=0.495)
    tiling = {"mpp": 0.495, "tile_px": CELL_PX, "min_tissue": 0}
    project.embed(tmp_path / "known.svs", encoder="resnet50", features="f", workers=0, **tiling)

    # Training bags are drawn from the one embedded slide, whose first row is tumour.
    features = project.features("f")
    known = features.read("known")
    tumour, benign = known.features[known.y == 0], known.features[known.y > 0]
    cohort = pd.DataFrame(
        {"slide": [f"s{number}" for number in range(PATIENTS)], "tumour": np.arange(PATIENTS) % 2}
    )
    for row in cohort.itertuples():
        parts = random.choice(tumour, 5 * row.tumour), random.choice(benign, 16 - 5 * row.tumour)
        features.write(row.slide, Bag(np.concatenate(parts)))
    project.train(cohort, features="f", target="tumour", aggregator="clam", audit=False)

    tiles = project.heatmap("tumour", tmp_path / "new.svs", workers=0).tiles
    area = roc_auc_score(tiles["y"] == 0, tiles["attention"])
    print(f"Tile AUROC of attention: {area:.3f} on {len(tiles)} new tiles")
    assert len(tiles) == 40 and area >= 0.9
