"""Finds weights, on disk or on the hub, and loads them whole or not at all."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from histovault.plugin import InputError

FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
WRAPPER_KEYS = ("model", "state_dict")


@contextmanager
def downloading(repository: str) -> Iterator[None]:
    """Turn a refused or failed download into a message that says what to do."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The weights of {repository} could not be fetched ({str(error).strip().splitlines()[0]}). "
            f"If the model is gated, ask for access at https://huggingface.co/{repository} and run "
            "`hf auth login`. Without a network, copy the weights here and name them with --weights."
        ) from None


def hub_file(repository: str, revision: str | None, names: tuple[str, ...] = FILE_NAMES) -> Path:
    """The first of these files that a repository has. A cached one is used without going online."""
    for name in names:
        # Even with `local_files_only`, the download function calls the hub.
        if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(cached)
    with downloading(repository):
        for name in names[:-1]:
            try:
                return Path(hf_hub_download(repository, name, revision=revision))
            except LocalEntryNotFoundError:
                raise
            except EntryNotFoundError:
                continue
        return Path(hf_hub_download(repository, names[-1], revision=revision))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors in a file, or in a folder laid out as on the hub. Pickles may hold nothing but tensors."""
    if path.is_dir():
        path = next((path / name for name in FILE_NAMES if (path / name).is_file()), path / FILE_NAMES[0])
    try:
        is_safetensors = path.suffix == ".safetensors"
        content = (
            load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
        )
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise InputError(
            f"{path} is not a file of plain tensors ({type(error).__name__}). "
            "Download it again, or save the model's state_dict alone."
        ) from None
    for key in WRAPPER_KEYS:
        content = content.get(key, content) if isinstance(content, Mapping) else content
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{path} holds no state_dict. Save the model's state_dict alone.")
    return {key.removeprefix("module."): value for key, value in content.items()}


def load_whole(
    network: nn.Module, tensors: Mapping[str, Tensor], unused: tuple[str, ...], path: Path
) -> None:
    """A layer left at its random start would give features that look fine, so every one must be filled."""
    try:
        missing, unexpected = network.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        raise misfit(path, str(error).splitlines()[-1].strip()) from None
    if missing:
        raise misfit(path, f"{len(missing)} tensors are missing, such as {missing[0]}")
    if extra := [key for key in unexpected if not key.startswith(unused)]:
        raise misfit(path, f"{len(extra)} tensors have no place, such as {extra[0]}")


def misfit(path: object, detail: str) -> InputError:
    """The error for weights of another network."""
    return InputError(f"The weights {path} do not fit this encoder: {detail}. Check --encoder and --weights.")
