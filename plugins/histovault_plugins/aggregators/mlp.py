"""A small network on each patient's mean vector."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.attention import masked_mean, projection, quiet_head


class Mlp(nn.Module):
    """One hidden layer, by default of half the input's width."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden = settings["hidden"] or max(1, shape.width // 2)
        self.project = projection(shape.width, hidden, settings["dropout"])
        self.head = quiet_head(hidden, shape.outputs)

    def forward(self, bags: Bags) -> BagOutput:
        hidden = self.project(masked_mean(bags.features, bags.mask))
        return BagOutput(self.head(hidden), embedding=hidden)
