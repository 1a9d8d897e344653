"""Tells pen marks and folds from tissue, in an overview picture."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.measure import label, regionprops

HALO_PX = 10
LEAST_FOLD_LENGTH_UM = 200.0
LEAST_FOLD_ELONGATION = 8.0


@dataclass(frozen=True)
class Colours:
    """Hue in degrees (red is 0, purple about -60, blue -120), and saturation and value from 0 to 1."""

    hue: np.ndarray
    saturation: np.ndarray
    value: np.ndarray
    grey: np.ndarray

    @classmethod
    def of(cls, picture: Image.Image) -> Self:
        hue, saturation, value = (np.asarray(band) for band in picture.convert("HSV").split())
        unit = np.float32(1 / 255)
        grey = np.asarray(picture.convert("L"), np.float32)
        return cls(hue.view(np.int8) * np.float32(360 / 256), saturation * unit, value * unit, grey)


def widened(mask: np.ndarray, radius_px: int) -> np.ndarray:
    """Grow a mask."""
    return ndimage.maximum_filter(mask, 2 * radius_px + 1) if mask.any() else mask


def opened(mask: np.ndarray, radius_px: int) -> np.ndarray:
    """Drop the parts of a mask that are thinner than twice the radius."""
    return widened(ndimage.minimum_filter(mask, 2 * radius_px + 1), radius_px) if mask.any() else mask


def ink(colours: Colours) -> np.ndarray:
    """Green, blue, black and red pen."""
    hue, saturation, value = colours.hue, colours.saturation, colours.value
    green = ((hue > 70) | (hue < -165)) & (saturation > 0.12)
    blue = (hue < -122) & (saturation > 0.35)
    # Dense nuclei are dark, but the darker they are the more saturated. Black ink is dark and dull.
    black = (value < 0.13) | ((value + 0.7 * saturation < 0.64) & (value < 0.5))
    # Where ink has a colour that tissue can have, it still has none of its grain.
    grain = ndimage.uniform_filter(np.abs(colours.grey - ndimage.uniform_filter(colours.grey, 3)), 3)
    reddish = (np.abs(hue) < 16) & (saturation > 0.1)
    smooth = (grain < 2) & ((value < 0.4) | (reddish & (saturation > 0.4)))
    # Red ink is brighter for its saturation than blood, and smoother than strong eosin.
    red = reddish & (grain < 3.5) & ((saturation > 0.88) | (saturation + value > 1.5))
    red_marks = opened(red | (smooth & reddish), 2)
    marks = opened(green | blue | black | smooth, 1) | (widened(red_marks, HALO_PX) & reddish)
    # Ink lies above the plane of focus, so a mark fades out in a smooth rim.
    rim = widened(marks, HALO_PX) & (grain < 2.5)
    return widened(marks | blue, 2) | rim | green


def folds(colours: Colours, stained: np.ndarray, mpp: float) -> np.ndarray:
    """Bands about twice as dense as the other tissue. Only their shape tells them from lymphocytes."""
    found = np.zeros_like(stained)
    if not stained.any():
        return found
    usual = float(np.median(colours.value[stained]))
    dense = stained & (colours.value < min(usual**2, 0.4)) & (colours.saturation > 0.55)
    regions = label(dense)
    least_px = LEAST_FOLD_LENGTH_UM / mpp
    regions[(np.bincount(regions.ravel()) < least_px)[regions]] = 0
    for region in regionprops(regions):
        if region.axis_major_length > max(least_px, LEAST_FOLD_ELONGATION * region.axis_minor_length):
            found[region.slice] |= region.image
    return widened(found, 1)
