"""Finds the features that a model is to score, embedding raw slides by its own recipe where needed."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault.embedding.blur import focus_refusal
from histovault.embedding.method import settle
from histovault.embedding.reuse import is_untouched
from histovault.embedding.settings import EmbedSettings
from histovault.errors import InputError, listing
from histovault.slides.sources import SlideFile, SlideInputs, find_slides
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet

if TYPE_CHECKING:
    from histovault.project.embedding import EmbeddingVerbs
    from histovault.training.saved import SavedModel

WORKER_LAUNCH_S = 0.5
FEATURE_FILES = (".h5", ".hdf5", ".pt", ".pth", ".npy", ".npz")
# The other settings of `embed` belong to the recipe, which is the model's to say.
RUN_SETTINGS = (
    "slide_mpp",
    "weights",
    "trust_remote_code",
    "tissue_settings",
    "replace",
    "keep_blurred",
    "workers",
    "scheduler",
    "device",
    "precision",
    "batch",
    "read_timeout",
)

Troubles = Mapping[str, tuple[str, str]]


@dataclass(frozen=True)
class Inputs:
    """Slides in one feature set.

    Attributes:
        feature_set: Its recipe is the model's.
        records: The slides that can be scored.
        troubles: For each other slide, its status (`empty` or `failed`) and the reason.
    """

    feature_set: FeatureSet
    records: Mapping[str, SlideRecord]
    troubles: Troubles

    @property
    def slides(self) -> list[str]:
        """All of them, sorted."""
        return sorted({*self.records, *self.troubles})

    def check_unchanged(self) -> None:
        """Call it after reading the slides: another job may have put other files under their names."""
        for slide, record in self.feature_set.records(self.records).items():
            if not record.damage and record.features_digest != self.records[slide].features_digest:
                raise _replaced(slide, self.feature_set.name)


@dataclass(frozen=True)
class Finder:
    """Gets a model its inputs.

    Attributes:
        project: Where features are kept.
        saved: The model.
        features: The feature set that the user named, if any.
        settings: How to run an embedding.
    """

    project: EmbeddingVerbs
    saved: SavedModel
    features: str | None
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        if refused := sorted(self.settings.keys() - set(RUN_SETTINGS)):
            raise InputError(
                f"Slides are embedded by the model's own recipe, so '{refused[0]}' cannot be set. "
                f"These can: {', '.join(RUN_SETTINGS)}."
            )

    def find(self, slides: SlideInputs | None) -> Inputs:
        """Paths are embedded, and ids looked up. `None` stands for the whole feature set."""
        if slides is None:
            return self.stored(None)
        names = [slides] if isinstance(slides, str | os.PathLike) else list(slides)
        if files := [name for name in names if str(name).lower().endswith(FEATURE_FILES)]:
            raise InputError(
                f"{files[0]} holds features of an unknown recipe. Bring it in with `histovault import FILE "
                f"--features NEW --same-recipe-as {self.saved.features}`, then give --features NEW."
            )
        if not names or any(Path(name).expanduser().exists() for name in names):
            return self.embedded(names)
        ids, name = list(map(str, names)), self.features or self.saved.features
        if name not in self.project.store or not self.project.store.open(name).records(ids):
            raise InputError(
                f"There is no file {listing(ids, 3)}, and no such slide in the feature set '{name}'. "
                "Check the path, or name the slide's feature set with --features."
            )
        return self.stored(ids)

    def stored(self, slides: Sequence[str] | None) -> Inputs:
        """Slides of the user's feature set, or else of the one that the model was trained on."""
        feature_set = self.project.store.open(self.features or self.saved.features)
        self.saved.check_recipe(feature_set.recipe)
        return _read(feature_set, slides, {})

    def embedded(self, paths: Sequence[str | os.PathLike[str]]) -> Inputs:
        """Raw slides. They never go into the training set unasked, but are not embedded twice either."""
        if paths and self.saved.recipe.probe is None:
            raise InputError(
                f"The model's features, '{self.saved.features}', were imported, so it cannot embed slides. "
                "Name stored slides by id, or their table with --cohort. For new slides, make features with "
                f"the same tool, run `histovault import FILES --features NEW --same-recipe-as "
                f"{self.saved.features}`, then give --features NEW."
            )
        files = find_slides(paths)
        scratch = self._scratch_name()
        if self.features in self.project.store:
            self.saved.check_recipe(self.project.store.open(str(self.features)).recipe)
        for name in [self.features] if self.features else [self.saved.features, scratch]:
            if inputs := self._kept(name, files):
                return self._in_focus(inputs)
        with self._loading_meanwhile():
            return self._in_focus(self._embed(paths, files, self.features or scratch))

    def _in_focus(self, inputs: Inputs) -> Inputs:
        """A blurred slide fails even if an earlier command was told to keep its features."""
        if self.settings.get("keep_blurred"):
            return inputs
        refusals = {slide: focus_refusal(record.blurred_share) for slide, record in inputs.records.items()}
        failed = {slide: ("failed", refusal) for slide, refusal in refusals.items() if refusal}
        return _sort_out(inputs.feature_set, inputs.records, {**inputs.troubles, **failed})

    def overlapping(self, file: SlideFile, record: SlideRecord, overlap: float) -> Inputs:
        """A raw slide on a finer grid than the model's, at its record's pixel size. For pictures only."""
        finder = replace(self, settings={**self.settings, "slide_mpp": record.mpp, "keep_blurred": True})
        name = f"{self._scratch_name()}-overlap-{overlap:g}"
        return finder._embed([file.path], [file], name, overlap=overlap)

    @contextmanager
    def _loading_meanwhile(self) -> Iterator[None]:
        """A worker takes seconds to start, on one core. Importing torch here in that time costs nothing."""
        import histovault.embedding.job  # noqa: F401 (first, so that the worker's start waits for nothing)

        def load() -> None:
            with suppress(Exception):  # scoring will raise it again
                self.saved.prepare()

        loader = threading.Timer(WORKER_LAUNCH_S, load)
        if self.settings.get("workers") != 0:
            loader.start()
        try:
            yield
        finally:
            loader.cancel()
            if loader.is_alive():
                loader.join()

    def _embed(self, paths: SlideInputs, files: Sequence[SlideFile], name: str, **overlap: float) -> Inputs:
        # In a set of our own, a slide may take the place of another file's that had its name.
        settings = {**self.settings, **overlap, **({} if name == self.features else {"replace": True})}
        outcomes = self.project.embed_like(self.saved.recipe, paths, name, **settings)
        failed = outcomes[outcomes["status"] == "failed"]
        troubles = {row.slide: ("failed", row.reason) for row in failed.itertuples()}
        inputs = _read(self.project.store.open(name), [file.id for file in files], troubles)
        for file in files:
            if file.id in inputs.records and not is_from(inputs.records[file.id], file):
                raise _replaced(file.id, name)
        return inputs

    def _scratch_name(self) -> str:
        """The set that keeps new slides' features, for all models of one recipe."""
        return f"predicted-{self.saved.recipe.digest[:8]}"

    def _kept(self, name: str, files: Sequence[SlideFile]) -> Inputs | None:
        """The slides of a set that has these very files, by the model's recipe. Then no worker need start."""
        store, settings = self.project.store, EmbedSettings.of(self.settings)
        if name not in store or self.saved.recipe.differences(store.open(name).recipe):
            return None
        feature_set = store.open(name)
        records = feature_set.records(file.id for file in files)
        if len(records) < len(files) or self.saved.recipe.level == "slide":
            return None
        method = settle(self.project.catalogue, None, settings, self.saved.recipe)
        untouched = all(is_untouched(records[file.id], file, method, settings.slide_mpp) for file in files)
        return _sort_out(feature_set, records, {}) if untouched else None


def is_from(record: SlideRecord, file: SlideFile) -> bool:
    """Whether stored features were made from this file's content."""
    return record.stamp == file.stamp() or record.fingerprint == file.fingerprint()


def _read(feature_set: FeatureSet, slides: Sequence[str] | None, failed: Troubles) -> Inputs:
    records = feature_set.records(slides)
    absent = "failed", f"It is no file, and no slide of the feature set '{feature_set.name}'."
    return _sort_out(
        feature_set, records, {**dict.fromkeys(set(slides or ()) - records.keys(), absent), **failed}
    )


def _sort_out(feature_set: FeatureSet, records: Mapping[str, SlideRecord], failed: Troubles) -> Inputs:
    unusable = {
        slide: ("failed", why) if (why := record.problem) else ("empty", record.reason or "It has no tiles.")
        for slide, record in records.items()
        if record.status != "stored"
    }
    troubles = {**unusable, **failed}
    return Inputs(
        feature_set, {slide: records[slide] for slide in records if slide not in troubles}, troubles
    )


def _replaced(slide: str, features: str) -> InputError:
    return InputError(
        f"Another job put a different slide '{slide}' into the feature set '{features}' meanwhile. "
        "Run the command again, and give each job its own --features."
    )
