"""From a request to the models that it asks for. All that can be refused is refused here, before any work."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from histovault.auditing.columns import with_tcga_site
from histovault.auditing.variables import split_request, variable_of
from histovault.cohort.cohort import Cohort
from histovault.cohort.ids import patient_key
from histovault.cohort.loading import load_cohort
from histovault.errors import InputError, listing, unknown_name
from histovault.plugin.aggregator import AggregatorSpec, ModelShape
from histovault.plugin.analysis import Variable
from histovault.query import select
from histovault.training.covariates import Covariate, choose_covariates
from histovault.training.design import Design
from histovault.training.job import Job
from histovault.training.pretrained import Start, load_body
from histovault.training.request import TrainOptions, several
from histovault.training.settings import TrainerSettings, split_settings
from histovault.training.slide_vectors import Seen
from histovault.training.study import Study, contents, make_study, strata_of
from histovault.training.targets import Target, class_target, survival_target
from histovault_registry.names import check_model_name
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet

MOST_STRATA = 50
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Learner:
    """An aggregator as it was asked for, and the features that it reads.

    Attributes:
        label: What the user called it.
        spec: What is trained, which for a frozen slide encoder is the linear model on its vectors.
        given: The user's settings for it.
        feature_set: Its inputs.
        start: Pretrained weights.
        seen: By the models behind `start` and the features.
    """

    label: str
    spec: AggregatorSpec
    given: Mapping[str, Any]
    feature_set: FeatureSet
    start: Start | None = None
    seen: tuple[Seen, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    """One model of a run. That of a stratum names it, and the pooled model to compare it with."""

    name: str
    learner: Learner
    study: Study
    job: Job
    covariates: Mapping[str, Covariate]
    stratum: str = ""
    pooled_model: str = ""

    def overlap(self, seen: Seen) -> list[str]:
        """The test patients whom an earlier model saw, by id or by a slide's content."""
        study, keys = self.study, set(map(patient_key, seen.patients))
        tested = np.unique(
            np.concatenate([study.splits.test(fold) for fold in range(len(study.splits.names))])
        )
        return [
            study.patients[row]
            for row in tested
            if patient_key(study.patients[row]) in keys or contents(study.slides[row]) & seen.slides
        ]


