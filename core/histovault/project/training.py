"""Training models."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault.errors import InputError
from histovault.options import check_arguments
from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.catalogue import UNPACKAGED, Entry
from histovault.project.audits import AuditVerbs
from histovault.project.models import ModelVerbs
from histovault.project.slide_vectors import SlideVectorVerbs
from histovault.training.request import DEFAULT_AGGREGATOR, TrainOptions, several

if TYPE_CHECKING:
    from histovault.training.planning import Learner, Plan
    from histovault.training.pretrained import Start
    from histovault.training.result import TrainedModel, TrainingResult
    from histovault_stores.recipe import Recipe

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
logger = logging.getLogger(__name__)


class TrainingVerbs(AuditVerbs, ModelVerbs, SlideVectorVerbs):
    """Training models."""

    @check_arguments
    def train(
        self,
        cohort: Any,
        *,
        features: str,
        target: str | Sequence[str] | None = None,
        aggregator: str | AggregatorSpec | Sequence[str | AggregatorSpec] | None = None,
        model: str | None = None,
        **options: Any,
    ) -> TrainingResult:
        """Cross-validate a model by patient, register it, and audit it.

        Several targets or aggregators make a sweep: one model for each pair, named `MODEL-TARGET-AGGREGATOR`.
        If it is interrupted, the same call goes on from the folds that were finished.

        Args:
            cohort: A table or DataFrame of patients, slides and labels, or a list of them to join.
            features: The name of the feature set.
            target: The column to predict, or several. For survival, give `time` and `event`.
            aggregator: A name or a spec, or several. Default: `blend`.
            model: The name to register under. Default: the target's, or `sweep`.
            **options: The fields of `TrainOptions`, such as `fold_column`, `hold_out`, `adjust_for`,
                `settings`, `seed` and `audit`.

        Returns:
            The new version with its metrics, predictions, lost patients and audit, and for a sweep
            every version and a table that compares them.
        """
        asked = TrainOptions.of(options)
        named = map(self._aggregator, several(aggregator or DEFAULT_AGGREGATOR))
        specs = list({spec.name: spec for spec in named}.values())
        self.store.open(features)
        from histovault.training import planning
        from histovault.training.result import TrainingResult
        from histovault.training.sweep import Sweep

        settings = planning.share_settings(specs, asked.settings)
        patients = planning.read_cohort(cohort, asked)
        target_sets = planning.read_targets(patients, several(target), asked)
        if model is None:
            model = "+".join(one.name for one in target_sets[0]) if len(target_sets) == 1 else "sweep"
        learners = [
            self._learner(spec, own, features, asked) for spec, own in zip(specs, settings, strict=True)
        ]
        plans = planning.make_plans(model, patients, target_sets, learners, asked)
        self.registry.check()
        sweep = Sweep(plans, asked, self.catalogue, self.registry)
        with sweep.journal(self.path) as journal:
            references = sweep.run(journal, self.scheduler)
            models = [self._trained(*pair, asked) for pair in zip(references, plans, strict=True)]
        return TrainingResult(**vars(models[0]), models=models)

    def _aggregator(self, asked: str | AggregatorSpec) -> AggregatorSpec:
        """A spec that is passed in joins the catalogue, so that this project can go on to use its models."""
        if isinstance(asked, AggregatorSpec):
            key = ("aggregator", asked.name.casefold())
            taken = self.catalogue.entries.get(key)
            if taken is None or taken.origin is UNPACKAGED:
                self.catalogue.entries[key] = Entry("aggregator", asked, UNPACKAGED)
            elif taken.spec is not asked:
                raise InputError(
                    f"The name '{asked.name}' belongs to {taken.origin.package}. Give the spec another."
                )
        return self.catalogue.aggregator(asked)

    def _learner(
        self, spec: AggregatorSpec, given: Mapping[str, Any], features: str, asked: TrainOptions
    ) -> Learner:
        from histovault.training.planning import Learner
        from histovault.training.slide_vectors import Seen, seen_by_source

        label = spec.name
        if spec.slide_encoder:
            features = self._slide_vectors(features, spec, given, asked)
            given = {name: value for name, value in given.items() if name not in spec.settings}
            spec = self.catalogue.aggregator("linear")
        feature_set = self.store.open(features)
        start = None if asked.init is None else self._start(asked.init, spec, feature_set.recipe)
        seen = seen_by_source(feature_set), Seen(start.name, start.patients, start.slides) if start else None
        return Learner(label, spec, given, feature_set, start, tuple(filter(None, seen)))

    def _slide_vectors(
        self, tiles: str, spec: AggregatorSpec, given: Mapping[str, Any], asked: TrainOptions
    ) -> str:
        own = {name: value for name, value in given.items() if name in spec.settings}
        slides = self.aggregate(
            tiles,
            aggregator=spec,
            settings=own,
            trust_remote_code=asked.trust_remote_code,
            device=given.get("device", "auto"),
        )
        for row in slides[slides["status"] == "failed"].itertuples():
            logger.warning("'%s' made no vector of %s: %s", spec.name, row.slide, row.reason)
        return slides.attrs["features"]

    def _start(self, init: Any, spec: AggregatorSpec, recipe: Recipe) -> Start:
        from histovault.training import pretrained

        if isinstance(init, Path) or Path(str(init)).suffix in CHECKPOINT_SUFFIXES:
            return pretrained.from_checkpoint(Path(init).expanduser(), spec, recipe.width)
        version = self.registry.resolve(str(init))
        saved = self._saved_model(version)
        saved.check_recipe(recipe)
        return pretrained.from_model(str(version), saved, spec)

    def _trained(self, reference: str, plan: Plan, asked: TrainOptions) -> TrainedModel:
        from histovault.training.result import TrainedModel

        audit = (
            self.audit(reference, same_as=several(asked.same_as), seed=asked.seed) if asked.audit else None
        )
        version = self.registry.resolve(reference)
        saved = self._saved_model(version)
        return TrainedModel(
            version.name,
            version.number,
            plan.learner.label,
            str(version.verdict),
            version.signal,
            version.judgement.summary(),
            saved,
            audit,
            plan.pooled_model,
        )
