"""CHIEF (Wang et al. 2024): gated attention with a text branch, an instance branch and a slide branch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from histovault.plugin import BagOutput, Bags, InputError, ModelShape
from histovault_plugins.aggregators.attention import GatedAttention, attention_pool, extreme_tiles, projection
from histovault_plugins.aggregators.chief_contrast import MemoryBanks
from histovault_plugins.aggregators.chief_organs import ORGANS, OrganText, organ_key
from histovault_plugins.aggregators.label_loss import label_loss

PUBLISHED_LAYERS = {
    "attention_net.0": "project.0",
    "attention_net.3.attention_c": "attention.score",
    "classifiers": "head",
    "text_to_vision.0": "text.project.0",
    "att_head.fc1": "instance.0",
    "att_head.fc2": "instance.2",
}


class Chief(nn.Module):
    """Its slide embedding is the attention-weighted mean of the input features."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden, narrow, dropout = settings["hidden"], settings["attention_hidden"], settings["dropout"]
        if settings["temperature"] <= 0:
            raise InputError("The setting 'temperature' of 'chief' must be above 0. Give a value like 0.1.")
        self.settings = dict(settings)
        self.project = projection(shape.width, hidden, dropout)
        self.attention = GatedAttention(hidden, narrow, 1, dropout)
        self.text = OrganText(shape.covariates.get("organ", ()), settings)
        self.instance = nn.Sequential(nn.Linear(hidden, narrow), nn.ReLU(), nn.Linear(narrow, 1))
        self.memory = MemoryBanks(settings["memory"], settings["temperature"])
        self.head = nn.Linear(hidden, shape.outputs)

    def forward(self, bags: Bags) -> BagOutput:
        tiles = self.project(bags.features)
        scores = self.attention(tiles)
        pooled = attention_pool(tiles, scores, bags.mask, bags.tile_weights)[:, 0]
        text = self.text(bags.covariates["organ"]) if self.text.organs else torch.zeros_like(pooled)
        logits, extras = self.head(pooled + text), {"tiles": tiles, "pooled": pooled}
        if self.training:
            return BagOutput(logits, tile_scores=scores[..., 0], extras=extras)
        return BagOutput(
            logits,
            tile_scores=scores[..., 0],
            tile_logits=self.head(tiles) + functional.linear(text, self.head.weight)[:, None],
            embedding=attention_pool(bags.features, scores, bags.mask)[:, 0],
        )

    def auxiliary_loss(self, bags: Bags, output: BagOutput, labels: Tensor) -> Tensor:
        """The instance branch, for which the most attended tiles are 1 and the least 0, and the contrast."""
        assert output.tile_scores is not None
        highest, lowest, filled = extreme_tiles(
            output.extras["tiles"], output.tile_scores, bags.mask, self.settings["instance_tiles"]
        )
        sides = self.instance(torch.stack([highest, lowest], 2))[..., 0]
        instance = label_loss(sides, labels.new_tensor([1, 0]), filled[..., None].float())
        organs = bags.covariates.get("organ", torch.zeros(len(labels), device=labels.device))
        contrast = self.memory.contrast(output.extras["pooled"], labels, organs)
        return self.settings["instance_weight"] * instance + self.settings["contrast_weight"] * contrast


def read_checkpoint(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give the tensors of one of the authors' checkpoints their names in `Chief`."""
    gates = [f"attention_net.3.attention_{branch}.0" for branch in "ab"]
    state = {}
    for part in ("weight", "bias"):
        for layer in ("attention_net.0", *gates, "attention_net.3.attention_c"):
            if f"{layer}.{part}" not in published:
                raise InputError(
                    f"The file has no tensor '{layer}.{part}', so it is not a CHIEF checkpoint. "
                    "Give a file such as CHIEF_pretraining.pth."
                )
        state[f"attention.gates.{part}"] = torch.cat([published[f"{gate}.{part}"] for gate in gates])
        for theirs, ours in PUBLISHED_LAYERS.items():
            if f"{theirs}.{part}" in published:
                state[f"{ours}.{part}"] = published[f"{theirs}.{part}"]
    for organ, vector in zip(ORGANS, published.get("organ_embedding", ()), strict=False):
        state[f"text.{organ_key(organ)}"] = vector
    return state
