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
    """Try the ways in order of speed. Their choice depends on no timing, so a machine always makes the same."""
    for dtype, prepare in _ways(module, pixels.device, reduced_precision):
        try:
            forward = prepare(module, dtype)
            cosine = float(torch.cosine_similarity(forward(pixels).float(), expected).min())
        except Exception as error:  # a plugin's module may do anything that tracing or casting cannot follow
            log.debug("%s in %s fails: %s", prepare, dtype, error)
            continue
        if cosine >= LEAST_TUNED_COSINE:
            return Tuned(forward, str(dtype).removeprefix("torch."))
    return Tuned(module, "float32")


def _ways(
    module: nn.Module, device: torch.device, reduced_precision: bool
) -> Iterator[tuple[torch.dtype, Callable[[nn.Module, torch.dtype], Forward]]]:
    if device.type == "cuda":
        if reduced_precision and torch.cuda.is_bf16_supported(including_emulation=False):
            yield torch.bfloat16, _cast
        if reduced_precision:
            yield torch.float16, _autocast
        return
    # Past a patch projection and a stem, more convolutions mean a convolutional network.
    is_convolutional = sum(isinstance(layer, nn.Conv2d) for layer in module.modules()) > 3
    for dtype in [torch.bfloat16] * (reduced_precision and cpu_has_bfloat16()) + [torch.float32]:
        if is_convolutional:
            yield dtype, partial(_cast, duplicate=fuse_convolutions)
        if dtype != torch.float32:
            yield dtype, _cast
            yield dtype, _autocast


def _cast(
    module: nn.Module, dtype: torch.dtype, duplicate: Callable[[nn.Module], nn.Module] = copy.deepcopy
) -> Forward:
    cast = duplicate(module).to(dtype)
    _choose_attention(cast)
    return lambda pixels: cast(pixels.to(dtype))


def _autocast(module: nn.Module, dtype: torch.dtype) -> Forward:
    _choose_attention(module)

    def forward(pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, dtype):
            return module(pixels)

    return forward


def _choose_attention(module: nn.Module) -> None:
    """Without AMX, torch's fused attention takes over twice as long in bfloat16 as two plain products."""
    if any(weight.is_cuda for weight in module.parameters()) or cpu_has("amx_bf16"):
        return
    for layer in module.modules():
        if hasattr(layer, "fused_attn"):
            vars(layer)["fused_attn"] = False
        if choose := getattr(layer, "set_attn_implementation", None):
            choose("eager")
