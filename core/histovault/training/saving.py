"""A model's finished folds into its folder, and into what the registry keeps about it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histovault.cohort.folds import TEST
from histovault.errors import listing
from histovault.plugin.catalogue import Origin
from histovault.training.fitting import FoldResult
from histovault.training.metrics import fold_metrics
from histovault.training.planning import Plan
from histovault.training.request import TrainOptions, several
from histovault.training.saved import FORMAT
from histovault.training.study import Study
from histovault.training.targets import known

ROLE_NAMES = np.array([None, "train", "val", "test"])


def write_model(
    folder: Path, plan: Plan, folds: Sequence[FoldResult], options: TrainOptions, origin: Origin
) -> None:
    """Write everything that `SavedModel` reads."""
    study, seen = plan.study, plan.learner.seen
    for number, fold in enumerate(folds):
        for suffix, data in fold.files.items():
            (folder / f"fold-{number}.{suffix}").write_bytes(data)
    slides = [
        (slide, patient, record.fingerprint, record.features_digest)
        for patient, own in zip(study.patients, study.slides, strict=True)
        for slide, record in own.items()
    ]
    tables = {
        "predictions": _predictions(study, folds),
        "splits": pd.DataFrame(
            ROLE_NAMES[study.splits.roles], study.patients, study.splits.names, dtype="string"
        ),
        "lost": study.lost.rename("reason").reset_index(),
        "slides": pd.DataFrame(slides, columns=["slide", "patient", "fingerprint", "digest"]),
    }
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet")
    study.cohort.save(folder / "cohort.json")
    pretraining = {
        "patients": sorted({patient for one in seen for patient in one.patients}),
        "slides": sorted({slide for one in seen for slide in one.slides}),
    }
    for name, document in (("pretraining", pretraining), ("model", _facts(plan, folds, options, origin))):
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1, default=str), encoding="utf-8")


def _predictions(study: Study, folds: Sequence[FoldResult]) -> pd.DataFrame:
    """A patient whom several splits test gets their mean score, and then the fold of everybody is `all`."""
    tested = study.splits.roles == TEST
    sums = np.zeros((len(tested), folds[0].scores.shape[1]))
    for number, fold in enumerate(folds):
        sums[tested[:, number]] += fold.scores
    times = tested.sum(1)
    names = np.array(study.splits.names, object)[tested.argmax(1)]
    table: dict[str, Any] = {"fold": pd.array(names if times.max() == 1 else ["all"] * len(names), "str")}
    scores = iter((sums / times.clip(min=1)[:, None]).T)
    for target, codes in zip(study.targets, study.labels, strict=True):
        if target.task == "multiclass":
            table[target.name] = study.cohort.table.loc[study.patients, target.name].array
        else:
            table |= zip(target.label_columns, codes.reshape(len(codes), -1).T, strict=True)
        table |= {column: next(scores) for column in target.score_columns}
    return pd.DataFrame(table, study.patients)[times > 0]


def _facts(plan: Plan, folds: Sequence[FoldResult], options: TrainOptions, origin: Origin) -> dict[str, Any]:
    study, design, learner = plan.study, plan.job.design, plan.learner
    tests = [study.splits.test(fold) for fold in range(len(folds))]
    ends, metrics = np.cumsum(design.shape.heads), []
    for target, codes, end in zip(study.targets, study.labels, ends, strict=True):
        columns = slice(end - len(target.score_columns), end)
        own = [(fold.scores[:, columns], codes[rows]) for fold, rows in zip(folds, tests, strict=True)]
        metrics.append(fold_metrics(target, own, known(codes)[np.unique(np.concatenate(tests))].sum()))
    overlaps = {seen.name: patients for seen in learner.seen if (patients := plan.overlap(seen))}
    return {
        "format": FORMAT,
        "histovault": metadata.version("histovault"),
        "aggregator": design.spec.name,
        "plugin": {"package": origin.package, "version": origin.version},
        "settings": design.settings,
        "trainer": asdict(design.trainer),
        "targets": [
            asdict(target) | {"metrics": _strict(own)}
            for target, own in zip(study.targets, metrics, strict=True)
        ],
        "metrics": _strict(metrics[0] if len(metrics) == 1 else _mean_of_targets(metrics)),
        "covariates": {name: asdict(covariate) for name, covariate in plan.covariates.items()},
        "features": learner.feature_set.name,
        "recipe": learner.feature_set.recipe.to_dict(),
        "seed": options.seed,
        "folds": study.splits.names,
        "fold_scheme": study.scheme,
        "hold_out": options.hold_out,
        "where": options.where,
        "stratum": plan.stratum,
        "adjust_for": several(options.adjust_for),
        "site_column": options.site_column,
        "single_site": options.single_site,
        "one_slide_per_patient": options.one_slide_per_patient,
        "init": learner.start and learner.start.name,
        "pretraining_overlap": len({patient for patients in overlaps.values() for patient in patients}),
        "cautions": [
            f"It builds on {model}, which was pretrained on {len(patients):,} of its test patients "
            f"({listing(patients, 3)}), so its metrics are too good."
            for model, patients in overlaps.items()
        ],
    }


def _mean_of_targets(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return pd.DataFrame(metrics).filter(["auroc", "c_index"]).mean().to_dict()


def _strict(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in metrics.items()}
