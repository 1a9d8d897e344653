"""New bags through all of a model's folds. One bag is in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from histovault.errors import InputError
from histovault.hardware import gpu_faults
from histovault.plugin.aggregator import BagOutput
from histovault.progress import progress
from histovault.training.bags import Tiles
from histovault.training.covariates import Covariate
from histovault.training.fold_model import FoldModel
from histovault.training.saved import Explanation
from histovault_stores.bag import Bag
from histovault_stores.feature_set import FeatureSet

PROGRESS_FROM_BAGS = 20


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The folds of one model."""

    models: Sequence[FoldModel]
    covariates: Mapping[str, Covariate]
    columns: Sequence[str]

    def score_stored(
        self, feature_set: FeatureSet, bags: Mapping[str, Sequence[str]], table: pd.DataFrame | None
    ) -> pd.DataFrame:
        """See `SavedModel.score`."""

        def read(slide: str) -> Tiles:
            spatial = self.models[0].design.spatial
            return Tiles.of(
                feature_set.read(slide), feature_set.record(slide).um_per_coordinate if spatial else None
            )

        return self._score(bags, read, table)

    def score_bags(
        self, bags: Mapping[Any, Sequence[Bag]], table: pd.DataFrame | None, um_per_coordinate: float | None
    ) -> pd.DataFrame:
        """See `SavedModel.score_bags`."""
        return self._score(bags, lambda bag: Tiles.of(bag, um_per_coordinate), table)

    def explain(self, bag: Bag, table: pd.DataFrame, um_per_coordinate: float | None) -> Explanation:
        """See `SavedModel.explain`."""
        tiles = self._checked("the bag", [Tiles.of(bag, um_per_coordinate)])
        scores, outputs = self._folds(
            tiles, {name: one.encode(table, 1) for name, one in self.covariates.items()}
        )
        first, attention, embedding = outputs[0], None, None
        if first is not None and first.tile_scores is not None:
            each = [_unit_range(out.tile_scores[0]) for out in outputs if out and out.tile_scores is not None]
            attention = _unit_range(torch.stack(each).mean(0)).squeeze(1).numpy()
        if first is not None and first.embedding is not None:
            embedding = first.embedding[0].float().cpu().numpy()
        judged = [
            _tile_probabilities(model, out, tiles) for model, out in zip(self.models, outputs, strict=True)
        ]
        probabilities = None if judged[0] is None else np.mean(np.array(judged), axis=0)
        return Explanation(
            dict(zip(self.columns, scores.mean(0).tolist(), strict=True)), attention, probabilities, embedding
        )

    def _score(
        self, bags: Mapping[Any, Sequence[Any]], read: Callable[[Any], Tiles], table: pd.DataFrame | None
    ) -> pd.DataFrame:
        table = None if table is None else table.reindex(list(bags))
        codes = {name: one.encode(table, len(bags)) for name, one in self.covariates.items()}
        scores = np.empty((len(bags), len(self.models), len(self.columns)))
        with (
            progress("Scoring", len(bags), "bags")
            if len(bags) >= PROGRESS_FROM_BAGS
            else nullcontext(int) as advance
        ):
            for row, (name, slides) in enumerate(bags.items()):
                tiles = self._checked(f"'{name}'", [read(slide) for slide in slides])
                scores[row], _ = self._folds(
                    tiles, {key: values[row : row + 1] for key, values in codes.items()}
                )
                advance()
        result: dict[str, np.ndarray] = {}
        for column, folds in zip(self.columns, scores.T, strict=True):
            result |= {column: folds.mean(0), f"{column}_spread": folds.std(0)}
        return pd.DataFrame(result, index=list(bags))

    def _checked(self, name: str, slides: Sequence[Tiles]) -> Tiles:
        design = self.models[0].design
        if not (slides := [slide for slide in slides if len(slide)]):
            raise InputError(f"There are no tiles in {name}, so it has no score. Leave it out.")
        tiles = Tiles.joined(slides)
        if design.spec.needs_coordinates and tiles.places is None:
            raise InputError(
                f"'{design.spec.name}' needs the tiles' coordinates in µm, and {name} has none. "
                "Import files that have coordinates, with --slide-mpp."
            )
        return tiles

    @gpu_faults()
    def _folds(
        self, tiles: Tiles, covariates: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, list[BagOutput | None]]:
        """(folds, outputs) scores, and each network's output."""
        mean = tiles.mean()[None]
        bag = Tiles(mean) if self.models[0].design.pooled else tiles
        outputs = [
            None if model.network is None else model.output([bag], covariates) for model in self.models
        ]
        scores = [
            model.scores(model.logits(mean, None if output is None else output.logits.float().cpu()))[0]
            for model, output in zip(self.models, outputs, strict=True)
        ]
        return np.stack(scores), outputs


def _unit_range(scores: Tensor) -> Tensor:
    """(tiles, heads) from 0 to 1. Tiles that do not differ all get 1."""
    scores = scores.float().cpu().reshape(len(scores), -1)
    low, high = scores.aminmax(dim=0)
    return torch.where(high > low, (scores - low) / (high - low), 1.0)


def _tile_probabilities(model: FoldModel, output: BagOutput | None, tiles: Tiles) -> np.ndarray | None:
    """Each tile as if it were the bag. The linear model's logit is the mean of these tiles' logits."""
    design, logits = model.design, model.bias.repeat(len(tiles), 1)
    if output is not None and output.tile_logits is not None and not design.pooled:
        logits += model.gains * output.tile_logits[0].float().cpu()
    elif not design.linear_share:
        return None
    if model.linear.any():
        blocks = torch.from_numpy(tiles.features).split(4096)
        logits += torch.cat(
            [model.scale_(block.to(torch.float32, copy=True)) @ model.linear for block in blocks]
        )
    risks = np.repeat([target.task == "survival" for target in design.targets], design.shape.heads)
    return np.where(risks, logits.sigmoid().numpy(), model.scores(logits))
