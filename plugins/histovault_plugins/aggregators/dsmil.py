"""Dual-stream multiple instance learning (Li et al. 2021)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.label_loss import label_loss


class Dsmil(nn.Module):
    """One stream finds each output's critical tile; the other attends to the tiles that resemble it."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden = settings["hidden"]
        self.critical_weight = settings["critical_weight"]
        self.query = nn.Sequential(
            nn.Linear(shape.width, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.Tanh()
        )
        self.dropout = nn.Dropout(settings["dropout"])
        self.head = nn.ModuleDict(
            {
                "tile": nn.Linear(shape.width, shape.outputs),
                "bag": nn.Linear(shape.outputs * shape.width, shape.outputs),
            }
        )

    def forward(self, bags: Bags) -> BagOutput:
        padding = ~bags.mask[..., None]
        tile_logits = self.head["tile"](bags.features).float()
        critical_logits, critical = tile_logits.masked_fill(padding, -torch.inf).max(1)
        queries = self.query(bags.features)
        critical_queries = queries.take_along_dim(critical[..., None], 1)
        similarity = (queries @ critical_queries.mT).float() / queries.shape[-1] ** 0.5
        attention = similarity.masked_fill(padding, -torch.inf).softmax(1)
        pooled = (attention.mT @ bags.features).flatten(1)
        return BagOutput(
            torch.lerp(self.head["bag"](self.dropout(pooled)).float(), critical_logits, self.critical_weight),
            tile_scores=attention,
            tile_logits=tile_logits,
            embedding=pooled,
            extras={"critical_logits": critical_logits},
        )

    def auxiliary_loss(self, bags: Bags, output: BagOutput, labels: Tensor) -> Tensor:
        """The critical tile has to carry the label by itself."""
        return self.critical_weight * label_loss(output.extras["critical_logits"], labels)
