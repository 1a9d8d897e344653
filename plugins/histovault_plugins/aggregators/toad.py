"""TOAD (Lu et al. 2021): attention pooling for each target, with the patient's sex as an input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.attention import GatedAttention, attention_pool, projection


class Toad(nn.Module):
    """The paper's two targets are the origin, and primary or metastatic. Any targets will do."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden, dropout = settings["hidden"], settings["dropout"]
        heads = shape.heads or (shape.outputs,)
        self.sexes = len(shape.covariates.get("sex", ()))
        self.target_of_output = [target for target, outputs in enumerate(heads) for _ in range(outputs)]
        self.project = nn.Sequential(
            projection(shape.width, hidden, dropout), projection(hidden, hidden, dropout)
        )
        self.attention = GatedAttention(hidden, settings["attention_hidden"], len(heads), dropout)
        self.head = nn.ModuleList(nn.Linear(hidden + self.sexes, outputs) for outputs in heads)

    def forward(self, bags: Bags) -> BagOutput:
        tiles = self.project(bags.features)
        scores = self.attention(tiles)
        pooled = inputs = attention_pool(tiles, scores, bags.mask, bags.tile_weights)
        if self.sexes:
            # A missing value, -1, lands in the column that is cut off.
            sex = functional.one_hot(bags.covariates["sex"] + 1, self.sexes + 1)[:, None, 1:]
            inputs = torch.cat([pooled, sex.expand(-1, len(self.head), -1)], -1)
        logits = torch.cat([head(inputs[:, target]) for target, head in enumerate(self.head)], 1)
        return BagOutput(logits, tile_scores=scores[..., self.target_of_output], embedding=pooled.flatten(1))
