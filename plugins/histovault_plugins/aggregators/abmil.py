"""Attention-based multiple instance learning (Ilse et al. 2018)."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.attention import GatedAttention, attention_pool, projection, quiet_head


class Abmil(nn.Module):
    """Gated attention pooling and a linear head, which can therefore judge single tiles too."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.project = projection(shape.width, settings["hidden"], settings["dropout"])
        self.attention = GatedAttention(settings["hidden"], settings["attention_hidden"])
        self.head = quiet_head(settings["hidden"], shape.outputs)

    def forward(self, bags: Bags) -> BagOutput:
        tiles = self.project(bags.features)
        scores = self.attention(tiles)
        pooled = attention_pool(tiles, scores, bags.mask, bags.tile_weights)[:, 0]
        tile_logits = None if self.training else self.head(tiles)
        return BagOutput(self.head(pooled), scores[..., 0], tile_logits, pooled)
