"""Runs the code of TITAN's publisher, which holds both TITAN and CONCH v1.5. It needs the user's consent."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import huggingface_hub
from torch import nn

from histovault.plugin import InputError
from histovault.plugin.tensors import read_tensors
from histovault_plugins.encoders.weights import hub_file, load_whole, local_file

REPOSITORY = "MahmoodLab/TITAN"
_ONE_AT_A_TIME = threading.Lock()


def load_titan(source: str, revision: str | None, conch: bool = False) -> nn.Module:
    """TITAN, or its tile encoder, from a folder or the hub. Cached files are used without going online."""
    option = "--weights FOLDER" if conch else "--set source=FOLDER"
    try:
        with _ONE_AT_A_TIME:
            if not Path(source).is_dir():
                with suppress(OSError, ValueError):
                    return _load(source, revision, conch, offline=True)
            return _load(source, revision, conch, offline=Path(source).is_dir())
    except ImportError as error:
        raise InputError(
            f"TITAN's code lacks a library ({error}). Run: pip install 'histovault[transformers]'"
        ) from None
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"TITAN's files did not load from {source} ({cause}). They are gated: accept the terms at "
            f"https://huggingface.co/{REPOSITORY} and run `hf auth login`. Without a network, copy the "
            f"whole repository here and add {option}."
        ) from None


def _load(source: str, revision: str | None, conch: bool, offline: bool) -> nn.Module:
    from transformers import AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    place = {"revision": revision, "local_files_only": offline}
    config = AutoConfig.from_pretrained(source, trust_remote_code=True, **place)
    if not (reference := getattr(config, "auto_map", {}).get("AutoModel")):
        raise ValueError("its config.json names no code")
    # A saved copy names its class as `REPOSITORY--module.Class`, which would be sought on the hub.
    model_class = get_class_from_dynamic_module(reference.rpartition("--")[2], source, **place)
    weights = local_file(Path(source)) if Path(source).is_dir() else hub_file(source, revision)
    with _redirected(model_class, source, place):
        # Not `from_pretrained`: from transformers 5 on, that needs a `post_init()` which this code never
        # calls, and builds on the meta device, where this code cannot read its own tensors.
        model = model_class(config)
        load_whole(model, read_tensors(weights), ("",), weights)
        return (model.return_conch()[0] if conch else model).eval()


@contextmanager
def _redirected(model_class: type, source: str, place: dict[str, Any]) -> Iterator[None]:
    """The code fetches its tokenizer and CONCH's weights by a fixed name. Give it those of `source`."""
    from transformers import PreTrainedTokenizerFast

    def tokenizer(*arguments: Any, **options: Any) -> Any:
        return load_tokenizer(source, **place)

    def file(repo_id: str, filename: str, **options: Any) -> str:
        if not Path(source).is_dir():
            return str(hub_file(source, place["revision"], (filename,)))
        if not (path := Path(source, filename)).is_file():
            raise InputError(f"{source} lacks {filename}. Copy it there from {REPOSITORY}.")
        return str(path)

    def diverted(original: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            ours = REPOSITORY in (*arguments[:1], options.get("repo_id"))
            return (own if ours else original)(*arguments, **options)

        return call

    load_tokenizer, download = PreTrainedTokenizerFast.from_pretrained, huggingface_hub.hf_hub_download
    package = model_class.__module__.rpartition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
    with ExitStack() as patches:
        patches.enter_context(
            patch.object(PreTrainedTokenizerFast, "from_pretrained", diverted(load_tokenizer, tokenizer))
        )
        for module in (huggingface_hub, *modules):
            if hasattr(module, "hf_hub_download"):
                patches.enter_context(patch.object(module, "hf_hub_download", diverted(download, file)))
        yield
