"""Decides how far each level of a pyramid is reduced, for every decoder.

A level's size does not tell: some scanners pad every level to whole tiles.
"""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from histovault.errors import InputError
from histovault.slides.pixels import Box, DamagedPixels, Level, Read

Plan = Callable[[Sequence[Box]], Read]

SPACING_ROUNDING = 0.005
# OpenSlide's downsample, the mean ratio of the sides, stands while it misplaces no pixel by more than this.
MAX_DRIFT_PX = 4
MAX_STEP = 16
MAX_GUESSES = 16
WINDOW_PX = 48
MAX_WINDOWS_ACROSS = 32
DETAILED_WINDOWS = 10
MIN_WINDOW_CONTRAST = 4.0
# Below the first, two pictures are the same. Above the second, they show different things.
EXACT_MISMATCH = 0.02
MAX_MISMATCH = 0.6


class StoredLevel(NamedTuple):
    """An image of a slide's file, as the file describes it.

    Attributes:
        plan: Prepares to read boxes of the image's own pixels.
        spacing: Its pixel size, in a unit that all the images share.
        downsample: Given where the format leaves no doubt.
        may_be_scene: Nothing in the file tells it from a scan of another area.
    """

    width_px: int
    height_px: int
    tile_px: tuple[int, int]
    plan: Plan
    spacing: float | None = None
    downsample: float | None = None
    may_be_scene: bool = False


def levels_of(images: Sequence[StoredLevel]) -> dict[int, Level]:
    """The images, largest first, that are levels of the first: by their number, and without their padding."""
    full = finer = images[0]
    levels, finer_downsample = {0: Level(full.width_px, full.height_px, 1.0)}, 1.0
    for number, image in enumerate(images[1:], 1):
        if downsample := image.downsample or _downsample(image, full, finer, finer_downsample):
            width, height = image[:2]
            if not image.downsample and downsample != _size_ratio(image, full):
                width = min(width, math.ceil(full.width_px / downsample))
                height = min(height, math.ceil(full.height_px / downsample))
            levels[number] = Level(width, height, downsample)
            finer, finer_downsample = image._replace(width_px=width, height_px=height), downsample
    return levels


def several_scans() -> InputError:
    """The refusal of a file of which only a part would be embedded."""
    return InputError("The file holds several scans, or spans files. Save each scan as one file of its own.")


def _downsample(image: StoredLevel, full: StoredLevel, finer: StoredLevel, finer_downsample: float) -> float:
    """Where the file leaves a choice, the pixels of the finer level decide. 0 if the image is no level."""
    guesses = _guesses(image, full, finer_downsample)
    alike = same_shape(image[:2], full[:2])
    doubtful = image.may_be_scene or not alike
    if not guesses or (len(guesses) == 1 and not doubtful):
        return guesses[0] if guesses else 0
    too_far = guesses[0] > 2 * MAX_STEP * finer_downsample
    if too_far or not (windows := detailed_windows(image, WINDOW_PX)):
        return guesses[0] if alike else 0
    best, least = guesses[0], mismatch(windows, finer, guesses[0] / finer_downsample)
    for guess in guesses[1:]:
        # A later guess is less likely, so it must be clearly better.
        if least > EXACT_MISMATCH and guess <= MAX_STEP * math.ceil(finer_downsample):
            other = mismatch(windows, finer, guess / finer_downsample)
            if other < min(0.7 * least, MAX_MISMATCH):
                best, least = guess, other
    return 0 if least > MAX_MISMATCH and (doubtful or _is_whole_tiles(image)) else best


