"""Tells pen marks and folds from tissue, in an overview picture."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.measure import label, regionprops

GLASS = 243
"""The grey level of clear glass, for which the limits here are set."""
HALO_PX = 10
# Ink takes light evenly. A stain follows the cells, so what it takes varies by more than this share.
MAX_INK_UNEVENNESS = 0.028
MIN_EVEN_SHARE = 0.45
VOTE_PX = 21
MIN_STAIN_SHARE = 0.1
MIN_FOLD_LENGTH_UM = 200.0
MIN_FOLD_ELONGATION = 8.0


@dataclass(frozen=True)
class Colours:
    """Hue in degrees (red is 0, purple about -60, blue -120), and saturation and value from 0 to 1.

    `grey` and `grain` are in grey levels.
    """

    hue: np.ndarray
    saturation: np.ndarray
    value: np.ndarray
    grey: np.ndarray
    grain: np.ndarray

    @classmethod
    def of(cls, picture: Image.Image, grain: np.ndarray) -> Self:
        hue, saturation, value = (np.asarray(band) for band in picture.convert("HSV").split())
        unit = np.float32(1 / 255)
        grey = np.asarray(picture.convert("L"))
        return cls(hue.view(np.int8) * np.float32(360 / 256), saturation * unit, value * unit, grey, grain)


def grain_of(values: np.ndarray) -> np.ndarray:
    """How far the pixels around each differ from their own neighbours."""
    return ndimage.uniform_filter(np.abs(values - ndimage.uniform_filter(values, 3)), 3)


def widened(mask: np.ndarray, radius_px: int) -> np.ndarray:
    """Grow a mask."""
    return ndimage.maximum_filter(mask, 2 * radius_px + 1) if mask.any() else mask


def opened(mask: np.ndarray, radius_px: int) -> np.ndarray:
    """Drop the parts of a mask that are thinner than twice the radius."""
    return widened(ndimage.minimum_filter(mask, 2 * radius_px + 1), radius_px) if mask.any() else mask


def closed(mask: np.ndarray, radius_px: int) -> np.ndarray:
    """Fill the gaps of a mask that are narrower than twice the radius."""
    return ndimage.minimum_filter(widened(mask, radius_px), 2 * radius_px + 1) if mask.any() else mask


def ink(colours: Colours) -> np.ndarray:
    """Green, blue, black and red pen."""
    hue, saturation, value, grain = colours.hue, colours.saturation, colours.value, colours.grain
    green = ((hue > 70) | (hue < -165)) & (saturation > 0.12)
    blue = (hue < -122) & (saturation > 0.35)
    # Dense nuclei are dark, but the darker they are the more saturated. Black ink is dark and dull.
    black = (value < 0.13) | ((value + 0.7 * saturation < 0.64) & (value < 0.5))
    reddish = (np.abs(hue) < 16) & (saturation > 0.1)
    cool = ((hue > 70) | (hue < -110)) & (saturation > 0.04)
    dull = (saturation < 0.2) & (value < 0.65)
    coloured = green | blue | black
    # On bare glass, ink has none of the grain of tissue. Over tissue, it takes the light evenly.
    smooth = (grain < 2) & ((value < 0.4) | (reddish & (saturation > 0.4)))
    smooth |= (grain < 1) & (dull | (cool & (saturation > 0.2)))
    film = _even(colours, coloured | (reddish & (saturation > 0.75)))
    near_ink = widened(film | opened(smooth, 1), HALO_PX)

    # Trichrome, Giemsa and silver have the colours of ink too, but over much of the tissue.
    tissue = ~near_ink & (grain > 2.5) & (colours.grey < GLASS - 10)
    has_such_stain = np.count_nonzero(tissue & (cool | dull)) > MIN_STAIN_SHARE * np.count_nonzero(tissue)
    inked = coloured & near_ink if has_such_stain else coloured
    # Red ink is brighter for its saturation than blood, and smoother than strong eosin.
    red = reddish & (grain < 3.5) & ((saturation > 0.88) | (saturation + value > 1.5))
    red_marks = opened(red | ((smooth | film) & reddish), 2)
    marks = opened(inked | smooth, 1) | (widened(red_marks, HALO_PX) & reddish)
    # Ink lies above the plane of focus, so a mark fades out in a smooth rim.
    found = widened(marks, 2) | (widened(marks, HALO_PX) & (grain < 2.5))
    # Without such a stain, even specks of these colours are ink, such as the dye on a margin.
    return found if has_such_stain else found | widened(blue, 2) | (widened(green, 2) & cool)


def _even(colours: Colours, coloured: np.ndarray) -> np.ndarray:
    """The parts of the coloured areas whose darkest channel is as even as under a film of ink."""
    # Every edge is uneven, so only the inside of an area has a say.
    inside = ndimage.minimum_filter(coloured, 3) if coloured.any() else coloured
    if not inside.any():
        return inside
    darkest = 255 * colours.value * (1 - colours.saturation)
    even = inside & (grain_of(darkest) < MAX_INK_UNEVENNESS * (GLASS - darkest))
    return even & (ndimage.uniform_filter(even - np.float32(MIN_EVEN_SHARE) * inside, VOTE_PX) > 0)


def folds(colours: Colours, stained: np.ndarray, mpp: float) -> np.ndarray:
    """Bands about twice as dense as the other tissue. Only their shape tells them from lymphocytes."""
    found = np.zeros_like(stained)
    if not stained.any():
        return found
    usual = float(np.median(colours.value[stained]))
    dense = stained & (colours.value < min(usual**2, 0.4)) & (colours.saturation > 0.55)
    regions = label(dense)
    min_px = MIN_FOLD_LENGTH_UM / mpp
    regions[(np.bincount(regions.ravel()) < min_px)[regions]] = 0
    for region in regionprops(regions):
        if region.axis_major_length > max(min_px, MIN_FOLD_ELONGATION * region.axis_minor_length):
            found[region.slice] |= region.image
    return widened(found, 1)
