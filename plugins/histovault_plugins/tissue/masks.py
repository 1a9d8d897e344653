"""Takes the tissue from the user's own files: QuPath's GeoJSON, or mask images."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from shapely.geometry import shape

from histovault.plugin import InputError, SlideView, TissueMask

EXTENSIONS = (".geojson", ".json", ".png", ".tif", ".tiff", ".jpg")
MASK_MPP = 8.0
MOST_MASK_PIXELS = 25_000_000


def mask_files(slide_id: str, settings: Mapping[str, Any]) -> list[Path]:
    """The one file that is named after the slide."""
    if not settings["folder"]:
        raise InputError("The `masks` finder needs your masks. Add --tissue-set folder=FOLDER.")
    folder = Path(settings["folder"])
    names = [f"{slide_id}{suffix}{extension}" for suffix in ("", "_mask") for extension in EXTENSIONS]
    files = [folder / name for name in names if (folder / name).is_file()]
    if not files:
        raise InputError(f"{folder} has no mask for it. Add {slide_id}.geojson or {slide_id}.png.")
    if len(files) > 1:
        raise InputError(
            f"{folder} has {len(files)} masks for it. Keep one, such as {slide_id}.geojson or .png."
        )
    return files


def find(slide: SlideView, settings: Mapping[str, Any]) -> TissueMask:
    """The mask that the user drew for a slide."""
    (file,) = mask_files(slide.id, settings)
    if file.suffix.endswith("json"):
        classes = {name.strip().casefold() for name in settings["classes"].split(",") if name.strip()}
        return _from_outlines(slide, _outlines(file, classes))
    return _from_picture(slide, file)


def _outlines(file: Path, classes: set[str]) -> list[shapely.Geometry]:
    try:
        document = json.loads(file.read_bytes())
        features = document if isinstance(document, list) else document.get("features", [document])
        shapes = [
            (_class_of(each), shapely.make_valid(shape(each.get("geometry", each)))) for each in features
        ]
    except (ValueError, AttributeError, KeyError, TypeError, shapely.errors.ShapelyError) as error:
        raise InputError(
            f"{file} is not GeoJSON ({error}). Export the annotations from QuPath again."
        ) from None
    # In QuPath, a class whose name ends in a star is one to ignore.
    kept = [outline for name, outline in shapes if (name in classes if classes else not name.endswith("*"))]
    ignored = [
        outline
        for name, outline in shapes
        if name.endswith("*") and name not in classes and name != "region*"
    ]
    kept = kept or [outline for name, outline in shapes if name == "region*" and not classes]
    if shapes and classes and not kept:
        present = ", ".join(sorted({name or "(none)" for name, _ in shapes}))
        raise InputError(f"{file} has no outline of the classes asked for. Its classes: {present}.")
    return list(shapely.get_parts(shapely.union_all(kept).difference(shapely.union_all(ignored))))


def _class_of(feature: Mapping[str, Any]) -> str:
    classification = (feature.get("properties") or {}).get("classification") or ""
    return str(
        classification.get("name", "") if isinstance(classification, dict) else classification
    ).casefold()


def _from_outlines(slide: SlideView, outlines: list[shapely.Geometry]) -> TissueMask:
    downsample = max(MASK_MPP / slide.mpp, np.sqrt(slide.width_px * slide.height_px / MOST_MASK_PIXELS))
    # The centre of each mask pixel, counted as QuPath does from the corner of the scanned area.
    xs = (np.arange(np.ceil(slide.width_px / downsample)) + 0.5) * downsample - slide.origin_px[0]
    ys = (np.arange(np.ceil(slide.height_px / downsample)) + 0.5) * downsample - slide.origin_px[1]
    pixels = np.zeros((len(ys), len(xs)), bool)
    for outline in outlines:
        left, top, right, bottom = outline.bounds
        rows, columns = slice(*np.searchsorted(ys, (top, bottom))), slice(*np.searchsorted(xs, (left, right)))
        shapely.prepare(outline)
        pixels[rows, columns] |= shapely.contains_xy(outline, xs[None, columns], ys[rows, None])
    return TissueMask(pixels, downsample)


def _from_picture(slide: SlideView, file: Path) -> TissueMask:
    with Image.open(file) as picture:
        downsample = slide.width_px / picture.width
        if abs(slide.height_px / downsample - picture.height) > 2 + 0.01 * picture.height:
            raise InputError(
                f"{file} is {picture.width} × {picture.height} px, which is not the shape of the slide "
                f"({slide.width_px} × {slide.height_px}). Export the mask for the whole slide."
            )
        values = np.asarray(picture if len(picture.getbands()) == 1 else picture.convert("RGB"))
        # JPEG leaves faint ripples where there should be zeros.
        pixels = values > (127 if picture.format == "JPEG" else 0)
    return TissueMask(np.atleast_3d(pixels).max(axis=2), downsample)
