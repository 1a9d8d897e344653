"""Reads weights from a file without running any code in it. It imports torch, so import it late."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from histovault.errors import InputError

WRAPPER_KEYS = ("model", "state_dict")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, or of a torch file that holds nothing but data."""
    try:
        is_safetensors = path.suffix == ".safetensors"
        content = (
            load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        )
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        content = None
    for key in WRAPPER_KEYS:
        content = content.get(key, content) if isinstance(content, Mapping) else content
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(
            f"{path} is not a checkpoint of plain tensors, and nothing else is loaded. "
            "Give a .safetensors file, or a state dict saved by torch.save."
        )
    return {key.removeprefix("module."): value for key, value in content.items()}
