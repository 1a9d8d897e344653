"""Finds tissue by how it differs from the slide's own glass, once ink and folds are set aside."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from skimage.filters import threshold_otsu

from histovault.plugin import SlideView, TissueMask
from histovault_plugins.tissue.artefacts import GLASS, Colours, closed, folds, grain_of, ink, opened, widened

OVERVIEW_MPP = 8.0
MAX_SAMPLE_PIXELS = 200_000
# Glass is bright, pale and smooth. Grain is in grey levels.
MIN_GLASS_GREY = 120
MAX_GLASS_SATURATION = 0.3
MAX_GLASS_GRAIN = 0.8
MIN_GLASS_PIXELS = 20
# Otsu splits any histogram, also that of a blank slide or of one that is all tissue. These bounds keep
# the threshold between glass and the palest stain.
SATURATION_THRESHOLDS = (0.03, 0.06)
# A grey or faint stain shows by its grain and its shade: this share of the slide's usual, in grey levels.
SHADE_SHARE = 0.4
SHADE_THRESHOLDS = (3, 18)


def find(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    """The stained area of a slide."""
    pixels, downsample = slide.overview(OVERVIEW_MPP)
    picture = Image.fromarray(pixels)
    grain = grain_of(np.asarray(picture.convert("L"), np.float32))
    # As if on clear glass. What is brighter than the glass is padding, and becomes glass.
    table = np.minimum(np.arange(256) * GLASS / _glass_colour(pixels, grain)[:, None], GLASS)
    colours = Colours.of(picture.point(table.round().astype(int).ravel().tolist()), grain)

    excluded = ink(colours) if settings["remove_ink"] else np.zeros(grain.shape, bool)
    stained = _stained(colours, ~excluded)
    if settings["remove_folds"]:
        excluded |= folds(colours, stained, slide.mpp * downsample)
    # Gaps between cells belong to the tissue. Dust and the line of a coverslip's edge do not.
    return TissueMask(opened(closed(stained, 1), 2) & ~excluded, downsample)


def _glass_colour(pixels: np.ndarray, grain: np.ndarray) -> np.ndarray:
    """The colour of the smooth ground beside the tissue, so that padding further off does not count."""
    grainy = opened(grain > 2 * MAX_GLASS_GRAIN, 3)
    step = 1 + int(np.sqrt(grain.size / MAX_SAMPLE_PIXELS))
    colours, grain, near, grainy = (
        each[::step, ::step] for each in (pixels, grain, widened(grainy, 4), grainy)
    )
    darkest, brightest = colours.min(axis=2), colours.max(axis=2)
    pale = (darkest > MIN_GLASS_GREY) & (darkest > (1 - MAX_GLASS_SATURATION) * brightest)
    smooth = pale & (grain < MAX_GLASS_GRAIN)
    for glass in (smooth & near, smooth & (darkest < 255)):
        if np.count_nonzero(glass) >= MIN_GLASS_PIXELS:
            colour = np.median(colours[glass], axis=0)
            # Tissue is never brighter than its glass. If it is, that was a pool of mucus or a smear of ink.
            if np.count_nonzero((colours[grainy] > 1.04 * colour).any(axis=1)) <= 0.1 * np.count_nonzero(
                grainy
            ):
                return colour
    return np.full(3, GLASS)


def _stained(colours: Colours, allowed: np.ndarray) -> np.ndarray:
    """What has a colour, or is darker than the glass and grainy."""
    saturations = _sample(colours.saturation, allowed)
    if not saturations.size:
        return np.zeros_like(allowed)
    coloured = colours.saturation > np.clip(threshold_otsu(saturations), *SATURATION_THRESHOLDS)
    # Old mounting medium yellows in patches, which are as smooth as the glass.
    coloured &= ~opened((colours.grain < MAX_GLASS_GRAIN / 2) & (colours.saturation < 0.2), 2)

    shade = GLASS - colours.grey
    grainy = (
        allowed & (shade > SHADE_THRESHOLDS[0]) & (colours.grain > np.clip(0.12 * shade, MAX_GLASS_GRAIN, 3))
    )
    usual = np.percentile(_sample(shade, grainy), 25) if grainy.any() else 0
    return (coloured & allowed) | (grainy & (shade > np.clip(SHADE_SHARE * usual, *SHADE_THRESHOLDS)))


def _sample(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    values = values[chosen]
    return values[:: 1 + values.size // MAX_SAMPLE_PIXELS]
