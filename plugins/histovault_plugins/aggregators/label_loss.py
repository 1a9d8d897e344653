"""The loss that several aggregators put on single tiles."""

from torch import Tensor
from torch.nn import functional


def label_loss(logits: Tensor, labels: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """The weighted mean cross-entropy over the labels that are known, and zero where none is."""
    labels = labels.expand_as(logits)
    weights = ~labels.isnan() * weights
    total = functional.binary_cross_entropy_with_logits(
        logits.float(), labels.nan_to_num(), weights, reduction="sum"
    )
    return total / weights.sum().clamp(min=1)