def share_settings(specs: Sequence[AggregatorSpec], given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each aggregator's settings. A bare name goes to all that know it, and `NAME.setting` to one."""
    shared: list[dict[str, Any]] = [{} for _ in specs]
    known = [[*spec.settings, *vars(TrainerSettings())] for spec in specs]
    for key in sorted(given, key=lambda key: "." in key):
        owner, _, name = key.rpartition(".")
        asked = [at for at, spec in enumerate(specs) if owner.casefold() in ("", spec.name.casefold())]
        if not asked:
            raise InputError(f"The setting '{key}' is for an aggregator that is not trained. Remove it.")
        if not (takers := [at for at in asked if name in known[at]]):
            owners = listing(f"'{specs[at].name}'" for at in asked)
            raise unknown_name(
                f"{owners} setting", name, dict.fromkeys(one for at in asked for one in known[at])
            )
        for at in takers:
            shared[at][name] = given[key]
    return shared


def read_cohort(tables: Any, options: TrainOptions) -> Cohort:
    """The patients who meet `where`."""
    cohort = load_cohort([*several(tables), *several(options.splits)], options.table_options)
    if "site" in (options.hold_out, options.per, *several(options.adjust_for)):
        cohort = with_tcga_site(cohort)
    for name in [*several(options.same_as), *several(options.site_column)]:
        cohort.column(name)
    if options.where is None:
        return cohort
    chosen = select(cohort.table.assign(patient=cohort.table.index), options.where)
    if not chosen.any():
        raise InputError(f"No patient of {cohort.source} meets --where {options.where}. Check its values.")
    logger.info("%d of %d patients meet --where.", chosen.sum(), len(cohort))
    return cohort.subset(cohort.table.index[chosen])


def read_targets(cohort: Cohort, names: Sequence[str], options: TrainOptions) -> list[tuple[Target, ...]]:
    """The targets of each model."""
    targets = list(dict.fromkeys(class_target(cohort, name, options.positive) for name in names))
    if options.time and options.event:
        targets.append(survival_target(cohort, options.time, options.event, options.positive))
    if not targets:
        raise InputError("Say what to predict: --target COLUMN, or --time COLUMN --event COLUMN.")
    for target in targets:
        if target.task == "binary":
            logger.info("%s: a high score stands for '%s', against '%s'.", target.name, *target.classes[::-1])
    return [tuple(targets)] if options.joint else [(target,) for target in targets]


def make_plans(
    name: str,
    cohort: Cohort,
    target_sets: Sequence[tuple[Target, ...]],
    learners: Sequence[Learner],
    options: TrainOptions,
) -> list[Plan]:
    """Every model of the run. One alone has the given name; in a sweep, what varies is added to it."""
    inputs = [one for learner in learners for one in learner.spec.covariates]
    for covariate in options.covariates:
        if covariate not in inputs:
            raise unknown_name("aggregator input", covariate, inputs)
    plans: list[Plan] = []
    for feature_set in {learner.feature_set.name: learner.feature_set for learner in learners}.values():
        matched = cohort.match(feature_set.slides())
        records = feature_set.records(slide for slides in matched.slides.values() for slide in slides)
        for targets in target_sets:
            study = make_study(matched, records, targets, options)
            strata = dict(_strata(study, options.per)) if options.per else {}
            for learner in (one for one in learners if one.feature_set.name == feature_set.name):
                parts = [
                    name,
                    *[targets[0].name] * (len(target_sets) > 1),
                    *[learner.label] * (len(learners) > 1),
                ]
                pooled = _plan(_model_name(*parts), learner, study, options)
                plans.append(pooled)
                for stratum, own in strata.items():
                    plan = _plan(
                        _model_name(pooled.name, stratum.replace(": ", "-", 1)), learner, own, options
                    )
                    plans.append(replace(plan, stratum=stratum, pooled_model=pooled.name))
    return plans


def _model_name(given: str, *parts: str) -> str:
    name = "-".join([given, *(part.replace("@", "_") for part in parts)])
    check_model_name(name)
    return name


def _variable(study: Study, request: str) -> Variable:
    name, cut = split_request(request, study.cohort.table.columns)
    variable = variable_of(study.cohort.column(name), cut)
    if any(variable.name in target.label_columns for target in study.targets):
        raise InputError(f"'{variable.name}' is the target. Give --adjust-for and --per another column.")
    return variable


def _strata(study: Study, request: str) -> Iterator[tuple[str, Study]]:
    variable = _variable(study, request)
    if not 2 <= len(variable.level_names) <= MOST_STRATA:
        raise InputError(
            f"'{variable.name}' has {len(variable.level_names):,} levels. "
            f"Give --per a column with 2 to {MOST_STRATA}."
        )
    for level, level_name in enumerate(variable.level_names):
        own = study.within(study.cohort.table.index[variable.levels == level])
        if shortage := own.shortage():
            logger.warning("%s %s gets no model of its own: %s.", variable.name, level_name, shortage)
        else:
            yield f"{variable.name}: {level_name}", own


def _levels(study: Study, requests: Sequence[str]) -> np.ndarray:
    """(patients, confounders)."""
    rows = study.cohort.table.index.get_indexer(study.patients)
    columns = [_variable(study, request).levels[rows] for request in requests]
    return np.stack(columns, axis=1) if columns else np.empty((len(rows), 0), int)


def _plan(name: str, learner: Learner, study: Study, options: TrainOptions) -> Plan:
    spec, recipe, start = learner.spec, learner.feature_set.recipe, learner.start
    covariates = choose_covariates(spec.covariates, options.covariates, study)
    heads = tuple(len(target.score_columns) for target in study.targets)
    levels = {key: covariate.levels for key, covariate in covariates.items()}
    settings, trainer = split_settings(spec, {**(start.settings if start else {}), **learner.given})
    design = Design(
        spec,
        settings,
        trainer,
        ModelShape(recipe.width, sum(heads), heads, levels, recipe.tile_um),
        study.targets,
    )
    _check(design, learner, {slide: record for own in study.slides for slide, record in own.items()})
    table: pd.DataFrame = study.cohort.table.loc[study.patients]
    job = Job(
        design,
        slides=[{slide: record.tiles for slide, record in own.items()} for own in study.slides],
        labels=study.labels,
        strata=strata_of(study.labels),
        twins=study.twins,
        levels=_levels(study, several(options.adjust_for)),
        covariates={key: covariate.encode(table, len(table)) for key, covariate in covariates.items()},
        splits=study.splits,
        seed=options.seed,
        start=start,
    )
    return Plan(name, learner, study, job, covariates)


def _check(design: Design, learner: Learner, records: Mapping[str, SlideRecord]) -> None:
    if design.spec.needs_coordinates:
        if bare := [slide for slide, record in records.items() if not record.has_coordinates]:
            raise InputError(
                f"'{design.spec.name}' needs the tiles' coordinates, and '{learner.feature_set.name}' "
                f"has none for {listing(bare, 3)}. "
                "Import files that have them, or use another aggregator."
            )
        if unscaled := [slide for slide, record in records.items() if record.um_per_coordinate is None]:
            raise InputError(
                f"'{design.spec.name}' needs the tiles' coordinates in µm, and the pixel size of "
                f"{listing(unscaled, 3)} is not known. Import them with --slide-mpp."
            )
    if design.has_network:
        network = design.build_network()
        if any(weights.numel() == 0 for weights in network.parameters()):
            raise InputError(
                f"A layer of '{design.spec.name}' cannot be 0 wide. Change {dict(learner.given)}."
            )
        if learner.start:
            load_body(network, learner.start)
    elif learner.start:
        raise InputError(f"'{design.spec.name}' has no network to start from --init. Leave that option out.")
