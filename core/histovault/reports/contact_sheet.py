"""A page of thumbnails, each with its tissue mask and its tiles."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from histovault.embedding.blur import focus_doubt
from histovault.embedding.outcome import Outcome
from histovault.errors import DamagedError, InputError
from histovault.hardware import core_count
from histovault.progress import progress
from histovault.reports.page import render
from histovault.slides.focus import MIN_SHARPNESS
from histovault.slides.opening import open_slide
from histovault.slides.sources import find_slides
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.feature_set import FeatureSet
from histovault_stores.recipe import Recipe

MAX_SLIDES = 200
MIN_ORDINARY_SLIDES = 40
FEW_TILES_SHARE = 0.1
PICTURE_PX = 480
MASK_COLOUR = (0, 170, 60)
TILE_COLOUR = (0, 50, 190)
BLURRED_COLOUR = (255, 140, 0)
MIN_OUTLINED_TILE_PX = 5


def write_contact_sheet(feature_set: FeatureSet, path: Path, slides: Sequence[str] | None = None) -> Path:
    """Doubtful slides come first. Without `slides`, a large set shows an even sample of the others."""
    records = {name: feature_set.record(name) for name in slides} if slides else feature_set.records()
    usual_tiles = float(np.median([record.tiles for record in records.values() if record.tiles] or [0]))
    doubts = {name: _doubt(record, feature_set.recipe, usual_tiles) for name, record in records.items()}
    doubtful = sorted((name for name in records if doubts[name]), key=lambda name: _urgency(records[name]))
    others = [name for name in records if not doubts[name]]
    shown = doubtful + others
    if not slides and len(shown) > MAX_SLIDES:
        shown = doubtful[: MAX_SLIDES - min(len(others), MIN_ORDINARY_SLIDES)]
        others.sort(key=lambda name: records[name].tiles)
        shown += [others[row] for row in np.linspace(0, len(others) - 1, MAX_SLIDES - len(shown), dtype=int)]

    def card(name: str) -> dict[str, object]:
        record, doubt, picture = records[name], doubts[name], None
        try:
            if not record.problem:
                picture = _picture(feature_set.read(name), record)
        except DamagedError as error:
            doubt = str(error)
        advance()
        return {"slide": name, "record": record, "doubt": doubt, "picture": picture}

    with (
        progress("Drawing", len(shown), "slides") as advance,
        ThreadPoolExecutor(min(8, core_count())) as threads,
    ):
        cards = list(threads.map(card, shown))
    page = render(
        "contact_sheet.html",
        title=f"Feature set {feature_set.name}",
        recipe=feature_set.recipe,
        # Damage to an array shows only when it is read.
        cards=sorted(cards, key=lambda card: not card["doubt"]),
        doubtful=len({*doubtful, *(card["slide"] for card in cards if card["doubt"])}),
        total=len(records),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")
    return path


def _doubt(record: SlideRecord, recipe: Recipe, usual_tiles: float) -> str:
    """Why a slide deserves a look, or nothing."""
    if record.problem:
        return record.problem
    doubt = Outcome.of("", record, "cached", None, recipe.tile_px or 0).reason
    if record.tiles < FEW_TILES_SHARE * usual_tiles and record.tiles:
        doubt += f" It has few tiles: the set's median is {usual_tiles:,.0f}."
    return doubt.strip() or ("" if record.tiles else "It has no tiles.")


def _urgency(record: SlideRecord) -> tuple[bool, bool, float, int]:
    """Sorts unusable slides first, then empty ones, the most blurred and the smallest."""
    blurred = (record.blurred_share or 0) if focus_doubt(record) else 0
    return not record.problem, bool(record.tiles), -blurred, record.tiles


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
        soft = np.zeros(len(bag), bool)
        if bag.sharpness is not None and record.blurred_share:
            soft = bag.sharpness < MIN_SHARPNESS
        corners = np.rint(np.stack([bag.x * scale, bag.y * scale, soft], axis=1))
        for x, y, is_soft in np.unique(corners, axis=0).tolist():
            colour = BLURRED_COLOUR if is_soft else TILE_COLOUR
            if side >= MIN_OUTLINED_TILE_PX:
                draw.rectangle(
                    (x, y, x + side, y + side), fill=(*colour, 90 if is_soft else 25), outline=(*colour, 170)
                )
            else:
                draw.rectangle((x, y, x + max(side - 1, 0), y + max(side - 1, 0)), fill=(*colour, 90))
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
