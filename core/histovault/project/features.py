"""Importing, exporting and keeping feature sets."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from histovault.errors import InputError, StoreError, listing
from histovault.options import check_arguments
from histovault.progress import progress
from histovault.project.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

    from histovault_stores.feature_set import FeatureSet

PathName = str | os.PathLike[str]
_SET_COLUMNS = (
    "name",
    "slides",
    "empty",
    "stale",
    "damaged",
    "tiles",
    "encoder",
    "width",
    "level",
    "tile_um",
    "problem",
)


class FeatureVerbs(Workspace):
    """Importing, exporting and keeping feature sets."""

    def features(self, name: str) -> FeatureSet:
        """Open a feature set. `project.features("r50")["007.1"]` is one slide as an `xarray.Dataset`."""
        return self.store.open(name)

    def feature_sets(self) -> pd.DataFrame:
        """One row for each feature set: its slides, tiles and encoder, or the `problem` with opening it."""
        import pandas as pd

        table = pd.DataFrame([self._summary(name) for name in self.store.names()], columns=_SET_COLUMNS)
        return table.astype(dict.fromkeys(("slides", "empty", "stale", "damaged", "tiles", "width"), "Int64"))

    @check_arguments
    def import_features(
        self,
        files: PathName | Iterable[PathName],
        features: str,
        *,
        encoder: str | None = None,
        tile_px: int | None = None,
        mpp: float | None = None,
        slide_mpp: float | None = None,
        same_recipe_as: str | None = None,
        workers: int | None = None,
    ) -> pd.DataFrame:
        """Bring in features from TRIDENT, CLAM, STAMP, slide2vec or Slideflow, bare arrays, or tables.

        What neither a file nor an argument states stays unknown. A rerun reads only what has changed.

        Args:
            files: Files, or folders that are searched for `.h5`, `.pt`, `.npy` and `.npz` files.
            features: The feature set to make or extend.
            encoder: The encoder's name.
            tile_px: The side of a tile in pixels.
            mpp: The microns per pixel at which the tiles were cut.
            slide_mpp: The microns per pixel of the slides' level 0.
            same_recipe_as: A set whose recipe these features have, by your word. Its models then accept them.
            workers: The number of slides worked on at once.

        Returns:
            For each slide its `status` (`written`, `cached`, `empty` or `failed`), `tiles` and `reason`.
        """
        from histovault.importing.job import Import
        from histovault.importing.sources import find_sources
        from histovault.importing.stated import StatedFacts

        stated = StatedFacts(encoder, tile_px, mpp, slide_mpp)

        @cache
        def imported() -> set[str | None]:
            records = self.features(features).records() if features in self.store else {}
            return {record.source_path for record in records.values()}

        named = [files] if isinstance(files, str | os.PathLike) else files
        sources = find_sources(named, lambda path: str(path) in imported())
        if not sources:
            raise InputError("No feature files were given. Name files, or folders of them.")
        return Import(self.store, features, stated, same_recipe_as).run(sources, workers)

    @check_arguments
    def export_features(
        self,
        name: str,
        folder: PathName,
        format: Literal["trident", "clam", "stamp"] | str,
        *,
        slide_mpp: float | None = None,
        overwrite: bool = False,
        extractor: str | None = None,
    ) -> pd.DataFrame:
        """Write a feature set as the files of another tool. A rerun goes on where it stopped.

        Args:
            name: The feature set.
            folder: Where the files go.
            format: `trident`, `clam` or `stamp`.
            slide_mpp: Microns per level-0 pixel, for slides that lack it, if coordinates change unit.
            overwrite: Write every file again, even in place of one that this export did not make.
            extractor: STAMP's name for the features, by your word. Default: its name where that is known.

        Returns:
            For each slide its `status` (`written`, `cached`, `empty` or `failed`), `tiles` and `reason`.
        """
        from histovault.importing.exporting import export_set

        return export_set(
            self.features(name), Path(folder).expanduser(), format.lower(), slide_mpp, overwrite, extractor
        )

    def verify_features(self, name: str) -> pd.DataFrame:
        """Read every byte of a feature set. The next `embed` or `import` writes damaged slides again.

        Returns:
            For each slide its `status` (`stored`, `empty`, `stale` or `damaged`), `tiles` and `reason`.
        """
        from histovault.importing.outcomes import Outcome, outcome_table

        feature_set, outcomes = self.features(name), []
        feature_set.sweep()
        with progress("Verifying", len(feature_set), "slides") as advance:
            for slide, record in feature_set.verify():
                outcomes.append(Outcome(slide, record.status, record.tiles, record.problem or record.reason))
                advance()
        return outcome_table(outcomes)

    @check_arguments
    def remove_features(self, name: str, *, slides: Iterable[str] | None = None, force: bool = False) -> None:
        """Delete a feature set; or some of its slides, with the vectors that `aggregate` made of them.

        Args:
            name: The feature set.
            slides: Delete only these.
            force: Delete even if a registered model was trained on the set.
        """
        if name in self.store and not force and (versions := self.registry.versions_using(name)):
            raise InputError(
                f"The feature set '{name}' is used by {listing(versions)}. Pass --force to remove it."
            )
        if slides is None:
            self.store.remove(name)
            return
        feature_set, unwanted = self.features(name), [slides] if isinstance(slides, str) else list(slides)
        if absent := sorted(set(unwanted) - set(feature_set.slides())):
            raise InputError(
                f"The feature set '{name}' has no slide {listing(absent)}. `features show` lists them."
            )
        from histovault.training.slide_vectors import discard_vectors

        discard_vectors(self.store, feature_set, unwanted)
        for slide in unwanted:
            feature_set.discard(slide)

    def _summary(self, name: str) -> dict[str, Any]:
        try:
            feature_set = self.features(name)
            records = feature_set.records().values()
        except StoreError as error:
            return {"name": name, "problem": str(error)}
        counts = {
            status: sum(record.status == status for record in records)
            for status in ("empty", "stale", "damaged")
        }
        tiles = sum(record.tiles for record in records if not record.stale)
        return {"name": name, "slides": len(records), **counts, "tiles": tiles, **vars(feature_set.recipe)}
