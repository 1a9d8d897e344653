"""The checks of a tissue finder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from histovault.plugin.checks.trial import Trial, alike, check, require
from histovault.plugin.tissue import TissueFinderSpec, TissueMask

GLASS, STAIN = (243, 243, 243), (190, 110, 175)


@dataclass
class DrawnSlide:
    """A slide with a grainy pink ellipse in its middle, or with nothing."""

    width_px: int = 8000
    height_px: int = 6000
    stained: bool = True
    id: str = "check"
    mpp: float = 0.5
    origin_px: tuple[int, int] = (0, 0)

    def overview(self, mpp: float) -> tuple[np.ndarray, float]:
        downsample = max(mpp / self.mpp, 1.0)
        rows, columns = (max(round(side / downsample), 1) for side in (self.height_px, self.width_px))
        y, x = np.ogrid[-1 : 1 : rows * 1j, -1 : 1 : columns * 1j]
        inside = (x**2 + y**2 < 0.5) & self.stained
        grain = np.random.default_rng(0).integers(-30, 31, (rows, columns, 1), np.int16)
        return np.where(inside[..., None], STAIN + grain, GLASS).astype(np.uint8), downsample


class TissueTrial(Trial[TissueFinderSpec]):
    """Runs a tissue finder on drawn slides, whose id is `check`."""

    def answer(self) -> dict[str, Any]:
        return {"mask": self._find(DrawnSlide()).pixels}

    @check("shapes", "`find` takes a slide and the settings, and returns a TissueMask.")
    def gives_a_mask(self) -> None:
        self._find(DrawnSlide())
        for name in self.spec.path_settings:
            require(name in self.settings, f"`path_settings` names '{name}'. Add it to `settings`.")
        files = self.spec.inputs("check", self.settings) if self.spec.inputs else []
        require(all(isinstance(file, Path) for file in files), "Make `inputs` return a list of Paths.")

    @check("determinism", "It must run twice in one process.")
    def repeats(self) -> None:
        require(alike(self.answer(), self.answer()), "Two masks of one slide differ. Seed any random draws.")

    @check("blank slides", "Return a mask that is all false for a slide with nothing on it.")
    def takes_a_blank_slide(self) -> None:
        self._find(DrawnSlide(stained=False))

    @check("tiny slides", "An overview may be only a few pixels wide.")
    def takes_a_tiny_slide(self) -> None:
        self._find(DrawnSlide(64, 48))

    def _find(self, slide: DrawnSlide) -> TissueMask:
        mask = self.spec.find(slide, self.settings)
        require(isinstance(mask, TissueMask), "Return TissueMask(pixels, downsample).")
        flat = isinstance(mask.pixels, np.ndarray) and mask.pixels.ndim == 2 and mask.pixels.dtype == bool
        require(flat, "Make the mask's pixels a two-dimensional NumPy array of bool.")
        expected = np.array([slide.height_px, slide.width_px]) / mask.downsample
        require(
            np.allclose(mask.pixels.shape, expected, rtol=0.02, atol=1.5),
            f"A mask of {mask.pixels.shape} at a downsample of {mask.downsample} does not cover a slide of "
            f"{slide.height_px, slide.width_px}. Give the level-0 pixels along one mask pixel.",
        )
        return mask
