"""The contract for encoders."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from histovault.plugin.spec import Spec

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a tile becomes the encoder's input: one antialiased resize, a centre crop, then scaling.

    Attributes:
        mean: Per channel, of RGB values between 0 and 1. There is no default: a wrong one fails silently.
        std: Per channel, likewise.
        input_px: The side that the module takes. `None` takes the tile as it is.
        resize_px: The side before the centre crop to `input_px`. `None` crops nothing.
        interpolation: The filter of the resize.
    """

    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    input_px: int | None = 224
    resize_px: int | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"


@dataclass(frozen=True)
class EncoderRequest:
    """What the user asked of an encoder.

    Attributes:
        weights: A local file or folder to load in place of the published weights.
    """

    weights: Path | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(Spec):
    """An encoder and its recipe.

    Attributes:
        build: Makes the module, with its weights: (tiles, 3, side, side) in, (tiles, width) out.
        preprocessing: How tiles are prepared for it.
        width: The length of its vectors, checked when it is loaded. `None` takes what it gives.
        source: Where the weights come from, with the revision where one is pinned.
        pooling: In words, how the module makes one vector of a tile.
        tile_px: The recommended tile side.
        mpp: The recommended micrometres per pixel.
        gated: Whether the publisher must grant access to the weights.
        remote_code: Whether building it runs the publisher's code. The host then asks for consent.
    """

    build: Callable[[EncoderRequest], nn.Module]
    preprocessing: Preprocessing
    width: int | None = None
    source: str = ""
    pooling: str = ""
    tile_px: int = 256
    mpp: float = 0.5
    gated: bool = False
    remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class EncoderFamily(Spec):
    """Encoders that users name as `FAMILY:MEMBER`.

    Attributes:
        member: Makes the spec for the text after the colon.
    """

    member: Callable[[str], EncoderSpec]
