"""Tells fluorescence from brightfield. Encoders know only dark stain on bright glass."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from scipy import ndimage

from histovault.errors import InputError
from histovault.slides.geometry import scattered_boxes
from histovault.slides.pixels import DamagedPixels
from histovault.slides.slide import Slide

FLUORESCENT = re.compile(
    r"fluor|dark.?field|dapi|hoechst|fitc|tritc|rhodamin|texas.?red|txred|alexa|[gyrc]fp\b|mcherry"
    r"|\b(cy|opal|af|atto)[ -]?\d",
    re.IGNORECASE,
)
TRANSMITTED = re.compile(r"bright.?field|transmi", re.IGNORECASE)
GLANCES = 9
OVERVIEW_PX = 1024
MIN_OVERVIEW_MPP = 4.0
# Grey levels: of unscanned padding, below any stain, of an unlit ground, of pale tissue and of glass.
BLACK, DIM, DARK, PALE, GLASS = 8, 32, 48, 140, 170
MIN_LIT_SHARE = 1e-4
MAX_FLAT_RANGE = 12
MIN_GLASS_SHARE = 0.01
MIN_GROUND_SHARE, MAX_VIGNETTE_SHARE = 0.1, 0.5
# A circle's outline turns at 0.6 of its steps, and the outline of padding only at the corners of tiles.
MIN_TURNING_SHARE = 0.3


def not_brightfield(sign: str) -> InputError:
    """The refusal, with what gave the slide away."""
    return InputError(f"The slide is not brightfield: {sign}. Embed only scans of stain on bright glass.")


def check_stated_light(statements: Iterable[object]) -> None:
    """Refuse a slide by what its file says of one channel's name, dye or lighting."""
    text = " ".join(map(str, statements))
    # Some converters call every lamp epifluorescent, and name the channel truly.
    if (word := FLUORESCENT.search(text)) and not TRANSMITTED.search(text):
        named = "fluorescence" if word[0].lower() == "fluor" else word[0]
        raise not_brightfield(f"its metadata names {named}")


def check_brightfield(slide: Slide) -> None:
    """Refuse a slide by its pixels. For nearly every brightfield slide, a few glances are enough."""
    number, level = len(slide.decoder.levels) - 1, slide.decoder.levels[-1]
    boxes = scattered_boxes(level.width_px, level.height_px, 32)[:GLANCES]
    read, pale = slide.decoder.plan(number, boxes), 0
    for box in boxes:
        with suppress(DamagedPixels):
            pale += bool(np.median(read(box)) > PALE)
        if 2 * pale > len(boxes):
            return
    mpp = max(MIN_OVERVIEW_MPP, slide.mpp * max(slide.width_px, slide.height_px) / OVERVIEW_PX)
    check_picture(slide.overview(mpp)[0])
    slide.blind_spots.clear()


def check_picture(pixels: np.ndarray) -> None:
    """Refuse an overview that shows light on a dark ground. Black alone may be where nothing was scanned."""
    brightest, darkest = pixels.max(axis=2), pixels.min(axis=2)
    local_range = ndimage.morphological_gradient(brightest, size=3)
    dark, flat = _patches(brightest < DARK), local_range <= MAX_FLAT_RANGE
    lit = (brightest > BLACK) & ~(dark & (local_range <= 1))
    if lit.mean() < MIN_LIT_SHARE or _patches(flat & (darkest > GLASS))[lit].mean() >= MIN_GLASS_SHARE:
        return
    weakest, middle, strongest = np.median(np.sort(pixels[lit]), axis=0)
    # Every stain lets light of more than one colour through, and a little of all three.
    no_stain = strongest < DIM or middle < strongest / 5 or np.percentile(darkest[lit], 90) < 2
    across, down = dark[:, 1:] ^ dark[:, :-1], dark[1:] ^ dark[:-1]
    ragged = np.sum(across[1:] ^ across[:-1]) > MIN_TURNING_SHARE * (across.sum() + down.sum())
    ground = _patches(dark & flat).mean() if ragged else 0
    if no_stain or ground > (MAX_VIGNETTE_SHARE if weakest > PALE else MIN_GROUND_SHARE):
        raise not_brightfield("it shows light on a dark ground, as fluorescence does")


def _patches(mask: np.ndarray) -> np.ndarray:
    """A mask without its specks and threads."""
    return ndimage.grey_opening(mask, size=5)
