"""A model's folder: safetensors, JSON and Parquet. Reading its facts and tables imports no torch."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from histovault.cohort.cohort import Cohort
from histovault.errors import InputError
from histovault.hardware import device_name
from histovault.plugin.aggregator import AggregatorSpec, ModelShape
from histovault.plugin.catalogue import Catalogue
from histovault.training.covariates import Covariate
from histovault.training.design import Design
from histovault.training.settings import TrainerSettings
from histovault.training.targets import Target
from histovault_registry.records import ModelFacts, Statements, TargetFacts
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe

if TYPE_CHECKING:
    from histovault.training.ensemble import Ensemble
    from histovault.training.fold_model import FoldModel
    from histovault_stores.feature_set import FeatureSet
    from histovault_stores.store import FeatureStore

log = logging.getLogger(__name__)

FORMAT = 1
CHECKED_PATIENTS = 5


@dataclass(frozen=True, eq=False)
class Explanation:
    """What the fold ensemble makes of one bag. What the aggregator does not give is None.

    Attributes:
        scores: By score column, as `score` gives them.
        attention: (tiles,) or (tiles, outputs), from 0 to 1.
        tile_probabilities: (tiles, outputs). For survival, the chance of an event before a typical patient's.
        embedding: The first fold's, since each fold has a hidden space of its own.
    """

    scores: dict[str, float]
    attention: np.ndarray | None
    tile_probabilities: np.ndarray | None
    embedding: np.ndarray | None


class SavedModel:
    """The fold models of one version, and what they were trained on.

    Attributes:
        facts: All of `model.json`.
        targets: What it predicts.
        recipe: Of the features that it takes.
        features: The name of the set that it was trained on.
        aggregator: The aggregator's name.
        settings: The aggregator's settings.
        metrics: Of its one target, or the mean over several; `facts["targets"]` has each one's.
        device: Where its networks are to run, once they are loaded: `auto`, `cpu` or `cuda`.
    """

    def __init__(self, folder: Path, facts: Mapping[str, Any], catalogue: Catalogue) -> None:
        self.folder, self.facts, self.catalogue = folder, facts, catalogue
        self.targets = tuple(
            Target(
                one["name"], one["task"], tuple(one["classes"]), one["positive"], one["time"], one["event"]
            )
            for one in facts["targets"]
        )
        self.recipe = Recipe.from_dict(facts["recipe"])
        self.features: str = facts["features"]
        self.aggregator: str = facts["aggregator"]
        self.settings: Mapping[str, Any] = facts["settings"]
        self.metrics = _defined(facts["metrics"])
        self.covariates = {
            name: Covariate(one["column"], tuple(one["levels"])) for name, one in facts["covariates"].items()
        }
        self.device = "auto"
        self._models: list[FoldModel] = []
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        targets = ", ".join(target.name for target in self.targets)
        return f"SavedModel({self.aggregator} for {targets}, on '{self.features}')"

    @classmethod
    def load(cls, folder: str | os.PathLike[str], catalogue: Catalogue) -> SavedModel:
        """Open a model's folder."""
        facts = json.loads((Path(folder) / "model.json").read_text(encoding="utf-8"))
        if facts["format"] > FORMAT:
            raise InputError(
                f"The model in {folder} has format version {facts['format']}, and this histovault reads "
                f"up to {FORMAT}. Upgrade histovault."
            )
        return cls(Path(folder), facts, catalogue)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """By test patient: the fold, the labels and the out-of-fold scores."""
        return pd.read_parquet(self.folder / "predictions.parquet")

    @cached_property
    def splits(self) -> pd.DataFrame:
        """By patient, the role in each fold: `train`, `val`, `test` or none."""
        return pd.read_parquet(self.folder / "splits.parquet")

    @cached_property
    def cohort(self) -> Cohort:
        """Every patient who was asked for, the lost too, with all columns."""
        return Cohort.load(self.folder / "cohort.json")

    @cached_property
    def lost(self) -> pd.DataFrame:
        """The patients who took no part, and the reason."""
        return pd.read_parquet(self.folder / "lost.parquet")

    @cached_property
    def slides(self) -> pd.DataFrame:
        """The slides that took part: slide, patient, fingerprint and digest."""
        return pd.read_parquet(self.folder / "slides.parquet")

    @cached_property
    def seen_patients(self) -> frozenset[str]:
        """The patients of its training and of its pretraining."""
        return frozenset([*self.slides["patient"], *self._pretraining["patients"]])

    @cached_property
    def seen_slides(self) -> frozenset[str]:
        """The fingerprints and feature digests of their slides."""
        own = [*self.slides["fingerprint"].dropna(), *self.slides["digest"].dropna()]
        return frozenset([*own, *self._pretraining["slides"]])

    @property
    def score_columns(self) -> tuple[str, ...]:
        """The name of each output."""
        return tuple(column for target in self.targets for column in target.score_columns)

    @property
    def covariate_columns(self) -> tuple[str, ...]:
        """The cohort columns that it takes as inputs."""
        return tuple(one.column for one in self.covariates.values() if one.column is not None)

    def registry_facts(self, label: str | None = None) -> ModelFacts:
        """What can be asked about the version without opening it. `label` names the aggregator."""
        facts, plugin = self.facts, self.facts["plugin"]
        choices = ("fold_scheme", "hold_out", "where", "stratum", "adjust_for", "pretraining_overlap")
        return ModelFacts(
            targets=[
                TargetFacts(one["name"], one["task"], _defined(one["metrics"]), one["positive"] or "")
                for one in facts["targets"]
            ],
            aggregator=label or self.aggregator,
            encoder=self.recipe.encoder or "unknown",
            licence=self.recipe.licence or "",
            feature_set=self.features,
            cohort_digest=self.cohort.digest,
            settings={
                **facts["trainer"],
                **self.settings,
                "folds": len(facts["folds"]),
                "seed": facts["seed"],
                **{name: facts[name] for name in (*choices, *Statements._fields) if facts.get(name)},
            },
            packages={plugin["package"]: plugin["version"]}
            if plugin["version"] and plugin["package"] != "histovault"
            else {},
            parent=facts["init"] or "",
            cautions=facts["cautions"],
        )

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse features that were made in another way."""
        if differences := self.recipe.differences(recipe):
            raise InputError(
                f"The model was trained on '{self.features}', and these features have another recipe: "
                f"{'; '.join(differences)}. Embed the slides as for that set, or, if you know that imported "
                f"features were made in the same way, import them with --same-recipe-as {self.features}."
            )

    def check_plugin(self) -> AggregatorSpec:
        """The aggregator. If it is missing, the error names its package and version."""
        try:
            return self.catalogue.aggregator(self.aggregator)
        except InputError:
            package, version = self.facts["plugin"]["package"], self.facts["plugin"]["version"]
            remedy = f"Install {package}=={version}" if version else "Pass it as Project(plugins=[spec])"
            raise InputError(
                f"The model needs the aggregator plugin '{self.aggregator}' of {package} {version}".rstrip()
                + f", which is not loaded. {remedy}."
            ) from None

    def check_unprobed(self, store: FeatureStore) -> None:
        """Hold another package's model of release 0.1, which stored no probe, to its out-of-fold scores."""
        probed = any(self.folder.glob("fold-*.json")) or self.facts["plugin"]["package"] == "histovault"
        if probed or self.features not in store:
            return
        stored, tested = store.open(self.features), self.predictions["fold"] == self.facts["folds"][0]
        slides = self.slides[self.slides["patient"].isin(tested.index[tested][:CHECKED_PATIENTS])]
        records = stored.records(slides["slide"])
        now = [records[slide].features_digest if slide in records else None for slide in slides["slide"]]
        unchanged = slides[(slides["digest"] == now).groupby(slides["patient"]).transform("all")]
        if bags := unchanged.groupby("patient")["slide"].agg(list).to_dict():
            first = replace(self._ensemble, models=self.prepare()[:1])
            found = first.score_stored(stored, bags, self.cohort.table)[list(self.score_columns)]
            first.models[0].check_repeats(
                found.to_numpy(), self.predictions.loc[found.index, found.columns].to_numpy()
            )

    def prepare(self) -> list[FoldModel]:
        """Import torch and load the fold models, once."""
        spec = self.check_plugin()
        from histovault.training.fold_model import FoldModel

        heads = tuple(len(target.score_columns) for target in self.targets)
        levels = {name: one.levels for name, one in self.covariates.items()}
        shape = ModelShape(self.recipe.width, sum(heads), heads, levels, self.recipe.tile_um)
        settings = {**spec.settings, **self.settings}
        design = Design(spec, settings, TrainerSettings(**self.facts["trainer"]), shape, self.targets)
        with self._lock:
            self._models = self._models or [
                FoldModel.from_files(design, self._files(fold), self.device)
                for fold in range(len(self.facts["folds"]))
            ]
        return self._models

    def score(
        self,
        feature_set: FeatureSet,
        bags: Mapping[str, Sequence[str]],
        covariates: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """For each id, the folds' mean score on its slides together, and as `_spread` their deviation."""
        self.check_recipe(feature_set.recipe)
        return self._ensemble.score_stored(feature_set, bags, covariates)

    def score_bags(
        self,
        bags: Mapping[Any, Sequence[Bag]],
        covariates: pd.DataFrame | None = None,
        um_per_coordinate: float | None = None,
    ) -> pd.DataFrame:
        """The same for bags in memory, whose recipe is the caller's to check."""
        return self._ensemble.score_bags(bags, covariates, um_per_coordinate)

    def explain(
        self, bag: Bag, covariates: Mapping[str, Any] | None = None, um_per_coordinate: float | None = None
    ) -> Explanation:
        """One bag's scores, and what its tiles add to them."""
        return self._ensemble.explain(bag, pd.DataFrame([covariates or {}]), um_per_coordinate)

    @cached_property
    def _ensemble(self) -> Ensemble:
        models = self.prepare()
        log.info("Scoring on %s.", device_name(models[0].device))
        from histovault.training.ensemble import Ensemble

        return Ensemble(models, self.covariates, self.score_columns)

    def _files(self, fold: int) -> dict[str, bytes]:
        return {path.suffix[1:]: path.read_bytes() for path in self.folder.glob(f"fold-{fold}.*")}

    @cached_property
    def _pretraining(self) -> dict[str, list[str]]:
        return json.loads((self.folder / "pretraining.json").read_text(encoding="utf-8"))


def _defined(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: np.nan if value is None else value for name, value in metrics.items()}
