"""One import: settle the set's recipe, then store each slide that fits it."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Sequence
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
from histovault_stores.precision import all_finite
from histovault_stores.recipe import Recipe
from histovault_stores.store import FeatureStore

VOTERS = 5
MEASURABLE_FACTS = ("width", "level", "tile_um", "tile_px")


@dataclass
class Import:
    """Imports slides into the set `name`. With `same_recipe_as`, under the recipe of that set."""

    store: FeatureStore
    name: str
    stated: StatedFacts
    same_recipe_as: str | None = None
    _loaded: dict[str, ForeignSlide | str] = field(default_factory=dict, init=False)

    def run(self, sources: Sequence[Source], threads: int | None = None) -> pd.DataFrame:
        """Import the slides that are not stored yet, and say what happened to each."""
        vouched = self.store.open(self.same_recipe_as).recipe if self.same_recipe_as else None
        existing = self._existing(vouched)
        before = existing.records(source.slide for source in sources) if existing else {}
        stamps = {path: self._stamp(path) for path in {source.path for source in sources}}
        outcomes, pending = [], []
        for source in sources:
            record = before.get(source.slide)
            if record and (record.stamp, record.source_path) == (stamps[source.path], str(source.path)):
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
            try:
                slide = self._fitted(source, feature_set, expected)
                _refuse_replacing_another(feature_set, source, slide, before.get(source.slide))
                record = replace(slide.record, stamp=stamps[source.path], source_path=str(source.path))
                return _stored(source.slide, feature_set.write(source.slide, slide.bag, record), "written")
            except StoreError as error:
                return Outcome(source.slide, "failed", reason=str(error))

        return outcome_table(outcomes + outcomes_of("Importing", one, pending, threads))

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

    def _stamp(self, path: Path) -> str:
        file = path if path.exists() else Path(str(path).partition("#")[0])  # a workbook's sheet
        with suppress(OSError):  # a broken link fails when it is read
            status = file.stat()
            return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{self.stated.slide_mpp or ''}"
        return ""

    def _load(self, source: Source) -> ForeignSlide | str:
        """The slide with the stated facts, or why it cannot be had."""
        if source.slide in self._loaded:
            return self._loaded.pop(source.slide)
        try:
            slide = source.load()
        except StoreError as error:
            return str(error)
        try:
            return self.stated.applied_to(slide) if len(slide.bag) else slide
        except (StoreError, InputError) as error:
            return f"{source.path}: {error}"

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
        if isinstance(slide, str):
            return Outcome(source.slide, "failed", reason=slide)
        if len(slide.bag):
            reason = f"{source.path} holds NaN or infinite values. Extract it again, in float32 if need be."
            return Outcome(source.slide, "failed", reason=reason)
        return Outcome(source.slide, "empty", reason=slide.record.reason)

    def _fitted(self, source: Source, feature_set: FeatureSet, expected: Recipe) -> ForeignSlide:
        slide = self._load(source)
        if isinstance(slide, str):
            raise StoreError(slide)
        if not len(slide.bag):
            return replace(slide, bag=Bag(np.empty((0, feature_set.recipe.width))))
        differences = _measurable_differences(slide.recipe, feature_set.recipe) or slide.recipe.differences(
            expected
        )
        if differences:
            raise StoreError(
                f"{source.path} does not fit the feature set '{self.name}'. It has {'; '.join(differences)}. "
                "Import it under another name, or state what is unknown with --encoder, --tile-px and --mpp, "
                "or with --same-recipe-as."
            )
        return with_tile_size(slide, feature_set.recipe)


def _measurable_differences(ours: Recipe, theirs: Recipe) -> list[str]:
    return contradictions(vars(ours), {name: getattr(theirs, name) for name in MEASURABLE_FACTS})


def _stored(slide: str, record: SlideRecord, status: str) -> Outcome:
    return Outcome(slide, status if record.tiles else "empty", record.tiles, record.reason)


def _refuse_replacing_another(
    feature_set: FeatureSet, source: Source, slide: ForeignSlide, older: SlideRecord | None
) -> None:
    """A file may replace its own earlier state, or a copy of itself. Two labs' `1.pt` are two slides."""
    if older is None or not older.tiles or older.source_path == str(source.path):
        return
    stored, features = feature_set.read(source.slide), slide.bag.features
    with np.errstate(over="ignore"):
        same = np.array_equal(stored.features, features.astype(stored.features.dtype))
    if not same or (stored.x is not None and slide.bag.x is None):
        lacks = "no coordinates" if same else "other features"
        raise StoreError(
            f"The set has this slide from {older.source_path}, and {source.path} has {lacks}. "
            "Rename the file, or first drop the slide with `histovault features remove --slide`."
        )
