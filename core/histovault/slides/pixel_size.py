"""Decides a slide's micrometres per pixel. It is never guessed."""

from typing import NamedTuple

from histovault.errors import InputError
from histovault.slides.pixels import Header

# From a 100× oil lens to a 5× scan.
PLAUSIBLE_MPP = (0.07, 2.1)
# Pixel size times objective power is about 10. 20× at 0.25 mpp passes; a tag ten times off does not.
PLAUSIBLE_MPP_TIMES_POWER = (2.0, 45.0)
STATED_MPP_RANGE = (0.01, 100.0)
MOST_PIXEL_ASPECT = 1.02


class PixelSize(NamedTuple):
    """A pixel size, and who gave it: `slide`, `column` or `option`."""

    mpp: float
    source: str


def choose_pixel_size(header: Header, column_mpp: float | None, option_mpp: float | None) -> PixelSize:
    """The slide's row in a table wins, then the slide's own plausible value, then the run's option.

    The option comes last so that giving it for one bad slide cannot spoil the good ones beside it.
    """
    if column_mpp is not None:
        return PixelSize(check_stated_mpp(column_mpp, "The mpp column"), "column")
    doubt = _doubt(header)
    if header.mpp_x and not doubt:
        return PixelSize(header.mpp_x, "slide")
    if option_mpp is not None:
        return PixelSize(check_stated_mpp(option_mpp, "--slide-mpp"), "option")
    raise InputError(
        f"{doubt} Give the true one with --slide-mpp, or in an `mpp` column of a table of paths."
    )


def check_stated_mpp(mpp: float, where: str) -> float:
    """Refuse a value that cannot be micrometres per pixel."""
    if not STATED_MPP_RANGE[0] <= mpp <= STATED_MPP_RANGE[1]:
        raise InputError(
            f"{where} is {mpp:g}. Give micrometres per pixel: about 0.25 at 40×, and 0.5 at 20×."
        )
    return mpp


def _doubt(header: Header) -> str:
    mpp, power = header.mpp_x, header.objective_power
    if mpp is None:
        return "The slide states no pixel size."
    if not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
        return f"The slide states a pixel size of {mpp:.4g} µm, which no scanner has."
    if power and not PLAUSIBLE_MPP_TIMES_POWER[0] < mpp * power < PLAUSIBLE_MPP_TIMES_POWER[1]:
        return f"The slide states a pixel size of {mpp:.4g} µm, which does not fit its {power:g}× objective."
    if header.mpp_y and not 1 / MOST_PIXEL_ASPECT < mpp / header.mpp_y < MOST_PIXEL_ASPECT:
        return f"The slide states a pixel size that is not square: {mpp:.4g} by {header.mpp_y:.4g} µm."
    return ""
