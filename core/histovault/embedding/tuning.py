"""Finds the fastest way to run an encoder that still gives its float32 output."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from histovault.embedding.fusion import fuse_convolutions, stem_of
from histovault.embedding.scaling import Scaling, as_row
from histovault.hardware import cpu_has, cpu_has_bfloat16

log = logging.getLogger(__name__)

LEAST_TUNED_COSINE = 0.999
Forward = Callable[[Tensor], Tensor]


class Tuned(NamedTuple):
    """Takes (tiles, 3, side, side) bytes, channels last, and gives vectors."""

    forward: Forward
    precision: str
    rounding_error: float = 0.0
    """How far its output on the probe is from float32's, as a share of that one's length."""


def tune(
    module: nn.Module, scaling: Scaling, pixels: Tensor, expected: Tensor, reduced_precision: bool
) -> Tuned:
    """Try the ways in order of speed. Nothing is timed, so a machine always makes the same choice."""
    for dtype, prepare in _ways(module, pixels.device, reduced_precision):
        try:
            forward = prepare(module, scaling, dtype)
            vectors = forward(pixels).float()
            cosine = float(torch.cosine_similarity(vectors, expected).min())
        except Exception as error:  # a plugin's module may do anything that tracing or casting cannot follow
            log.debug("%s in %s fails: %s", prepare.__name__, dtype, error)
            continue
        if cosine >= LEAST_TUNED_COSINE:
            return Tuned(
                forward,
                str(dtype).removeprefix("torch."),
                float((vectors - expected).norm() / expected.norm()),
            )
    return Tuned(nn.Sequential(scaling, module), "float32")


def _ways(
    module: nn.Module, device: torch.device, reduced_precision: bool
) -> Iterator[tuple[torch.dtype, Callable[[nn.Module, Scaling, torch.dtype], Forward]]]:
    # Past a patch projection and a stem, more convolutions mean a convolutional network.
    can_fuse = device.type == "cpu" and sum(isinstance(layer, nn.Conv2d) for layer in module.modules()) > 3
    if reduced_precision and device.type == "cuda":
        # As fast as bfloat16 there, and closer. Its range is shorter, which the probe would show.
        yield torch.float16, _mixed
        yield torch.bfloat16, _mixed
    elif reduced_precision and cpu_has_bfloat16():
        if can_fuse:
            yield torch.bfloat16, _fused
        yield torch.bfloat16, _mixed
    if can_fuse:
        yield torch.float32, _fused


def _fused(module: nn.Module, scaling: Scaling, dtype: torch.dtype) -> Forward:
    fused = fuse_convolutions(module)
    if dtype == torch.float32:
        return nn.Sequential(scaling, fused)
    centre = scaling.fold_into(stem_of(fused)).to(dtype)
    forward = _reduced(fused, dtype)
    return lambda pixels: forward(pixels.to(dtype).sub_(as_row(centre, pixels)))


def _mixed(module: nn.Module, scaling: Scaling, dtype: torch.dtype) -> Forward:
    """The layer that sees the pixels stays in float32: on pale tiles, rounding them is the largest error."""
    module = copy.deepcopy(module)
    stems = [layer for layer in module.modules() if getattr(layer, "in_channels", 0) == 3]
    for stem in stems:
        vars(stem)["forward"] = partial(_under_autocast, stem.forward, None)
    forward = _reduced(module, dtype, stems)
    return lambda pixels: forward(scaling(pixels))


def _reduced(module: nn.Module, dtype: torch.dtype, spared: Sequence[nn.Module] = ()) -> Forward:
    """Products in reduced precision, and the rest in float32."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer not in spared:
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
