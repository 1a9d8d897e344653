"""Takes the tissue from the user's own files: outlines, or mask images."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile
from PIL import Image

from histovault.plugin import InputError, SlideView, TissueMask
from histovault_plugins.tissue.outlines import Outline, class_names, read_outlines

OUTLINE_EXTENSIONS = (".geojson", ".json", ".xml")
EXTENSIONS = (*OUTLINE_EXTENSIONS, ".png", ".tif", ".tiff", ".jpg")
MASK_MPP = 8.0
MAX_MASK_PIXELS = 25_000_000
MAX_DECODED_BYTES = 1 << 30
# People draw a little past the edge. Outlines that lie mostly past it were drawn on something else.
NOTED_OUTSIDE_SHARE, MAX_OUTSIDE_SHARE = 0.05, 0.5


def mask_files(slide_id: str, settings: Mapping[str, Any]) -> list[Path]:
    """The one file that is named after the slide."""
    if not settings["folder"]:
        raise InputError("The `masks` finder needs your masks. Add --tissue-set folder=FOLDER.")
    folder = Path(settings["folder"])
    names = [f"{slide_id}{suffix}{extension}" for suffix in ("", "_mask") for extension in EXTENSIONS]
    files = [folder / name for name in names if (folder / name).is_file()]
    if not files:
        raise InputError(f"{folder} has no mask for it. Add {slide_id}.geojson, .xml or .png.")
    if len(files) > 1:
        listed = ", ".join(file.name for file in files)
        raise InputError(f"{folder} has {len(files)} masks for it: {listed}. Keep one.")
    return files


def find(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    """The mask that the user drew for a slide."""
    (file,) = mask_files(slide.id, settings)
    classes = [set(names) for label in settings["classes"].split(",") if (names := class_names(label))]
    if file.suffix in OUTLINE_EXTENSIONS:
        return _from_outlines(slide, file, classes)
    return _from_picture(slide, file, classes)


def _from_outlines(slide: SlideView, file: Path, classes: list[set[str]]) -> TissueMask:
    outlines = read_outlines(file, slide.origin_px)
    areas = [outline for outline in outlines if outline.area.area]
    if outlines and not areas:
        raise InputError(f"{file} has only points and lines, which enclose nothing. Draw closed outlines.")
    notes = [] if outlines else [f"{file.name} has no outlines."]
    if lines := len(outlines) - len(areas):
        notes.append(f"{lines} of its {len(outlines)} outlines enclose nothing, as points and lines do.")

    kept, ignored = _choose(areas, classes)
    if areas and not kept:
        present = ", ".join(sorted({": ".join(outline.names) or "(none)" for outline in areas}))
        wanted = "the classes asked for" if classes else "tissue, only some to ignore"
        raise InputError(f"{file} has no outline of {wanted}. Its classes: {present[:300]}.")
    if not classes and (unused := len(areas) - len(kept) - len(ignored)):
        notes.append(f"{unused} of its outlines are of the class Region*, and only frame the others.")
    outside = _outside_share(slide, file, [outline.area for outline in (*kept, *ignored)])
    if outside > NOTED_OUTSIDE_SHARE:
        notes.append(f"{outside:.0%} of what its outlines enclose is off the slide.")

    downsample = max(MASK_MPP / slide.mpp, math.sqrt(slide.width_px * slide.height_px / MAX_MASK_PIXELS))
    pixels = _painted(slide, kept, downsample) & ~_painted(slide, ignored, downsample)
    return TissueMask(pixels, downsample, " ".join(notes))


def _choose(outlines: list[Outline], classes: list[set[str]]) -> tuple[list[Outline], list[Outline]]:
    """The outlines to keep, and those to cut out of them."""
    kept: list[Outline] = []
    frames: list[Outline] = []
    ignored = []
    for outline in outlines:
        # In QuPath a class whose name ends in a star is one to ignore, and Region* only frames others.
        starred = {name for name in outline.names if name.endswith("*")}.difference(*classes)
        if starred - {"region*"}:
            ignored.append(outline)
        elif classes:
            kept += [outline] * any(names.issubset(outline.names) for names in classes)
        else:
            (frames if starred else kept).append(outline)
    return kept or frames, ignored


def _outside_share(slide: SlideView, file: Path, areas: list[shapely.Geometry]) -> float:
    """How much of the outlined area is off the slide. Outlines that do not fit the slide are refused."""
    whole = shapely.box(0, 0, slide.width_px, slide.height_px)
    # A frame around the whole slide may be as wide as it likes.
    areas = [area for area in areas if not area.covers(whole)]
    if not areas:
        return 0.0
    inside = shapely.area(shapely.intersection(areas, whole))
    share = float(1 - inside.sum() / shapely.area(areas).sum())
    if share > MAX_OUTSIDE_SHARE or not inside.all():
        left, top, right, bottom = shapely.total_bounds(areas)
        raise InputError(
            f"The outlines in {file} do not fit the slide: they span ({left:.0f}, {top:.0f}) to "
            f"({right:.0f}, {bottom:.0f}), and it has {slide.width_px} × {slide.height_px} px. "
            "Export them from this slide, in its full-size pixels."
        )
    return share


def _painted(slide: SlideView, outlines: list[Outline], downsample: float) -> np.ndarray:
    """The mask pixels whose centre lies in an outline."""
    sides_px = slide.width_px, slide.height_px
    xs, ys = ((np.arange(np.ceil(side / downsample)) + 0.5) * downsample for side in sides_px)
    pixels = np.zeros((len(ys), len(xs)), bool)
    for area in (outline.area for outline in outlines):
        left, top, right, bottom = area.bounds
        rows, columns = slice(*np.searchsorted(ys, (top, bottom))), slice(*np.searchsorted(xs, (left, right)))
        shapely.prepare(area)
        pixels[rows, columns] |= shapely.intersects_xy(area, xs[None, columns], ys[rows, None])
    return pixels


def _from_picture(slide: SlideView, file: Path, classes: list[set[str]]) -> TissueMask:
    try:
        read = _read_tiff if file.suffix.startswith(".tif") else _read_picture
        values, opaque, downsample = read(slide, file)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{file} has too many pixels. Save it smaller, or as a tiled TIFF.") from None
    except Exception as error:  # the codecs' errors share no base class
        raise InputError(f"{file} cannot be read as a picture ({error}). Export the mask again.") from None
    pixels = values.max(axis=2) > 0
    notes = [f"{file.name} is a picture, so `classes` did not apply."] if classes else []
    if opaque is not None and not opaque.all():
        # On a transparent ground, black is a paint too, unless it is the ground of another colour.
        pixels = pixels & opaque if (pixels & opaque).any() else opaque
    elif pixels.all() and (values != values[0, 0]).any():
        notes.append(f"No pixel of {file.name} is zero, so all of the slide counts as tissue.")
    return TissueMask(pixels, downsample, " ".join(notes))


def _read_picture(slide: SlideView, file: Path) -> tuple[np.ndarray, np.ndarray | None, float]:
    """The values as (height, width, channels), where they are not transparent, and their downsample."""
    with Image.open(file) as picture:
        downsample, step = _downsample(slide, file, *picture.size), _step(*picture.size)
        plain = len(picture.getbands()) == 1 and not picture.has_transparency_data
        values = np.asarray(picture if plain else picture.convert("RGBA"))[::step, ::step]
        colours = values[..., None] if plain else values[..., :3]
        # JPEG leaves faint ripples where there should be zeros.
        colours = colours > 127 if picture.format == "JPEG" else colours
    return colours, None if plain else values[..., 3] > 0, downsample * step


def _read_tiff(slide: SlideView, file: Path) -> tuple[np.ndarray, np.ndarray | None, float]:
    """As `_read_picture`, from a level near the size that is needed, a tile at a time."""
    with tifffile.TiffFile(file) as tiff:
        pages = [each.aspage() for top in tiff.pages for each in (top, *(top.aspage().pages or ()))]
        width, height = pages[0].imagewidth, pages[0].imagelength
        downsample = _downsample(slide, file, width, height)
        if any(page.shape == pages[0].shape for page in pages[1:]) or pages[0].imagedepth > 1:
            raise InputError(f"{file} holds several masks of one size. Merge them into one.")
        page, factor = pages[0], 1
        for level in pages[1:]:
            times = round(width / level.imagewidth)
            # A level that was padded, or a label, is not the full picture made smaller.
            exact = (
                max(abs(width - times * level.imagewidth), abs(height - times * level.imagelength)) < times
            )
            if exact and factor < times <= 1.05 * MASK_MPP / slide.mpp / downsample:
                page, factor = level, times
        if math.prod(page.chunks) * page.bitspersample > 8 * MAX_DECODED_BYTES:
            raise InputError(f"{file} is too large to read in one piece. Save it smaller, or in tiles.")

        planes, _, rows, columns, samples = page.shaped
        step = _step(columns, rows)
        values = np.zeros((-(-rows // step), -(-columns // step), planes * samples), page.dtype)
        for block, (plane, _, y, x, _), _ in page.segments(maxworkers=1):
            if block is not None:
                part = block[0, -y % step : rows - y : step, -x % step : columns - x : step]
                corner = values[-(-y // step) :, -(-x // step) :, plane : plane + samples]
                corner[: part.shape[0], : part.shape[1]] = part
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
        colours = values[..., :-1] if has_alpha else values
        colours = colours > 127 if page.compression == tifffile.COMPRESSION.JPEG else colours
    return colours, values[..., -1] > 0 if has_alpha else None, downsample * factor * step


def _downsample(slide: SlideView, file: Path, width: int, height: int) -> float:
    downsample = slide.width_px / width
    if abs(slide.height_px / downsample - height) > 2 + 0.01 * height:
        raise InputError(
            f"{file} is {width} × {height} px, which is not the shape of the slide "
            f"({slide.width_px} × {slide.height_px}). Export the mask for the whole slide."
        )
    return downsample


def _step(width: int, height: int) -> int:
    return math.ceil(math.sqrt(width * height / MAX_MASK_PIXELS))
