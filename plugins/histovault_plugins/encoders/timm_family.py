"""`timm:NAME`: any timm model, prepared as its own configuration says, and never cropped."""

import difflib
import json
from typing import Any

import timm

from histovault.plugin import EncoderSpec, InputError, Preprocessing
from histovault_plugins.encoders.checkpoint import Checkpoint
from histovault_plugins.encoders.weights import hub_file


def member(name: str) -> EncoderSpec:
    """The spec for a name in timm's registry, or for `hf-hub:OWNER/MODEL`."""
    checkpoint, facts = (
        _from_hub(name[len("hf-hub:") :]) if name.startswith(("hf-hub:", "hf_hub:")) else _listed(name)
    )
    if not all(facts.get(key) for key in ("mean", "std", "input_size")):
        raise InputError(
            f"{name} does not state its mean, std and input size. Give them in an encoder plugin."
        )
    return EncoderSpec(
        name=name,
        build=checkpoint,
        preprocessing=Preprocessing(
            mean=tuple(facts["mean"]),
            std=tuple(facts["std"]),
            input_px=facts["input_size"][-1],
            interpolation="bilinear" if facts.get("interpolation") == "bilinear" else "bicubic",
        ),
        source=checkpoint.source,
        pooling=checkpoint.pooling,
        licence=facts.get("license") or "",
    )


def _listed(name: str) -> tuple[Checkpoint, dict[str, Any]]:
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None or not config.hf_hub_id:
        near = difflib.get_close_matches(name, timm.list_pretrained(), n=3)
        hint = f"Did you mean {', '.join(near)}?" if near else "timm.list_pretrained() gives the names."
        raise InputError(f"timm has no pretrained model '{name}'. {hint}")
    classifier = config.classifier or ()
    unused = tuple(f"{key}." for key in ([classifier] if isinstance(classifier, str) else classifier))
    return Checkpoint("timm", config.hf_hub_id, name, pooling="own", unused=unused), config.to_dict()


def _from_hub(location: str) -> tuple[Checkpoint, dict[str, Any]]:
    repository, _, revision = location.partition("@")
    config = json.loads(hub_file(repository, revision or None, ("config.json",)).read_bytes())
    if not timm.is_model(config.get("architecture", "")):
        raise InputError(f"{repository} names no timm architecture. Describe it in an encoder plugin.")
    checkpoint = Checkpoint(
        "timm", repository, config["architecture"], config.get("model_args", {}), "own", revision or None
    )
    return checkpoint, config.get("pretrained_cfg", config)
