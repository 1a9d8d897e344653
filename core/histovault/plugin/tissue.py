"""The contract for tissue finders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from histovault.plugin.spec import Spec

if TYPE_CHECKING:
    import numpy as np


class SlideView(Protocol):
    """A slide, as a tissue finder sees it."""

    id: str
    width_px: int
    height_px: int
    mpp: float
    origin_px: tuple[int, int]
    """Where the scanned area starts. QuPath counts its coordinates from there."""

    def overview(self, mpp: float) -> tuple[np.ndarray, float]:
        """The whole slide as RGB bytes at about this pixel size, and the level-0 pixels in one of its own."""


@dataclass(frozen=True)
class TissueMask:
    """Where the tissue is.

    Attributes:
        pixels: A two-dimensional boolean array whose top left corner is the slide's.
        downsample: Level-0 pixels along the side of one mask pixel.
        note: What the user should know about this mask. It is stored, and shown beside the slide.
    """

    pixels: np.ndarray
    downsample: float
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class TissueFinderSpec(Spec):
    """A tissue finder.

    Attributes:
        find: Takes a slide and the settings.
        inputs: Names the files that decide the mask of a slide id, beyond the slide itself.
            When one of them changes, the slide is embedded again.
        path_settings: The settings that name files or folders. A file enters the recipe by its content.
    """

    find: Callable[[SlideView, Mapping[str, Any]], TissueMask]
    inputs: Callable[[str, Mapping[str, Any]], list[Path]] | None = None
    path_settings: tuple[str, ...] = ()
