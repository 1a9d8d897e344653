"""Clustering-constrained attention (Lu et al. 2021)."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.attention import (
    GatedAttention,
    attention_pool,
    extreme_tiles,
    projection,
    quiet_head,
)


class Clam(nn.Module):
    """Gated attention, single or for each class, and a classifier of tiles for each class.

    A binary target has one output and two classes: the output is the difference of their logits.
    """

    signs: Tensor

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden, self.settings = settings["hidden"], dict(settings)
        self.register_buffer("signs", _class_signs(shape.heads or (shape.outputs,)), persistent=False)
        classes = len(self.signs)
        self.project = projection(shape.width, hidden, settings["dropout"])
        self.attention = GatedAttention(hidden, settings["attention_hidden"])
        self.head = nn.ModuleDict(
            {"bag": quiet_head(hidden, classes), "instance": nn.Linear(hidden, classes)}
        )
        if settings["per_class"]:
            # Its scores belong to the task, so fine-tuning must not carry them over.
            self.attention.score = nn.Identity()  # type: ignore[assignment]
            self.head["attention"] = nn.Linear(settings["attention_hidden"], classes)

    def forward(self, bags: Bags) -> BagOutput:
        tiles = self.project(bags.features)
        scores = self.attention(tiles)
        if self.settings["per_class"]:
            scores = self.head["attention"](scores)
        pooled = attention_pool(tiles, scores, bags.mask, bags.tile_weights)
        judge = cast(nn.Linear, self.head["bag"])
        logits = ((pooled * judge.weight).sum(2) + judge.bias) @ self.signs
        return BagOutput(
            logits,
            tile_scores=scores @ self.signs.clamp(min=0) if self.settings["per_class"] else scores[..., 0],
            tile_logits=None if self.training else judge(tiles) @ self.signs,
            embedding=pooled.mean(1),
            extras={"tiles": tiles, "scores": scores},
        )

    def auxiliary_loss(self, bags: Bags, output: BagOutput, labels: Tensor) -> Tensor:
        """The classifier of a bag's own class is to tell its most attended tiles from its least attended."""
        tiles, scores = output.extras["tiles"], output.extras["scores"]
        own_class = ((2 * labels - 1).nan_to_num() @ self.signs.T > 0).float()
        judged = self.head["instance"](tiles)
        total, count = labels.new_zeros(()), labels.new_zeros(())
        for branch in range(scores.shape[2]):
            classes = slice(branch, branch + 1) if self.settings["per_class"] else slice(None)
            highest, lowest, filled = extreme_tiles(
                judged[..., classes], scores[..., branch], bags.mask, self.settings["instance_tiles"]
            )
            weights = filled[..., None] * own_class[:, None, classes]
            losses = functional.softplus(-highest.float()) + functional.softplus(lowest.float())
            total, count = total + (weights * losses).sum(), count + 2 * weights.sum()
        return self.settings["instance_weight"] * total / count.clamp(min=1)


def _class_signs(heads: tuple[int, ...]) -> Tensor:
    """(classes, outputs): how each class's logit enters each output."""
    return torch.block_diag(
        *(torch.tensor([[-1.0], [1.0]]) if size == 1 else torch.eye(size) for size in heads)
    )
