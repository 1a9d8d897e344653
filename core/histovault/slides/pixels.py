"""What every decoder gives: levels, facts and rectangles of RGB bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from histovault.errors import InputError

WHITE = (255, 255, 255)


class DamagedPixels(InputError):
    """A part of the slide cannot be decoded."""


class Box(NamedTuple):
    """A rectangle in one level's own pixels. It may reach past the edge."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Level:
    """One image of the pyramid."""

    width_px: int
    height_px: int
    downsample: float


@dataclass(frozen=True)
class Header:
    """The only facts that are taken from a slide's metadata: the rest can identify a patient."""

    mpp_x: float | None = None
    mpp_y: float | None = None
    objective_power: float | None = None
    origin_px: tuple[int, int] = (0, 0)


class Read(Protocol):
    """Reads one planned box, from any thread, as (height, width, 3). Raises `DamagedPixels`."""

    def __call__(self, box: Box) -> np.ndarray: ...


class Decoder(Protocol):
    """An open slide file."""

    name: str
    levels: list[Level]
    header: Header

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        """Prepare to read each of these boxes once, about in this order."""

    def close(self) -> None:
        """Let go of the file."""


def positive_number(text: object) -> float | None:
    """A metadata value as a number, or nothing where it is absent or meaningless."""
    try:
        number = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < np.inf else None
