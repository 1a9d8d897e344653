"""Using a model on slides."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault.cohort.options import TableOptions
from histovault.errors import InputError
from histovault.options import check_arguments
from histovault.project.embedding import EmbeddingVerbs
from histovault.project.models import ModelVerbs

if TYPE_CHECKING:
    from histovault.cohort.cohort import Cohort
    from histovault.cohort.loading import CohortSource
    from histovault.prediction.heat import Heatmap
    from histovault.prediction.inputs import Finder
    from histovault.prediction.scores import Predictions
    from histovault.slides.sources import SlideInputs
    from histovault_registry.version import Version


class PredictionVerbs(ModelVerbs, EmbeddingVerbs):
    """Using a model on slides."""

    @check_arguments
    def predict(
        self,
        model: str,
        slides: SlideInputs | None = None,
        *,
        features: str | None = None,
        cohort: CohortSource | Sequence[CohortSource] | None = None,
        table_options: TableOptions | None = None,
        **settings: Any,
    ) -> Predictions:
        """Score slides with a version's fold ensemble.

        Args:
            model: `NAME`, `NAME@VERSION` or `NAME@ALIAS`.
            slides: Slide files, folders or tables of paths, which are embedded by the model's recipe;
                or the ids of stored slides. Default: the cohort's slides, else all of `features`.
            features: Where stored slides are, and where new ones are kept. By default stored slides are
                sought in the model's own set, and new ones kept in a set named `predicted-…`.
            cohort: Tables that give each slide's patient, and any covariates that the model takes.
                Each patient is then scored too.
            table_options: How to read them.
            **settings: How to run the embedding, as for `embed`: `slide_mpp`, `weights`, `workers` and so on.
        """
        if slides is None and features is None and cohort is None:
            raise InputError("There is nothing to score. Name slides, a --features set or a --cohort.")
        from histovault.cohort.loading import load_cohort
        from histovault.prediction.scores import patients_of, predict

        patients = None if cohort is None else load_cohort(cohort, table_options)
        version, finder = self._finder(model, features, patients, settings)
        if patients is not None and slides is None:
            patients = patients.match(self.store.open(features or finder.saved.features).slides())
            inputs = finder.stored([slide for own in patients.slides.values() for slide in own])
        else:
            inputs = finder.find(slides)
            patients = None if patients is None else patients_of(patients, inputs.slides)
        if not inputs.slides:
            raise InputError(f"The feature set '{inputs.feature_set.name}' has no slides. Embed some first.")
        return predict(version, finder.saved, inputs, patients)

    @check_arguments
    def heatmap(
        self,
        model: str,
        slide: str | os.PathLike[str],
        *,
        out: str | os.PathLike[str] | None = None,
        overlap: float = 0,
        target: str | None = None,
        features: str | None = None,
        cohort: CohortSource | Sequence[CohortSource] | None = None,
        table_options: TableOptions | None = None,
        **settings: Any,
    ) -> Heatmap:
        """Draw where a version looks on a slide: an overlay, a sheet of tiles, and GeoJSON for QuPath.

        Args:
            model: `NAME`, `NAME@VERSION` or `NAME@ALIAS`.
            slide: A slide file, or the id of a stored slide whose file is still in its place.
            out: A folder, or the overlay's own name ending in `.png`. Default: inside the project.
                In a folder, the files of another model, target or slide are never replaced.
            overlap: For a smoother overlay, such as 0.85, which embeds 44 times as many tiles.
            target: One of several targets, or a class as `TARGET=CLASS`. Default: the first, and the
                likeliest class.
            features: As for `predict`. Imported features are found by the file's name.
            cohort: As for `predict`, if the model takes covariates.
            table_options: How to read it.
            **settings: As for `predict`.
        """
        from histovault.cohort.loading import load_cohort
        from histovault.prediction.heat import Subject, draw, locate
        from histovault.prediction.scores import patients_of
        from histovault_stores.names import key_of

        patients = None if cohort is None else load_cohort(cohort, table_options)
        version, finder = self._finder(model, features, patients, settings)
        inputs, file = locate(finder, slide)
        patients = None if patients is None else patients_of(patients, [file.id])
        finer = finder.overlapping(file, inputs.records[file.id], overlap) if overlap else None
        place = Path(out or self.path / "heatmaps" / f"{key_of(version.name)}@{version.number}").expanduser()
        subject = Subject(version, finder.saved, inputs, file, patients)
        return draw(subject, finer, target, place.absolute(), settings.get("slide_mpp"))

    def _finder(
        self, model: str, features: str | None, cohort: Cohort | None, settings: Mapping[str, Any]
    ) -> tuple[Version, Finder]:
        """Open a version, and refuse before any embedding if it lacks its plugin or its covariates."""
        from histovault.prediction.inputs import Finder

        version = self.registry.resolve(model)
        version.log_warnings()
        saved = self._saved_model(version)
        saved.device = settings.get("device", "auto")
        saved.check_plugin()
        saved.check_unprobed(self.store)
        for covariate in saved.covariates.values():
            covariate.encode(None if cohort is None else cohort.table.iloc[:0], 0)
        return version, Finder(self, saved, features, settings)
