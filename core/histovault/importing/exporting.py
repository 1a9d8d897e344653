"""A feature set as another tool's files."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd
import xxhash

from histovault.errors import InputError, StoreError, unknown_name
from histovault.importing.outcomes import Outcome, outcome_table, outcomes_of
from histovault.importing.stamp_names import stamp_extractor
from histovault.importing.stated import check_mpp, with_tile_size
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet
from histovault_stores.foreign.parts import ForeignSlide
from histovault_stores.foreign.writing import MARK, WRITERS, export_paths, is_exported, unfinished
from histovault_stores.recipe import Recipe

logger = logging.getLogger(__name__)


def export_set(
    feature_set: FeatureSet,
    folder: Path,
    layout: str,
    slide_mpp: float | None,
    overwrite: bool,
    extractor: str | None,
) -> pd.DataFrame:
    """Write each slide that has tiles and is not in the folder yet, and say what happened to each."""
    if layout not in WRITERS:
        raise unknown_name("format", layout, WRITERS)
    check_mpp("--slide-mpp", slide_mpp)
    if extractor and layout != "stamp":
        raise InputError("--extractor is for --format stamp. Leave it out.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    records = {
        slide: replace(record, mpp=record.mpp or slide_mpp) for slide, record in feature_set.records().items()
    }
    paths = {slide: export_paths(layout, folder, slide) for slide in records}
    taken = {path for own in paths.values() for path in own[:1]}
    if len(taken) < len(paths):
        raise InputError(
            f"Two slides of '{feature_set.name}' would get one file name. Rename one with a / in it."
        )
    recipe = feature_set.recipe
    root = {"extractor": extractor or stamp_extractor(recipe)} if layout == "stamp" else {}
    marks = {slide: _mark(layout, root, recipe, record) for slide, record in records.items()}
    files = [path for own in paths.values() for path in own]
    present = {path for place in {path.parent for path in files} for path in place.glob("*")}
    for slide, own in () if overwrite else paths.items():
        if (there := present.intersection(own)) and not is_exported(own, marks[slide]):
            raise InputError(
                f"{min(there)} is there already, and is not of this export. "
                "Name another folder, or pass --overwrite."
            )
    for leftover in unfinished(files, present):
        leftover.unlink(missing_ok=True)
    if recipe.level == "tile" and any(r.tiles and not r.has_coordinates for r in records.values()):
        logger.warning("Slides of '%s' have no coordinates, so their files get none.", feature_set.name)

    def one(slide: str) -> Outcome:
        record = records[slide]
        if record.problem:
            older = " Remove its older files from the folder." if present.intersection(paths[slide]) else ""
            return Outcome(slide, "failed", reason=record.problem + older)
        if record.status == "empty":
            return Outcome(slide, "empty", reason=record.reason)
        if not overwrite and present.issuperset(paths[slide]):
            return Outcome(slide, "cached", record.tiles)
        try:
            placed = with_tile_size(ForeignSlide(feature_set.read(slide), record, recipe), recipe)
            WRITERS[layout](paths[slide], placed.bag, placed.record, recipe, {**root, MARK: marks[slide]})
        except StoreError as error:
            return Outcome(slide, "failed", reason=str(error))
        except OSError as error:
            return Outcome(
                slide, "failed", reason=f"{error}. Check the folder, its permissions and free space."
            )
        return Outcome(slide, "written", record.tiles)

    return outcome_table(outcomes_of("Exporting", one, list(records), None))


def _mark(layout: str, root: dict[str, str], recipe: Recipe, record: SlideRecord) -> str:
    """A hash of all that decides a slide's files."""
    facts = {name: value for name, value in vars(record).items() if value is not None and name != "stale"}
    return xxhash.xxh3_128_hexdigest(
        json.dumps([layout, root, recipe.digest, facts], sort_keys=True).encode()
    )
