"""A run of `train`: fit the folds of every planned model, and register each model as it is finished."""

from __future__ import annotations

import logging
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from histovault.errors import InputError
from histovault.plugin.catalogue import UNPACKAGED, Catalogue, Origin
from histovault.training.bags import BagSource
from histovault.training.fitting import FoldResult
from histovault.training.fold_model import FoldModel
from histovault.training.journal import Journal, open_journal
from histovault.training.planning import Plan
from histovault.training.request import TrainOptions
from histovault.training.saved import SavedModel
from histovault.training.saving import write_model
from histovault.training.scheduling import FoldTask, check_devices, read_features, run_here, run_on_cluster
from histovault.training.study import contents

if TYPE_CHECKING:
    from distributed import Client

    from histovault_registry.registry import Registry

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sweep:
    """The models of one command."""

    plans: Sequence[Plan]
    options: TrainOptions
    catalogue: Catalogue
    registry: Registry

    def journal(self, project: Path) -> AbstractContextManager[Journal]:
        """Where this run, and any rerun of it, keeps what is finished."""
        parts = []
        for plan in self.plans:
            origin = self._origin(plan)
            # Nothing tells whether the code of a plugin without a package has changed since.
            code = secrets.token_hex() if origin is UNPACKAGED else origin.version
            slides = [sorted(contents(own)) for own in plan.study.slides]
            parts.append(plan.job.digest([plan.name, code, plan.study.cohort.digest, slides]))
        return open_journal(project / "unfinished", xxhash.xxh3_64_hexdigest("".join(parts).encode()))

    def run(self, journal: Journal, scheduler: str | Client | None) -> list[str]:
        """Do what the journal lacks. Returns each model as `NAME@VERSION`."""
        self._forget_changed(journal)
        todo = [
            (model, fold)
            for model, plan in enumerate(self.plans)
            for fold in range(len(plan.study.splits.names))
            if not journal.has_fold(model, fold)
        ]
        if kept := sum(len(plan.study.splits.names) for plan in self.plans) - len(todo):
            logger.info("Going on from an interrupted run, which finished %d folds.", kept)
        for model in range(len(self.plans)):
            self._register_if_done(model, journal)

        def finished(task: FoldTask, result: FoldResult) -> None:
            journal.add_fold(task.model, task.fold, result)
            self._register_if_done(task.model, journal)

        if todo:
            if scheduler is None:
                check_devices(plan.job for plan in self.plans)
            with _connection(scheduler) as client:
                sources = self._sources([self.plans[model] for model in dict(todo)], client)
                tasks = [
                    FoldTask(model, plan.name, fold, plan.job, sources[plan.learner.feature_set.name])
                    for model, fold in todo
                    for plan in [self.plans[model]]
                ]
                if client is None:
                    run_here(tasks, self.options.workers, finished)
                else:
                    run_on_cluster(tasks, client, finished)
        return [f"{plan.name}@{journal.version(model)}" for model, plan in enumerate(self.plans)]

    def _forget_changed(self, journal: Journal) -> None:
        """Drop the finished work of a model whose plugin no longer gives what it gave then."""
        for model, plan in enumerate(self.plans):
            done = [fold for fold in range(len(plan.study.splits.names)) if journal.has_fold(model, fold)]
            try:
                for fold in done:
                    FoldModel.from_files(plan.job.design, journal.fold(model, fold).files, "cpu")
            except InputError:
                logger.warning(
                    "'%s' has changed since the interrupted run, so %s starts anew.",
                    plan.learner.label,
                    plan.name,
                )
                journal.forget(model)

    def _sources(self, plans: Sequence[Plan], client: Client | None) -> dict[str, BagSource]:
        sources = {}
        sets = {plan.learner.feature_set.name: plan.learner.feature_set for plan in plans}
        for name, feature_set in sets.items():
            own = [plan for plan in plans if plan.learner.feature_set.name == name]
            records = {
                slide: record for plan in own for one in plan.study.slides for slide, record in one.items()
            }
            spatial = any(plan.job.design.spatial for plan in own)
            units_um = {
                slide: record.um_per_coordinate if spatial else None for slide, record in records.items()
            }
            sources[name] = source = BagSource(feature_set, units_um, int(self.options.cache_gb * 1e9))
            if all(plan.job.design.pooled for plan in own):
                source.means.update(
                    zip(records, feature_set.pooled(list(records), client).to_numpy(), strict=True)
                )
            elif client is None:
                read_features(source, records)
        return sources

    def _register_if_done(self, model: int, journal: Journal) -> None:
        plan = self.plans[model]
        folds = range(len(plan.study.splits.names))
        if journal.version(model) is not None or not all(journal.has_fold(model, fold) for fold in folds):
            return
        with tempfile.TemporaryDirectory() as scratch:
            results = [journal.fold(model, fold) for fold in folds]
            write_model(Path(scratch), plan, results, self.options, self._origin(plan))
            facts = SavedModel.load(scratch, self.catalogue).registry_facts(plan.learner.label)
            patients = dict(zip(plan.study.patients, map(list, plan.study.slides), strict=True))
            version = self.registry.register(plan.name, Path(scratch), facts, patients=patients)
        journal.add_version(model, version.number)
        for caution in facts.cautions:
            logger.warning("%s: %s", version, caution)

    def _origin(self, plan: Plan) -> Origin:
        return self.catalogue.origin("aggregator", plan.job.design.spec.name)


def _connection(scheduler: str | Client | None) -> AbstractContextManager[Client | None]:
    if scheduler is None:
        return nullcontext()
    from histovault.cluster import connect

    return connect(scheduler, [])
