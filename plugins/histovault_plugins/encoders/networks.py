"""Builds the network of a checkpoint."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from histovault.plugin import InputError
from histovault.plugin.tensors import read_tensors
from histovault_plugins.encoders.checkpoint import Checkpoint, Pooling
from histovault_plugins.encoders.ctranspath import ConvolutionalStem
from histovault_plugins.encoders.titan_code import load_titan
from histovault_plugins.encoders.weights import (
    FILE_NAMES,
    downloading,
    hub_file,
    load_whole,
    local_file,
    misfit,
)

CLASSIFIER_KEYS = ("fc.", "head.", "head_dist.", "classifier.", "mask_token")
CONCH_FILE = "conch_v1_5_pytorch_model.bin"


class Pooled(nn.Module):
    """Makes one vector of what a backbone gives for a tile."""

    def __init__(self, backbone: Any, pooling: Pooling) -> None:
        super().__init__()
        self.backbone, self.pooling = backbone, pooling

    def forward(self, pixels: Tensor) -> Tensor:
        if self.pooling == "own":
            return self.backbone(pixels)
        if self.pooling == "mean":
            return self.backbone(pixels)[-1].float().mean(dim=(2, 3))
        if hasattr(self.backbone, "forward_features"):
            tokens, first_patch = self.backbone.forward_features(pixels), self.backbone.num_prefix_tokens
        else:
            tokens = self.backbone(pixel_values=pixels).last_hidden_state
            first_patch = 1 + getattr(self.backbone.config, "num_register_tokens", 0)
        if self.pooling == "class":
            return tokens[:, 0]
        return torch.cat([tokens[:, 0].float(), tokens[:, first_patch:].float().mean(dim=1)], dim=1)


def build(checkpoint: Checkpoint, weights: Path | None) -> nn.Module:
    """The network with its published weights, or with those of a local file or folder."""
    if checkpoint.library in ("transformers", "conch"):
        return Pooled(_from_transformers(checkpoint, weights), checkpoint.pooling)
    if checkpoint.library == "torchvision" and weights is None:
        with downloading(checkpoint.architecture):
            tensors = torchvision.models.get_model_weights(checkpoint.architecture)[
                "IMAGENET1K_V1"
            ].get_state_dict(progress=False, check_hash=True, weights_only=True)
        weights = Path(checkpoint.architecture)
    else:
        weights = local_file(weights) if weights else hub_file(checkpoint.repository, checkpoint.revision)
        tensors = read_tensors(weights)
    network = untrained(checkpoint)
    # timm keeps, beside each architecture, what renames older layouts and resizes position embeddings.
    if update := getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None):
        try:
            tensors = update(tensors, network)
        except (AttributeError, LookupError, RuntimeError, ValueError) as error:
            raise misfit(weights, str(error)) from None
    load_whole(network, tensors, CLASSIFIER_KEYS + checkpoint.unused, weights)
    return Pooled(network, checkpoint.pooling)


def untrained(checkpoint: Checkpoint) -> nn.Module:
    """The timm or torchvision network without a classifier, before its weights are loaded."""
    if checkpoint.library == "torchvision":
        network = torchvision.models.get_model(checkpoint.architecture)
        network.fc = nn.Identity()
        return network
    arguments = dict(checkpoint.arguments)
    if arguments.pop("swiglu", False):
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    if checkpoint.library == "ctranspath":
        arguments["embed_layer"] = ConvolutionalStem
    # Without an architecture, timm reads the repository's config as it would on the hub.
    name = checkpoint.architecture or (
        f"local-dir:{hub_file(checkpoint.repository, checkpoint.revision, ('config.json',)).parent}"
    )
    return timm.create_model(name, **{**arguments, "num_classes": 0})


def _from_transformers(checkpoint: Checkpoint, weights: Path | None) -> nn.Module:
    try:
        from transformers import AutoModel
    except ImportError:
        raise InputError(
            "This encoder needs transformers. Run: pip install 'histovault[transformers]'"
        ) from None
    folder = weights.parent if weights and weights.name in (*FILE_NAMES, CONCH_FILE) else weights
    if folder and not (folder / "config.json").is_file():
        raise InputError(
            f"This encoder needs the folder of {checkpoint.repository}, with config.json, as --weights."
        )
    source, loaded = str(folder or checkpoint.repository), None
    if checkpoint.library == "conch":
        # The host builds it only after the user has agreed to remote code.
        return load_titan(source, checkpoint.revision, conch=True)
    options = {"trust_remote_code": False, "revision": checkpoint.revision}
    with suppress(OSError):
        loaded = AutoModel.from_pretrained(source, local_files_only=True, output_loading_info=True, **options)
    with downloading(checkpoint.repository):
        network, facts = loaded or AutoModel.from_pretrained(source, output_loading_info=True, **options)
        if missing := [key for key in facts["missing_keys"] if not key.startswith("pooler.")]:
            raise misfit(source, f"{len(missing)} tensors are missing, such as {missing[0]}")
    # The pooler is never used, and its random start would change the digest of the weights.
    network.pooler = None
    return network
