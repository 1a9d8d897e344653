"""A linear model on single tiles, averaged over the patient, after PC-CHiP (Fu et al. 2020)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.label_loss import label_loss


class Tilewise(nn.Module):
    """Each tile is taught its patient's label, and the patient's logit is the mean of the tiles'."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.tile_weight = settings["tile_weight"]
        self.head = nn.Linear(shape.width, shape.outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, bags: Bags) -> BagOutput:
        tile_logits = self.head(bags.features).float()
        logits = (tile_logits * _shares(bags)).sum(1)
        return BagOutput(logits, tile_scores=tile_logits, tile_logits=tile_logits)

    def auxiliary_loss(self, bags: Bags, output: BagOutput, labels: Tensor) -> Tensor:
        """The loss on tiles, in which a patient counts once however many tiles it has."""
        assert output.tile_logits is not None
        return self.tile_weight * label_loss(output.tile_logits, labels[:, None], _shares(bags))


def _shares(bags: Bags) -> Tensor:
    return (bags.mask / bags.mask.sum(1, keepdim=True))[..., None]
