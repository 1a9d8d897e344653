"""What `mlflow.pyfunc.load_model` calls. A saved model names this module, and holds no code or pickle."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histovault.errors import InputError, RegistryError, listing
from histovault.plugin.catalogue import Catalogue
from histovault.training.saved import SavedModel
from histovault_registry.version import CHANGED_WEIGHTS
from histovault_registry.weights import DIGEST_FILE, folder_digest
from histovault_stores.bag import Bag
from histovault_stores.feature_set import FeatureSet


class FoldEnsemble:
    """A registered version behind MLflow's `predict`."""

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Each bag's scores and their spread, under the names of the out-of-fold predictions.

        Args:
            model_input: A feature set, whose recipe is checked. Or bare features, whose recipe cannot be:
                one array of (tiles, width), a list or dict of them, or a table with a row for each tile.
                A table's `slide` column parts the bags; `x_um`, `y_um` and covariates are taken if present.
            params: None are taken.
        """
        if isinstance(model_input, FeatureSet):
            slides = [slide for slide, _ in model_input.with_tiles()]
            return self.saved.score(model_input, {slide: [slide] for slide in slides}, None)
        if isinstance(model_input, pd.DataFrame):
            return self._score_table(model_input)
        if isinstance(model_input, Mapping):
            arrays = dict(model_input)
        else:
            several = len(model_input) > 0 and np.ndim(model_input[0]) == 2
            arrays = dict(enumerate(model_input if several else [model_input]))
        return self.saved.score_bags({name: [self._bag(tiles)] for name, tiles in arrays.items()}, None)

    def _score_table(self, table: pd.DataFrame) -> pd.DataFrame:
        covariates = [name for name in self.saved.covariate_columns if name in table]
        groups = table.groupby(table.get("slide", np.zeros(len(table), int)), sort=False, dropna=False)
        bags = {
            name: [
                self._bag(
                    rows.drop(columns=["slide", "x_um", "y_um", *covariates], errors="ignore"),
                    [rows[axis].to_numpy(float) for axis in ("x_um", "y_um") if axis in rows],
                )
            ]
            for name, rows in groups
        }
        return self.saved.score_bags(bags, groups[covariates].first() if covariates else None, 1.0)

    def _bag(self, tiles: Any, coordinates_um: Sequence[np.ndarray] = ()) -> Bag:
        features, width = np.asarray(tiles, np.float32), self.saved.recipe.width
        if features.ndim != 2 or features.shape[1] != width or not len(features):
            raise InputError(f"A bag has the shape ({listing(features.shape)}). Give (tiles, {width}).")
        if not np.isfinite(features).all():
            raise InputError("A bag holds NaN or infinite values. Leave out those tiles.")
        return Bag(features, *coordinates_um)


def _load_pyfunc(data_path: str) -> FoldEnsemble:
    folder = Path(data_path)
    if folder_digest(folder) != (folder.parent / DIGEST_FILE).read_text(encoding="ascii"):
        raise RegistryError(f"The model in {folder.parent} cannot be used. {CHANGED_WEIGHTS}")
    return FoldEnsemble(SavedModel.load(folder, Catalogue()))
