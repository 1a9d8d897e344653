"""A feature set as another tool's files."""

import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd

from histovault.errors import InputError, StoreError, unknown_name
from histovault.importing.outcomes import Outcome, outcome_table, outcomes_of
from histovault.importing.stated import check_mpp
from histovault_stores.feature_set import FeatureSet
from histovault_stores.foreign.writing import WRITERS, export_paths

logger = logging.getLogger(__name__)


def export_set(
    feature_set: FeatureSet, folder: Path, layout: str, slide_mpp: float | None, overwrite: bool
) -> pd.DataFrame:
    """Write each slide that has tiles, and say what happened to each."""
    if layout not in WRITERS:
        raise unknown_name("format", layout, WRITERS)
    check_mpp("--slide-mpp", slide_mpp)
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    records = feature_set.records()
    paths = {slide: export_paths(layout, folder, slide) for slide in records}
    taken = {path for own in paths.values() for path in own[:1]}
    if len(taken) < len(paths):
        raise InputError(
            f"Two slides of '{feature_set.name}' would get one file name. Rename one with a / in it."
        )
    present = {
        path for place in {path.parent for own in paths.values() for path in own} for path in place.glob("*")
    }
    if not overwrite and (
        clash := next((path for own in paths.values() for path in own if path in present), None)
    ):
        raise InputError(f"{clash} is there already. Name another folder, or pass --overwrite.")
    if feature_set.recipe.level == "tile" and any(
        r.tiles and not r.has_coordinates for r in records.values()
    ):
        logger.warning("Slides of '%s' have no coordinates, so their files get none.", feature_set.name)

    def one(slide: str) -> Outcome:
        record = records[slide]
        if record.problem:
            return Outcome(slide, "failed", reason=record.problem)
        if record.status == "empty":
            return Outcome(slide, "empty", reason=record.reason)
        try:
            bag = feature_set.read(slide)
            WRITERS[layout](
                paths[slide], bag, replace(record, mpp=record.mpp or slide_mpp), feature_set.recipe
            )
        except StoreError as error:
            return Outcome(slide, "failed", reason=str(error))
        except OSError as error:
            return Outcome(
                slide, "failed", reason=f"{error}. Check the folder, its permissions and free space."
            )
        return Outcome(slide, "written", len(bag))

    return outcome_table(outcomes_of("Exporting", one, list(records), None))
