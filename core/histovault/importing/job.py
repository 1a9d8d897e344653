"""One import: settle the set's recipe, then store each slide that fits it."""

from __future__ import annotations

import errno
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from histovault.errors import InputError, StoreError
from histovault.importing.outcomes import Outcome, outcome_table, outcomes_of
from histovault.importing.sources import Source
from histovault.importing.stated import StatedFacts, contradictions, with_tile_size
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.feature_set import FeatureSet
from histovault_stores.foreign.parts import ForeignSlide
from histovault_stores.foreign.tensors import sidecar_of
from histovault_stores.group import digest_of
from histovault_stores.precision import all_finite
from histovault_stores.recipe import Recipe
from histovault_stores.store import FeatureStore

VOTERS = 5
MEASURABLE_FACTS = ("width", "level", "tile_um", "tile_px")
CONFIG_FACTS = ("preprocessing", "tile_um", "tile_px")
STATED_FACTS = ("encoder", "tile_um", "tile_px")


@dataclass
class Import:
    """Imports slides into the set `name`. With `same_recipe_as`, under the recipe of that set."""

    store: FeatureStore
    name: str
    stated: StatedFacts
    same_recipe_as: str | None = None
    _loaded: dict[str, ForeignSlide | StoreError] = field(default_factory=dict, init=False)

    def run(self, sources: Sequence[Source], threads: int | None = None) -> pd.DataFrame:
        """Import the slides that are not stored yet, and say what happened to each."""
        vouched = self.store.open(self.same_recipe_as).recipe if self.same_recipe_as else None
        existing = self._existing(vouched)
        before = existing.records(source.slide for source in sources) if existing else {}
        if existing and self.stated.mpp and not self.stated.tile_px:
            self.stated = replace(self.stated, tile_px=existing.recipe.tile_px)
        stamps = {path: _stamp(path) for path in {source.path for source in sources}}
        outcomes, pending = [], []
        for source in sources:
            record = before.get(source.slide)
            if record and self._stands(record, source.path, stamps[source.path]):
                outcomes.append(_stored(source.slide, record, "cached"))
            else:
                pending.append(source)
        usual = self._usual_recipe(pending) if vouched or not existing else None
        feature_set = existing or (self._created(usual, vouched) if usual else None)
        if feature_set is None:
            return outcome_table([self._without_a_set(source) for source in pending])
        # The user's word covers another tool's names, but the files must still agree.
        expected = usual if vouched and usual else replace(feature_set.recipe, unknowns_id=None)

        def one(source: Source) -> Outcome:
            older = before.get(source.slide)
            try:
                slide = self._fitted(source, feature_set, expected)
                _refuse_replacing_another(source, slide, older)
                if older and older.mpp_source == "option" and not slide.record.mpp:
                    slide = slide.stating(mpp=older.mpp, mpp_source="option")
                slide = with_tile_size(slide, feature_set.recipe)
                stamp = f"{stamps[source.path]}:{self.stated.slide_mpp or ''}"
                record = replace(slide.record, stamp=stamp, source_path=str(source.path))
                return _stored(source.slide, feature_set.write(source.slide, slide.bag, record), "written")
            except StoreError as error:
                if stamps[source.path] and not _is_machine_fault(error):
                    faults[source] = str(error)
                return Outcome(source.slide, "failed", reason=str(error))

        faults: dict[Source, str] = {}
        outcomes += outcomes_of("Importing", one, pending, threads)
        stale = _mark_stale(feature_set, before, faults, stamps)
        return outcome_table([stale.pop(outcome.slide, outcome) for outcome in outcomes] + [*stale.values()])

    def _stands(self, record: SlideRecord, path: Path, stamp: str) -> bool:
        """Whether a stored slide came from this very file. A pixel size stated earlier is kept."""
        stored_stamp, _, slide_mpp = (record.stamp or "").rpartition(":")
        same_file = (stored_stamp, record.source_path) == (stamp, str(path))
        return same_file and not record.stale and str(self.stated.slide_mpp or slide_mpp) == slide_mpp

    def _existing(self, vouched: Recipe | None) -> FeatureSet | None:
        if self.name not in self.store:
            return None
        recipe = self.store.open(self.name).recipe
        if not vouched and recipe.unknowns_id is None:
            raise InputError(
                f"The feature set '{self.name}' has a known recipe, and that of imported files is not known. "
                f"Use another name or, if you know it is the same, add --same-recipe-as '{self.name}'."
            )
        return self.store.create(self.name, vouched or replace(recipe, **self._new_facts(recipe)))

    def _new_facts(self, recipe: Recipe) -> dict:
        facts = self.stated.for_recipe(recipe)
        return {
            name: value
            for name, value in facts.items()
            if getattr(recipe, name) is None or contradictions(vars(recipe), {name: value})
        }

    def _load(self, source: Source) -> ForeignSlide | StoreError:
        """The slide with the stated facts, or why it cannot be had."""
        if source.slide in self._loaded:
            return self._loaded.pop(source.slide)
        try:
            slide = source.load()
        except StoreError as error:
            return error
        try:
            return self.stated.applied_to(slide) if len(slide.bag) else slide
        except (StoreError, InputError) as error:
            return StoreError(f"{source.path}: {error}")

    def _usual_recipe(self, sources: Sequence[Source]) -> Recipe | None:
        """The commonest recipe among a few of the files, so that one odd file does not fail the others."""
        spread = sources[:: max(1, len(sources) // VOTERS)][:VOTERS]
        recipes: list[Recipe] = []
        for number, source in enumerate([*spread, *sources]):
            if recipes and number >= len(spread):
                break
            slide = self._load(source)
            if number < len(spread):
                self._loaded[source.slide] = slide
            if isinstance(slide, ForeignSlide) and len(slide.bag) and all_finite(slide.bag.features):
                recipes.append(
                    replace(slide.recipe, source=f"imported from {slide.record.imported_from} files")
                )
        votes = Counter(recipe.digest for recipe in recipes)
        return max(recipes, key=lambda recipe: votes[recipe.digest], default=None)

    def _created(self, usual: Recipe, vouched: Recipe | None) -> FeatureSet:
        if vouched:
            if clashes := _measurable_differences(usual, vouched):
                raise InputError(
                    f"These files cannot have the recipe of '{self.same_recipe_as}'. They have "
                    f"{'; '.join(clashes)}. Leave out --same-recipe-as."
                )
            word = f"{usual.source}; the same recipe as '{self.same_recipe_as}', by the user's word"
            return self.store.create(self.name, replace(vouched, source=word))
        try:
            return self.store.create(self.name, replace(usual, unknowns_id=secrets.token_hex(16)))
        except StoreError:
            # Another job may have made the set since this one looked.
            if made_meanwhile := self._existing(None):
                return made_meanwhile
            raise

    def _without_a_set(self, source: Source) -> Outcome:
        slide = self._load(source)
        if isinstance(slide, StoreError):
            return Outcome(source.slide, "failed", reason=str(slide))
        if len(slide.bag):
            reason = f"{source.path} holds NaN or infinite values. Extract it again, in float32 if need be."
            return Outcome(source.slide, "failed", reason=reason)
        return Outcome(source.slide, "empty", reason=slide.record.reason)

    def _fitted(self, source: Source, feature_set: FeatureSet, expected: Recipe) -> ForeignSlide:
        slide = self._load(source)
        if isinstance(slide, StoreError):
            raise slide
        if not len(slide.bag):
            return replace(slide, bag=Bag(np.empty((0, feature_set.recipe.width))))
        if slide.record.imported_from == "Slideflow":
            # A set that was begun without `bags_config.json` takes the same bags with it.
            unknown: dict = {name: None for name in CONFIG_FACTS if getattr(expected, name) is None}
            slide = replace(slide, recipe=replace(slide.recipe, **unknown))
        # What neither the file nor an option states is as the set has it.
        unstated = [name for name in STATED_FACTS if getattr(slide.recipe, name) is None]
        slide = slide.stating(**{name: getattr(expected, name) for name in unstated})
        differences = _measurable_differences(slide.recipe, feature_set.recipe) or slide.recipe.differences(
            expected
        )
        if differences:
            raise StoreError(
                f"{source.path} does not fit the feature set '{self.name}'. It has {'; '.join(differences)}. "
                "Import it under another name, or state what is unknown with --encoder, --tile-px and --mpp, "
                "or with --same-recipe-as."
            )
        return slide


def _measurable_differences(ours: Recipe, theirs: Recipe) -> list[str]:
    return contradictions(vars(ours), {name: getattr(theirs, name) for name in MEASURABLE_FACTS})


def _stored(slide: str, record: SlideRecord, status: str) -> Outcome:
    return Outcome(slide, status if record.tiles else "empty", record.tiles, record.reason)


def _stamp(path: Path) -> str:
    """The sizes and times of change of a file and its coordinates. Nothing if it cannot be reached."""
    file = path if path.exists() else Path(str(path).partition("#")[0])  # a workbook's sheet
    with suppress(OSError):
        found = [part.stat() for part in (file, sidecar_of(file)) if part]
        return "+".join(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" for status in found)
    return ""


def _is_machine_fault(error: BaseException | None) -> bool:
    """Whether a disk, a permission or the memory failed. Readers raise `OSError` for bad content too."""
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return True
    cause = error and (error.__cause__ or error.__context__)
    return isinstance(error, MemoryError) or (cause is not None and _is_machine_fault(cause))


def _mark_stale(
    feature_set: FeatureSet,
    records: Mapping[str, SlideRecord],
    faults: Mapping[Source, str],
    stamps: Mapping[Path, str],
) -> dict[str, Outcome]:
    """Take the slides out of service whose files have changed, and now fail."""
    by_slide = {(str(source.path), source.slide): why for source, why in faults.items()}
    # A damaged archive or table fails under its own name, so its slides are sought in the whole set.
    by_file = {
        str(source.path): why
        for source, why in faults.items()
        if source.path.name.startswith(f"{source.slide}.") and source.slide not in records
    }
    marked = {}
    for slide, record in (feature_set.records() if by_file else records).items():
        path = record.source_path or ""
        why = by_slide.get((path, slide)) or by_file.get(path)
        if why and not (record.stamp or "").startswith(stamps[Path(path)].partition("+")[0]):
            feature_set.mark_stale(slide, f"Its file has changed, and now fails: {why}")
            marked[slide] = Outcome(slide, "failed", reason=f"{why} Its stored features are marked stale.")
    return marked


def _refuse_replacing_another(source: Source, slide: ForeignSlide, older: SlideRecord | None) -> None:
    """A file may replace its own earlier state, or a copy of itself. Two labs' `1.pt` are two slides."""
    if older is None or not older.tiles or older.source_path == str(source.path):
        return
    with np.errstate(over="ignore"):
        same = digest_of(slide.bag.features.astype(older.dtype)) == older.features_digest
    if not same or (older.has_coordinates and slide.bag.x is None):
        lacks = "no coordinates" if same else "other features"
        raise StoreError(
            f"The set has this slide from {older.source_path}, and {source.path} has {lacks}. "
            "Rename the file, or first drop the slide with `histovault features remove --slide`."
        )
