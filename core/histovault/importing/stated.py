"""What the user says about imported files, and how that meets what the files say."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from histovault.errors import InputError, StoreError
from histovault_stores.foreign.parts import ForeignSlide
from histovault_stores.recipe import Recipe

SAME_LENGTH = 0.01
"""Lengths within this share are the same: 256 px at 0.499 and at 0.5 mpp."""
MPP_RANGE = (0.01, 100)


@dataclass(frozen=True)
class StatedFacts:
    """Facts that files may lack. `None` leaves one to the file, or unknown."""

    encoder: str | None = None
    tile_px: int | None = None
    mpp: float | None = None
    slide_mpp: float | None = None

    def __post_init__(self) -> None:
        check_mpp("--mpp", self.mpp)
        check_mpp("--slide-mpp", self.slide_mpp)
        if self.tile_px is not None and self.tile_px < 1:
            raise InputError(
                f"--tile-px {self.tile_px} is no size. Give a tile's side in pixels, such as 256."
            )

    def for_recipe(self, recipe: Recipe) -> dict[str, Any]:
        """The recipe's facts that follow from these."""
        tile_px = self.tile_px or recipe.tile_px
        if self.mpp and not tile_px:
            raise InputError("--mpp gives a tile's size only together with its pixels. Add --tile-px.")
        facts = {
            "encoder": self.encoder,
            "tile_px": self.tile_px,
            "tile_um": self.mpp and self.mpp * (tile_px or 0),
        }
        return {name: value for name, value in facts.items() if value}

    def applied_to(self, slide: ForeignSlide) -> ForeignSlide:
        """The slide with its gaps filled. What its file states is never overruled."""
        facts = self.for_recipe(slide.recipe) | ({"mpp": self.slide_mpp} if self.slide_mpp else {})
        own = vars(slide.record) | vars(slide.recipe)
        if clashes := contradictions(own, facts):
            raise StoreError(f"It states {'; '.join(clashes)}. Correct the option, or leave it out.")
        source = "file" if slide.record.mpp else "option" if self.slide_mpp else None
        return slide.stating(**{name: facts[name] for name in facts if own[name] is None}, mpp_source=source)


def check_mpp(option: str, mpp: float | None) -> None:
    """Refuse a pixel size that no scanner has."""
    if mpp is not None and not MPP_RANGE[0] <= mpp <= MPP_RANGE[1]:
        raise InputError(f"{option} {mpp} is no pixel size. Give microns per pixel, such as 0.25 or 0.5.")


def contradictions(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """The facts that both know, and that differ, as `fact: ours, not theirs`."""

    def same(first: Any, second: Any) -> bool:
        lengths = isinstance(first, float) or isinstance(second, float)
        return math.isclose(first, second, rel_tol=SAME_LENGTH) if lengths else first == second

    known = [name for name in theirs if ours.get(name) is not None and theirs[name] is not None]
    return [
        f"{name}: {ours[name]}, not {theirs[name]}" for name in known if not same(ours[name], theirs[name])
    ]


def with_tile_size(slide: ForeignSlide, recipe: Recipe) -> ForeignSlide:
    """The slide with its tiles' side in level-0 pixels and their corners, if the recipe gives them."""
    bag, record = slide.bag, slide.record
    if not record.tile_level0_px and record.mpp and recipe.tile_um:
        record = replace(record, tile_level0_px=recipe.tile_um / record.mpp)
    if record.centred and record.tile_level0_px and bag.x is not None and bag.y is not None:
        half_px = int(record.tile_level0_px) // 2
        x, y = (np.subtract(centres, np.int64(half_px)) for centres in (bag.x, bag.y))
        bag, record = replace(bag, x=x, y=y), replace(record, centred=None)
    return replace(slide, bag=bag, record=record)
