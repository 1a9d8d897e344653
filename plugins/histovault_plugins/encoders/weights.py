"""Finds weights, on disk or on the hub, and loads them whole or not at all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor, nn

from histovault.plugin import InputError

FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def downloading(repository: str) -> Iterator[None]:
    """Turn a refused or failed download into a message that says what to do."""
    try:
        yield
    except OSError as error:
        cause = (
            "the hub did not send them, and they are not in its cache here"
            if isinstance(error, LocalEntryNotFoundError)
            else str(error).strip().splitlines()[0]
        )
        raise InputError(
            f"The weights of {repository} could not be fetched ({cause}). "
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


def local_file(path: Path) -> Path:
    """A file of weights, or the one in a folder that is laid out as on the hub."""
    for file in (path, *(path / name for name in FILE_NAMES)):
        if file.is_file():
            return file
    raise InputError(f"{path} holds no {' or '.join(FILE_NAMES)}. Name the file itself with --weights.")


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
