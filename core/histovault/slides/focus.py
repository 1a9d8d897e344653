"""Measures how well a picture of tissue is in focus."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.fft import dctn

MIN_SHARPNESS = 0.25
"""A tile below this is out of focus. A Gaussian blur of about 1.4 µm leaves so much."""
FOCUS = np.dtype([("sharpness", np.float32), ("telling", bool)])
"""What `focus_of` gives, as a row of an array."""

# Finer detail tells more of the scanner and its JPEG than of the focus.
WORKING_MPP = 1.6
MAX_WORKING_MPP = 2.0
MAX_SCAN_MPP = 0.75
MAX_FACTOR = 255  # so many bytes add up within 16 bits
# The edges of nuclei, and groups of cells.
FINE_CYCLES_PER_UM = (0.165, 0.235)
COARSE_CYCLES_PER_UM = (0.03, 0.065)
MIN_NOISE_CYCLES_PER_PX = 0.56
# From what JPEG leaves to what a poor sensor adds, as variances in grey levels.
NOISE_RANGE = (1.0, 9.0)
MIN_SIDE_PX = 16
MIN_STAIN_CONTRAST = 0.012
# A few tiles do not speak for a slide whose others show nothing to judge.
MIN_JUDGED_SHARE = 0.25


def sharpness(pixels: np.ndarray, mpp: float, scan_mpp: float = 0.0) -> float:
    """The contrast of fine detail over that of coarse detail: 0.4 to 1.2 in focus, near 0 far out of it.

    As a ratio, it does not depend on the strength or the colour of the stain.

    Args:
        pixels: RGB bytes.
        mpp: Their size in micrometres.
        scan_mpp: The size of the scanner's own pixels. A coarse scan is not expected to show fine detail.
    """
    picture, pixel_um = _reduced(pixels, mpp, scan_mpp)
    if min(picture.size) < MIN_SIDE_PX:
        return 0.0
    power = np.square(dctn(np.asarray(picture.convert("L"), np.float32), norm="ortho")).ravel()
    bands = _bands(picture.height, picture.width, pixel_um)
    fine, coarse, corner = (float(power[band].mean()) for band in bands)
    # Noise is as strong in every band, and would pass for detail.
    noise = min(max(corner, NOISE_RANGE[0]), NOISE_RANGE[1])
    # With equal contrast at all scales, power falls as the square of the frequency.
    gain = sum(FINE_CYCLES_PER_UM) / sum(COARSE_CYCLES_PER_UM)
    return gain * math.sqrt(max(fine - noise, 0) / (coarse + noise))


def focus_of(pixels: np.ndarray, mpp: float, scan_mpp: float) -> tuple[float, bool]:
    """A tile's sharpness, and whether it says anything about the focus."""
    value = sharpness(pixels, mpp, scan_mpp)
    return value, value >= MIN_SHARPNESS or shows_structure(pixels, mpp, scan_mpp)


def blurred_share(focus: np.ndarray, tissue_fraction: np.ndarray) -> float:
    """The share of the tissue that is out of focus, from the `FOCUS` of each tile."""
    telling, values = focus["telling"], focus["sharpness"]
    judged = max(tissue_fraction[telling].sum(), MIN_JUDGED_SHARE * tissue_fraction.sum())
    return float(tissue_fraction[telling & (values < MIN_SHARPNESS)].sum() / judged) if judged else 0.0


def shows_structure(pixels: np.ndarray, mpp: float, scan_mpp: float = 0.0) -> bool:
    """Whether the amount of stain varies. Glass, and one flat colour however it is lit, have no focus."""
    picture, _ = _reduced(pixels, mpp, scan_mpp)
    if min(picture.size) < MIN_SIDE_PX:
        return False
    density = -np.log((np.asarray(picture.reduce(4), np.float32) + 1) / 256)
    colour = density - density.mean(axis=2, keepdims=True)
    # A grey stain has only its density to show.
    stain = colour if np.abs(colour).mean() > MIN_STAIN_CONTRAST else density / 3
    # A single border between two flat colours is no structure.
    steps = np.abs(stain[2:, 2:] - stain[:-2, :-2]).max(axis=2)
    return bool(np.mean(steps > MIN_STAIN_CONTRAST) > 1 / 3)


def _reduced(pixels: np.ndarray, mpp: float, scan_mpp: float) -> tuple[Image.Image, float]:
    """The picture at about the working size, and the size that its pixels count as."""
    # Pixels that are too coarse to hold the fine band count as smaller, and so are judged by what they hold.
    mpp /= max(1.0, scan_mpp / MAX_SCAN_MPP, mpp / MAX_WORKING_MPP)
    factor = min(round(WORKING_MPP / mpp), *pixels.shape[:2], MAX_FACTOR)
    height, width = (side // factor * factor for side in pixels.shape[:2])
    # Rows are merged first, since handing Pillow the whole tile costs more than all the rest.
    rows = pixels[:height, :width].reshape(-1, factor, width, 3).sum(axis=1, dtype=np.uint16)
    return Image.fromarray(((rows + factor // 2) // factor).astype(np.uint8)).reduce(
        (factor, 1)
    ), mpp * factor


@lru_cache(maxsize=16)
def _bands(height: int, width: int, pixel_um: float) -> list[np.ndarray]:
    """Where the fine band, the coarse band and the far corner lie in a flattened cosine transform."""
    per_px = np.hypot(np.arange(height)[:, None] / height, np.arange(width) / width).ravel() / 2
    per_um = per_px / pixel_um
    bands = [(low <= per_um) & (per_um < high) for low, high in (FINE_CYCLES_PER_UM, COARSE_CYCLES_PER_UM)]
    return [np.flatnonzero(band) for band in (*bands, per_px > MIN_NOISE_CYCLES_PER_PX)]
