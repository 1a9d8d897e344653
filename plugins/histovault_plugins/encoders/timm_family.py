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
    channels, height, width = facts["input_size"]
    if channels != 3 or (height != width and facts.get("fixed_input_size")):
        raise InputError(
            f"{name} takes {height} × {width} pixels of {channels} channels, and tiles are square and RGB. "
            "Choose another model, or adapt it in an encoder plugin."
        )
    return EncoderSpec(
        name=name,
        build=checkpoint,
        preprocessing=Preprocessing(
            mean=tuple(facts["mean"]),
            std=tuple(facts["std"]),
            input_px=width,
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
    facts = config.to_dict()
    return Checkpoint("timm", config.hf_hub_id, name, pooling="own", unused=_classifier_keys(facts)), facts


def _from_hub(location: str) -> tuple[Checkpoint, dict[str, Any]]:
    repository, _, revision = location.partition("@")
    config = json.loads(hub_file(repository, revision or None, ("config.json",)).read_bytes())
    if not timm.is_model(config.get("architecture", "")):
        raise InputError(f"{repository} names no timm architecture. Describe it in an encoder plugin.")
    facts = config.get("pretrained_cfg", config)
    # Where both state a size, timm builds the network for that of the arguments.
    size = (config.get("model_args") or {}).get("img_size")
    if size and facts.get("fixed_input_size"):
        facts["input_size"] = [3, *(size if isinstance(size, list) else [size, size])]
    unused = _classifier_keys(facts)
    return Checkpoint("timm", repository, pooling="own", revision=revision or None, unused=unused), facts


def _classifier_keys(facts: dict[str, Any]) -> tuple[str, ...]:
    classifier = facts.get("classifier") or ()
    return tuple(f"{key}." for key in ([classifier] if isinstance(classifier, str) else classifier))
