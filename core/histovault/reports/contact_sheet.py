"""A page of thumbnails, each with its tissue mask and its tiles."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from histovault.errors import DamagedError, InputError
from histovault.hardware import core_count
from histovault.progress import progress
from histovault.reports.page import render
from histovault.slides.opening import open_slide
from histovault.slides.sources import find_slides
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.feature_set import FeatureSet

MOST_SLIDES = 200
PICTURE_PX = 480
MASK_COLOUR = (0, 170, 60)
TILE_COLOUR = (0, 50, 190)
LEAST_OUTLINED_TILE_PX = 5


def write_contact_sheet(feature_set: FeatureSet, path: Path, slides: Sequence[str] | None = None) -> Path:
    """Without `slides`, a large set shows those with the fewest tiles and an even sample of the rest."""
    records = {name: feature_set.record(name) for name in slides} if slides else feature_set.records()
    shown = list(records)
    if not slides and len(shown) > MOST_SLIDES:
        by_tiles, half = sorted(shown, key=lambda name: records[name].tiles), MOST_SLIDES // 2
        shown = by_tiles[:half] + [
            by_tiles[row] for row in np.linspace(half, len(shown) - 1, half, dtype=int)
        ]

    def card(name: str) -> dict[str, object]:
        record, picture = records[name], None
        note = record.problem or record.reason or ""
        try:
            if not record.problem:
                picture = _picture(feature_set.read(name), record)
        except DamagedError as error:
            note = str(error)
        advance()
        return {"slide": name, "record": record, "note": note, "picture": picture}

    with (
        progress("Drawing", len(shown), "slides") as advance,
        ThreadPoolExecutor(min(8, core_count())) as threads,
    ):
        cards = list(threads.map(card, shown))
    page = render(
        "contact_sheet.html",
        title=f"Feature set {feature_set.name}",
        recipe=feature_set.recipe,
        cards=cards,
        total=len(records),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path


def _picture(bag: Bag, record: SlideRecord) -> str | None:
    """A JPEG in base 64, or nothing for features that have no place on a slide."""
    tile = record.tile_level0_px or 1
    if record.width_px and record.height_px and record.coordinate_unit == "px":
        width, height = float(record.width_px), float(record.height_px)
    elif bag.x is not None and bag.y is not None and len(bag):
        width, height = float(bag.x.max() + tile), float(bag.y.max() + tile)
    else:
        return None
    scale = PICTURE_PX / max(width, height, 1)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    picture = _thumbnail(record, size) or Image.new("RGB", size, "white")

    draw = ImageDraw.Draw(picture, "RGBA")
    if bag.x is not None and bag.y is not None:
        side = tile * scale
        for x, y in np.unique(np.rint(np.stack([bag.x, bag.y], axis=1) * scale), axis=0).tolist():
            if side >= LEAST_OUTLINED_TILE_PX:
                draw.rectangle(
                    (x, y, x + side, y + side), fill=(*TILE_COLOUR, 25), outline=(*TILE_COLOUR, 170)
                )
            else:
                draw.rectangle((x, y, x + max(side - 1, 0), y + max(side - 1, 0)), fill=(*TILE_COLOUR, 90))
    if bag.mask_preview is not None and record.mask_downsample:
        preview = Image.fromarray(bag.mask_preview).convert("L")
        step = 1 / (scale * record.mask_downsample)
        stretched = preview.transform(
            size, Image.Transform.AFFINE, (step, 0, 0, 0, step, 0), Image.Resampling.BILINEAR
        )
        inside = np.asarray(stretched) > 127
        core = np.asarray(stretched.filter(ImageFilter.MinFilter(5))) > 127
        picture.paste(MASK_COLOUR, mask=Image.fromarray(inside & ~core))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()


def _thumbnail(record: SlideRecord, size: tuple[int, int]) -> Image.Image | None:
    """The slide itself, if it is still where it was."""
    if record.imported_from or not record.source_path or not record.mpp or not record.width_px:
        return None
    with suppress(InputError), open_slide(find_slides(record.source_path)[0], record.mpp) as slide:
        if (slide.width_px, slide.height_px) == (record.width_px, record.height_px):
            pixels, _ = slide.overview(slide.mpp * record.width_px / size[0] / 1.5)
            return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
    return None
