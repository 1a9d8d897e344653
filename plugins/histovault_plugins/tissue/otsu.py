"""Finds tissue by colour: Otsu's threshold on saturation, once ink and folds are set aside."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.filters import threshold_otsu

from histovault.plugin import SlideView, TissueMask
from histovault_plugins.tissue.artefacts import Colours, folds, ink, opened, widened

OVERVIEW_MPP = 8.0
MOST_GLASS_SATURATION = 0.04
# Otsu splits any histogram, also that of a blank slide or of one that is all tissue. These bounds,
# counted from the glass, keep the threshold between glass and the palest stain.
THRESHOLD_ABOVE_GLASS = (0.03, 0.06)


def find(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    """The stained area of a slide."""
    picture, downsample = slide.overview(OVERVIEW_MPP)
    colours = Colours.of(Image.fromarray(picture))
    excluded = ink(colours) if settings["remove_ink"] else np.zeros(picture.shape[:2], bool)
    # Pure white is padding, which would hide the tint of the glass.
    scanned = colours.saturation[~excluded & (picture[..., 1] < 255)]
    if not scanned.size:
        return TissueMask(np.zeros_like(excluded), downsample)
    sample = scanned[:: 1 + scanned.size // 200_000]
    glass = min(float(np.percentile(sample, 5)), MOST_GLASS_SATURATION)
    threshold = glass + np.clip(threshold_otsu(sample) - glass, *THRESHOLD_ABOVE_GLASS)
    stained = (colours.saturation > threshold) & ~excluded
    if settings["remove_folds"]:
        excluded |= folds(colours, stained, slide.mpp * downsample)
    # Gaps between cells belong to the tissue. Dust and the line of a coverslip's edge do not.
    closed = ndimage.minimum_filter(widened(stained, 1), 3)
    return TissueMask(opened(closed, 2) & ~excluded, downsample)
