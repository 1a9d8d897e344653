"""Starting from a registered model or a published checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from histovault.errors import InputError
from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.tensors import read_tensors
from histovault.training.saved import SavedModel

HEAD = "head."


@dataclass(frozen=True, eq=False)
class Start:
    """Pretrained weights, with the scaling of their inputs and whom they have seen, where that is known."""

    name: str
    state: Mapping[str, Tensor]
    centre: Tensor
    scales: Tensor
    settings: Mapping[str, Any] = field(default_factory=dict)
    patients: frozenset[str] = frozenset()
    slides: frozenset[str] = frozenset()

    @property
    def digest(self) -> str:
        """A hash of the weights."""
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.state.items()}
        return xxhash.xxh3_128_hexdigest(safetensors.torch.save(tensors))


def from_checkpoint(path: Path, spec: AggregatorSpec, width: int) -> Start:
    """A published checkpoint, which takes the features as they are."""
    state = read_tensors(path)
    state = spec.read_checkpoint(state) if spec.read_checkpoint else state
    return Start(path.name, state, torch.zeros(width), torch.ones(width))


def from_model(name: str, saved: SavedModel, spec: AggregatorSpec) -> Start:
    """The first fold of a registered model."""
    if saved.aggregator != spec.name:
        raise InputError(
            f"--init {name} is a '{saved.aggregator}' model. Use --aggregator {saved.aggregator}."
        )
    saved.device = "cpu"  # only its weights are wanted
    model = saved.prepare()[0]
    state = (
        {}
        if model.network is None
        else {key: value.cpu() for key, value in model.network.state_dict().items()}
    )
    return Start(
        name, state, model.centre, model.scales, saved.settings, saved.seen_patients, saved.seen_slides
    )


def load_body(network: nn.Module, start: Start) -> None:
    """Copy the pretrained tensors that the network has too. Those of the task, under `head`, stay new."""
    own = network.state_dict()
    body = {name: value for name, value in start.state.items() if name in own and not name.startswith(HEAD)}
    if not body:
        raise InputError(
            f"--init {start.name} has no tensor of this aggregator. Name the one that it is for."
        )
    for name, value in body.items():
        if value.shape != own[name].shape:
            raise InputError(
                f"--init {start.name} does not fit: its '{name}' is {tuple(value.shape)}, and this model's "
                f"{tuple(own[name].shape)}. Use features of the same width, and the same settings."
            )
    network.load_state_dict(body, strict=False)
