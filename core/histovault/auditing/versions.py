"""A registered model as the subject of an audit: on its own patients, or on new ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from histovault.auditing.cohort_shift import with_shift
from histovault.auditing.subject import Subject, Truth, scored_target
from histovault.cohort.cohort import Cohort
from histovault.cohort.columns import matching_columns
from histovault.cohort.ids import SlideIndex, patient_key
from histovault.cohort.loading import CohortSource, load_cohort
from histovault.cohort.options import TableOptions
from histovault.errors import InputError, listing
from histovault.plugin.analysis import AuditSettings
from histovault.training import targets as model_targets
from histovault.training.saved import SavedModel
from histovault_stores.feature_set import FeatureSet


def own_patients(
    name: str, model: SavedModel, settings: AuditSettings, cohort: Cohort | None = None
) -> Subject:
    """The out-of-fold scores, with the training cohort or one that has more columns."""
    cohort = model.cohort if cohort is None else cohort
    because = model.lost.set_index("patient")["reason"]
    targets = [
        scored_target(
            _truth(target, model.cohort),
            model.predictions[list(target.score_columns)],
            model.predictions["fold"],
            cohort,
            settings,
            because,
            comparable_folds=True,
        )
        for target in model.targets
    ]
    return Subject(name, cohort, targets, registered=True)


def given_patients(
    trained: Subject,
    model: SavedModel,
    tables: Sequence[CohortSource],
    options: TableOptions | None,
    feature_set: FeatureSet | None,
) -> Subject:
    """New columns for the training patients, or else an external cohort. A mix of the two is refused."""
    given, settings = load_cohort(tables, options), trained.targets[0].audit
    known = set(map(patient_key, (*model.seen_patients, *model.slides["slide"])))
    overlap = [patient for patient in given.table.index if patient_key(patient) in known]
    if not overlap:
        if feature_set is None:
            raise InputError(
                f"The new patients of {given.source} need features. Name their set with --features."
            )
        external = _new_patients(trained.title, model, given, feature_set, settings)
        return with_shift(external, trained, leaked=bool(model.facts["pretraining_overlap"]))
    own = set(map(patient_key, (*model.cohort.table.index, *model.slides["slide"])))
    joined = (
        load_cohort([model.cohort, *tables], options) if own.intersection(map(patient_key, overlap)) else None
    )
    if joined is None or _brings_strangers(model, joined, given, feature_set):
        raise InputError(
            f"{given.source} is no external cohort: the model was trained on {len(overlap):,} of its "
            f"patients ({listing(overlap, 3)}), and it has other patients or slides too. Remove the training "
            "patients to validate on the others, or keep only them and their slides to audit by new columns."
        )
    for target in model.targets:
        for column in target.label_columns:
            joined.column(column)
    # New tables add to the model's own, and can neither change nor blank what it holds.
    own_table = model.cohort.table
    table = joined.table.loc[own_table.index].copy()
    table[own_table.columns] = own_table.fillna(table[own_table.columns])
    cohort = replace(joined.subset(own_table.index), table=table, lone_slides=model.cohort.lone_slides)
    return own_patients(trained.title, model, settings, cohort)


def _brings_strangers(
    model: SavedModel, joined: Cohort, given: Cohort, feature_set: FeatureSet | None
) -> bool:
    """Whether a table has patients or slides that training did not know of, and that matter.

    A clinical table often covers more patients than have slides, and those do not.
    """
    stored = SlideIndex([] if feature_set is None else feature_set.slides())
    trained = SlideIndex(slide for slides in model.cohort.slides.values() for slide in slides)
    new = [patient for patient in joined.table.index if patient not in model.cohort.slides]
    listed = [slide for slides in given.slides.values() for slide in slides if not trained.find(slide)]
    has_new_columns = len(joined.table.columns) > len(model.cohort.table.columns)
    return any(map(stored.find, [*new, *listed])) or (bool(new) and not has_new_columns)


def _new_patients(
    name: str, model: SavedModel, cohort: Cohort, feature_set: FeatureSet, settings: AuditSettings
) -> Subject:
    model.check_recipe(feature_set.recipe)
    cohort = cohort.match(feature_set.slides())
    truths = [_truth(target, cohort) for target in model.targets if _has_labels(target, cohort)]
    if not truths:
        wanted = listing(column for target in model.targets for column in target.label_columns)
        raise InputError(f"{cohort.source} lacks the model's labels. Give it the columns {wanted}.")
    records = feature_set.records([slide for slides in cohort.slides.values() for slide in slides])
    marks = {
        slide: {record.fingerprint, record.features_digest} - {None}
        for slide, record in records.items()
        if record.tiles
    }
    if seen := [slide for slide, own in marks.items() if own & model.seen_slides]:
        raise InputError(
            f"{cohort.source} is no external cohort: the model was trained on {len(seen):,} of its slides "
            f"under other patients' ids ({listing(seen, 5)}). Remove these slides from the table."
        )
    stale = [patient for patient, own in cohort.slides.items() if any(records[slide].stale for slide in own)]
    bags = {
        patient: usable
        for patient, slides in cohort.slides.items()
        if patient not in stale
        and (usable := [slide for slide in slides if records[slide].status != "empty"])
    }
    if not bags:
        raise InputError(
            f"No slide of {cohort.source} has any tissue in '{feature_set.name}'. Check its masks."
        )
    scores = model.score(feature_set, bags, cohort.table.loc[list(bags)])
    because = pd.Series(
        {patient: "no tissue" if slides else "no slide" for patient, slides in cohort.slides.items()}
        | dict.fromkeys(stale, "stale features")
    )
    columns = {target.name: list(target.score_columns) for target in model.targets}
    targets = [
        scored_target(truth, scores[columns[truth.name]], None, cohort, settings, because) for truth in truths
    ]
    lacking = [name for name in columns if all(truth.name != name for truth in truths)]
    remarks = [f"This cohort has no labels for {listing(lacking)}."] if lacking else []
    return Subject(name, cohort, targets, registered=True, external=True, remarks=remarks)


def _has_labels(target: model_targets.Target, cohort: Cohort) -> bool:
    return all(matching_columns(cohort.table.columns, name) for name in target.label_columns)


def _truth(target: model_targets.Target, cohort: Cohort) -> Truth:
    columns = {name: cohort.column(name) for name in target.label_columns}
    codes = target.encode(pd.DataFrame({**cohort.table, **columns}))
    times: np.ndarray | None = codes[:, 0] if target.task == "survival" else None
    used = tuple(str(column.name) for column in columns.values())
    return Truth(target.name, target.task, target.classes, model_targets.outcome(codes), times, used)
