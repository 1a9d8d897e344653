"""The options of `embed`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault.errors import InputError, unknown_name
from histovault.hardware import DEVICES
from histovault.options import check_fields
from histovault.plugin.tissue import TissueFinderSpec

if TYPE_CHECKING:
    from distributed import Client

RANGES = {
    "mpp": (0.05, 64),
    "tile_px": (16, 4096),
    "stride_px": (1, 1_000_000),
    "overlap": (0, 0.95),
    "min_tissue": (0, 1),
    "slide_mpp": (0.01, 100),
    "batch": (1, 4096),
    "workers": (0, 1024),
    "read_timeout": (0.5, 86_400),
}
CHOICES = {"device": DEVICES, "precision": ("auto", "float32")}


@dataclass(frozen=True, kw_only=True)
class EmbedSettings:
    """What `Project.embed` takes beside the slides, the encoder and the set's name.

    Attributes:
        mpp: Micrometres per pixel of a tile. Default: the encoder's recommendation.
        tile_px: The side of a tile. Default: the encoder's recommendation.
        overlap: The share of a tile that its neighbour covers too. Default: none.
        stride_px: The distance between tiles, in the tile's pixels; instead of `overlap`.
        min_tissue: The share of a tile that must be tissue. Default: 0.4.
        tissue: The tissue finder. Default: `otsu`.
        tissue_settings: Its settings.
        weights: A local file or folder to load in place of the published weights.
        trust_remote_code: Agree to run code that the encoder's publisher ships.
        slide_mpp: The pixel size of those slides that state none, or an absurd one.
        replace: Let a slide take the place of a stored one that has its id and came from another file.
        keep_blurred: Store a slide that is mostly out of focus, which would fail.
        shard: `I/N`: do only the I-th of N parts. I may count from 0 or from 1.
        workers: Local worker processes. 0 works in this process, where a debugger reaches.
        scheduler: A Dask scheduler's address or a `Client`, in place of local workers.
        device: `auto`, `cpu` or `cuda`.
        precision: `auto` takes the fastest arithmetic that agrees with `float32`.
        batch: Tiles in one pass through the encoder. Default: 4 on a processor, 64 on a GPU.
        read_timeout: The seconds after which a read that makes no progress fails its slide.
    """

    mpp: float | None = None
    tile_px: int | None = None
    overlap: float | None = None
    stride_px: int | None = None
    min_tissue: float | None = None
    tissue: str | TissueFinderSpec | None = None
    tissue_settings: Mapping[str, Any] | None = None
    weights: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    slide_mpp: float | None = None
    replace: bool = False
    keep_blurred: bool = False
    shard: str | None = None
    workers: int | None = None
    scheduler: str | Client | None = None
    device: str = "auto"
    precision: str = "auto"
    batch: int | None = None
    read_timeout: float = 120

    def __post_init__(self) -> None:
        check_fields(self)
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise InputError(
                    f"--{name.replace('_', '-')} is {value}. Give a number from {least} to {most}."
                )
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown_name(name, str(getattr(self, name)), choices)
        if self.overlap is not None and self.stride_px is not None:
            raise InputError("--overlap and --stride-px say the same thing. Give one of them.")
        if self.workers is not None and self.scheduler is not None:
            raise InputError(
                "--workers starts local workers, and --scheduler uses a cluster's. Give one of them."
            )
        if self.weights is not None and not Path(self.weights).expanduser().exists():
            raise InputError(f"There is no file {self.weights}. Name the encoder's weights with --weights.")
        self.shard_of_count()

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> EmbedSettings:
        """Settings from keyword arguments. A misspelt one is refused."""
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            raise unknown_name("setting of embed", name, known)
        return cls(**given)

    def shard_of_count(self) -> tuple[int, int]:
        """The part to do, counted from 0, and the number of parts. `N/N` is `0/N`."""
        match = re.fullmatch(r"(\d+)/(\d+)", (self.shard or "0/1").strip())
        if not match or not 0 < int(match[2]) >= int(match[1]):
            raise InputError(f"--shard is '{self.shard}'. Write part I of N as I/N, such as 3/10.")
        return int(match[1]) % int(match[2]), int(match[2])