def _guesses(image: StoredLevel, full: StoredLevel, finer_downsample: float) -> list[float]:
    """The downsamples that the image's stated spacing and its size allow, likeliest first."""
    ratio, finer = _size_ratio(image, full), round(finer_downsample)
    sides = list(zip(image[:2], full[:2], image.tile_px, strict=True))

    def drift_px(one: float, other: float) -> float:
        return abs(one / other - 1) * max(image[:2])

    def is_rounding(factor: float) -> bool:
        return all(abs(whole / factor - own) < 1 for own, whole, _ in sides)

    def covers(factor: float) -> bool:
        # Level 0 may be padded too.
        enough = all(own + 1 >= (whole - tile) / factor for own, whole, tile in sides)
        return enough and factor > 1.01 * finer_downsample

    stated = image.spacing / full.spacing if image.spacing and full.spacing else 0
    if abs(stated - round(stated)) <= SPACING_ROUNDING * stated:
        stated = round(stated)
    by_spacing = [float(stated)] if stated and covers(stated) else []
    if by_spacing and is_rounding(stated):
        return by_spacing

    nearest = finer * max(2, round(ratio / finer))
    if is_rounding(nearest) and drift_px(ratio, nearest) > MAX_DRIFT_PX:
        ratio = float(nearest)
    by_size = [ratio] if same_shape(image[:2], full[:2]) and ratio > 1.01 * finer_downsample else []
    whole_tiles = _is_whole_tiles(image)
    if is_rounding(nearest) and not whole_tiles and not by_spacing:
        return by_size

    factors = range(finer + 1, min(MAX_STEP * finer, 4096) + 1)
    padded = [
        float(factor)
        for factor in sorted(factors, key=lambda factor: (factor % finer > 0, factor.bit_count() > 1))
        if covers(factor) and all(own <= whole / factor + 2 * max(image.tile_px) for own, whole, _ in sides)
    ]
    unstated = padded + by_size if whole_tiles and not is_rounding(nearest) else by_size + padded
    guesses: list[float] = []
    for guess in by_spacing + unstated:
        if len(guesses) < MAX_GUESSES and all(drift_px(guess, other) > 1 for other in guesses):
            guesses.append(guess)
    return guesses


def _is_whole_tiles(image: StoredLevel) -> bool:
    return image.width_px % image.tile_px[0] == image.height_px % image.tile_px[1] == 0


def _size_ratio(image: StoredLevel, full: StoredLevel) -> float:
    return (full.width_px / image.width_px + full.height_px / image.height_px) / 2


def same_shape(size_px: tuple[int, int], full_px: tuple[int, int]) -> bool:
    """Whether a (width, height) is a reduction of another, but for rounding."""
    aspect = full_px[1] / full_px[0]
    return abs(size_px[1] - aspect * size_px[0]) <= 2 + 2 * aspect


def scattered_boxes(width_px: int, height_px: int, side_px: int) -> list[Box]:
    """Squares from all over an image, in a shuffled order that is always the same."""
    width, height = min(side_px, width_px), min(side_px, height_px)
    lefts, tops = (
        np.linspace(0, length - side, min(length // side, MAX_WINDOWS_ACROSS), dtype=int).tolist()
        for length, side in ((width_px, width), (height_px, height))
    )
    boxes = [Box(left, top, width, height) for top in tops for left in lefts]
    random.Random(0).shuffle(boxes)
    return boxes


def detailed_windows(image: StoredLevel, side_px: int) -> dict[Box, np.ndarray]:
    """A few squares of an image that show something, with their pixels. A blank image has none."""
    boxes = scattered_boxes(image.width_px, image.height_px, side_px)
    read = image.plan(boxes)
    textured: dict[Box, np.ndarray] = {}
    edged: dict[Box, np.ndarray] = {}
    for box in boxes:
        with suppress(DamagedPixels):
            pixels = read(box)
            grey = _grey(Image.fromarray(pixels))
            if grey.std() > MIN_WINDOW_CONTRAST and min(grey.shape) > 2:
                # A single edge may be that of the padding, so it serves only where there is nothing else.
                is_textured = np.mean(np.abs(grey[2:, 2:] - grey[:-2, :-2]) > 2) > 0.25
                (textured if is_textured else edged)[box] = pixels
        if len(textured) == DETAILED_WINDOWS:
            break
    return textured or dict(list(edged.items())[:DETAILED_WINDOWS])


def mismatch(windows: dict[Box, np.ndarray], other: StoredLevel, scale: float, blur_px: int = 2) -> float:
    """0 if the windows show what `other` has at `scale` times their place and size, and 1 if unrelated."""
    boxes = [Box(*(round(value * scale) for value in box)) for box in windows]
    read, errors = other.plan(boxes), []
    for box, pixels in zip(boxes, windows.values(), strict=True):
        with suppress(DamagedPixels):
            size = (max(1, pixels.shape[1] // blur_px), max(1, pixels.shape[0] // blur_px))
            # What lies past the edge of `other` would be padding, of any colour.
            columns = max(0, (other.width_px - box.x) * size[0] // box.width)
            rows = max(0, (other.height_px - box.y) * size[1] // box.height)
            if min(rows, size[1]) * min(columns, size[0]) < size[0] * size[1] / 16:
                errors.append(1.0)
                continue
            ours, theirs = (
                _grey(Image.fromarray(each).resize(size, Image.Resampling.BOX))[:rows, :columns]
                for each in (pixels, read(box))
            )
            errors.append((ours - theirs).var() / (ours.var() + theirs.var() + 1))
    return float(np.mean(errors)) if errors else 0.0


def _grey(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("L"), np.float32)
