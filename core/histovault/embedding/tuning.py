"""Finds the fastest way to run an encoder that still gives its float32 output."""

import copy
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from histovault.embedding.fusion import fuse_convolutions
from histovault.hardware import cpu_has, cpu_has_bfloat16

log = logging.getLogger(__name__)

LEAST_TUNED_COSINE = 0.999
Forward = Callable[[Tensor], Tensor]


class Tuned(NamedTuple):
    """Takes scaled float32 pixels, channels last, and gives vectors."""

    forward: Forward
    precision: str


def tune(module: nn.Module, pixels: Tensor, expected: Tensor, reduced_precision: bool) -> Tuned:
    """Try the ways in order of speed. Nothing is timed, so a machine always makes the same choice."""
    for dtype, duplicate in _ways(module, pixels.device, reduced_precision):
        try:
            forward = duplicate(module) if dtype == torch.float32 else _mixed(duplicate(module), dtype)
            cosine = float(torch.cosine_similarity(forward(pixels).float(), expected).min())
        except Exception as error:  # a plugin's module may do anything that tracing or casting cannot follow
            log.debug("%s in %s fails: %s", duplicate.__name__, dtype, error)
            continue
        if cosine >= LEAST_TUNED_COSINE:
            return Tuned(forward, str(dtype).removeprefix("torch."))
    return Tuned(module, "float32")


def _ways(
    module: nn.Module, device: torch.device, reduced_precision: bool
) -> Iterator[tuple[torch.dtype, Callable[[nn.Module], nn.Module]]]:
    # Past a patch projection and a stem, more convolutions mean a convolutional network.
    can_fuse = device.type == "cpu" and sum(isinstance(layer, nn.Conv2d) for layer in module.modules()) > 3
    if reduced_precision and device.type == "cuda":
        # As fast as bfloat16 there, and closer. Its range is shorter, which the probe would show.
        yield torch.float16, copy.deepcopy
        yield torch.bfloat16, copy.deepcopy
    elif reduced_precision and cpu_has_bfloat16():
        if can_fuse:
            yield torch.bfloat16, fuse_convolutions
        yield torch.bfloat16, copy.deepcopy
    if can_fuse:
        yield torch.float32, fuse_convolutions


def _mixed(module: nn.Module, dtype: torch.dtype) -> Forward:
    """Products in reduced precision, and the rest in float32.

    The layer that sees the pixels stays in float32 too: on pale tiles, rounding them is the largest error.
    """
    products = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer in products:
        if getattr(layer, "in_channels", 0) == 3:
            vars(layer)["forward"] = partial(_under_autocast, layer.forward, None)
        else:
            layer.to(dtype)
    _choose_attention(module)
    return partial(_under_autocast, module, dtype)


def _under_autocast(forward: Forward, dtype: torch.dtype | None, values: Tensor) -> Tensor:
    with torch.autocast(values.device.type, dtype, enabled=dtype is not None):
        return forward(values)


def _choose_attention(module: nn.Module) -> None:
    """Without AMX, torch's fused attention takes over twice as long in bfloat16 as two plain products."""
    if any(weight.is_cuda for weight in module.parameters()) or cpu_has("amx_bf16"):
        return
    for layer in module.modules():
        if hasattr(layer, "fused_attn"):
            vars(layer)["fused_attn"] = False
        if choose := getattr(layer, "set_attn_implementation", None):
            choose("eager")
