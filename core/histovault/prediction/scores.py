"""A model's scores for slides and for patients, with its verdict beside each."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd

from histovault.cohort.cohort import Cohort
from histovault.cohort.ids import SlideIndex, patient_key
from histovault.errors import DamagedError, listing
from histovault.prediction.inputs import Inputs, Troubles
from histovault.training.saved import SavedModel
from histovault.training.targets import Target
from histovault_registry.version import Version

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a version says of some slides.

    Both tables have a row for each slide or patient and each target. `score` is the folds' mean: the
    probability of `class`, or a risk. `spread` is their standard deviation. `status` is `scored`, or else
    `empty` or `failed` with a `reason` and no score. `trained_on` marks what the model has seen before.

    Attributes:
        model: `NAME@VERSION`.
        verdict: The version's verdict.
        signal: Whether the image adds to what was known of the training patients.
        summary: Both, with the variables, and why the gate was overridden if it was.
        warnings: What has gone wrong since the version was registered or promoted.
        slides: The scores of single slides.
        patients: The scores of all of a patient's slides as one bag. Empty without a cohort.
    """

    model: str
    verdict: str
    signal: str | None
    summary: str
    warnings: list[str]
    slides: pd.DataFrame
    patients: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join([self._heading(), *(repr(table) for table in self._tables())])

    def _repr_html_(self) -> str:
        tables = (table.to_html(index=False, max_rows=30, na_rep="") for table in self._tables())
        return f"<p>{escape(self._heading())}</p>{''.join(tables)}"

    def _heading(self) -> str:
        return " ".join([f"{self.model} is {self.summary}.", *self.warnings])

    def _tables(self) -> list[pd.DataFrame]:
        return [table for table in (self.slides, self.patients) if not table.empty]


def predict(version: Version, saved: SavedModel, inputs: Inputs, cohort: Cohort | None) -> Predictions:
    """Score each slide, and each patient of a cohort that is matched to the slides."""
    scores, troubles = score_slides(saved, inputs, cohort)
    seen = {
        slide
        for slide, record in inputs.records.items()
        if not saved.seen_slides.isdisjoint({record.fingerprint, record.features_digest} - {None})
    }
    if seen:
        log.warning(
            "%s was trained on %d of these slides (%s), so their scores flatter it.",
            *(version, len(seen), listing(sorted(seen), 3)),
        )
    slides = _table(version, saved, scores.reindex(inputs.slides).rename_axis("slide"), troubles, seen)
    patients = slides.iloc[:0].rename(columns={"slide": "patient"})
    if cohort:
        slides.insert(1, "patient", slides["slide"].map(_owners(cohort)))
        by_patient, lost = _score_patients(saved, inputs, cohort, scores, troubles)
        known = {patient for patient, own in cohort.slides.items() if seen.intersection(own)}
        keys = set(map(patient_key, saved.seen_patients))
        known |= {patient for patient in cohort.slides if patient_key(patient) in keys}
        patients = _table(version, saved, by_patient, lost, known)
        patients.insert(1, "slides", [len(cohort.slides[patient]) for patient in patients["patient"]])
    inputs.check_unchanged()
    summary = ". ".join([version.judgement.summary(), *(text.rstrip(".") for text in version.overrides)])
    return Predictions(
        str(version), str(version.verdict), version.signal, summary, version.warnings, slides, patients
    )


def patients_of(cohort: Cohort, slides: Sequence[str]) -> Cohort:
    """The patients who have any of these slides, matched to them. The rest of the table is not missed."""
    index = SlideIndex(slides)
    names = {
        patient: own or cohort.samples.get(patient, (patient,)) for patient, own in cohort.slides.items()
    }
    present = [patient for patient, own in names.items() if any(map(index.named_after, own))]
    return (cohort.subset(present) if present else cohort).match(slides)


def score_slides(saved: SavedModel, inputs: Inputs, cohort: Cohort | None) -> tuple[pd.DataFrame, Troubles]:
    """Each slide's scores, and why some have none. Damage shows only on reading, and stops no other slide."""
    troubles, covariates = dict(inputs.troubles), slide_covariates(cohort, inputs.slides)
    try:
        return _score(saved, inputs, {slide: [slide] for slide in inputs.records}, covariates), troubles
    except DamagedError:
        for slide in inputs.records:
            try:
                inputs.feature_set.read(slide)
            except DamagedError as error:
                troubles[slide] = "failed", str(error)
    sound = {slide: [slide] for slide in inputs.records if slide not in troubles}
    return _score(saved, inputs, sound, covariates), troubles


def slide_covariates(cohort: Cohort | None, slides: Sequence[str]) -> pd.DataFrame | None:
    """The row of each slide's patient."""
    if cohort is None:
        return None
    owners = _owners(cohort)
    return cohort.table.reindex([owners.get(slide) for slide in slides]).set_axis(list(slides))


def _owners(cohort: Cohort) -> dict[str, str]:
    return {slide: patient for patient, own in cohort.slides.items() for slide in own}


def _score_patients(
    saved: SavedModel,
    inputs: Inputs,
    cohort: Cohort,
    slide_scores: pd.DataFrame,
    troubles: Troubles,
) -> tuple[pd.DataFrame, Troubles]:
    """A blank slide takes nothing from a patient, but a failed one may hold the tumour."""
    bags, lost = {}, {}
    for patient, own in cohort.slides.items():
        failed = [slide for slide in own if slide in troubles and troubles[slide][0] == "failed"]
        usable = [slide for slide in own if slide not in troubles]
        if failed or not own:
            lost[patient] = "failed", f"The slide {listing(failed)} failed." if own else "No slide was found."
        elif not usable:
            lost[patient] = "empty", "No slide has tissue."
        else:
            bags[patient] = usable
    single = {patient: own[0] for patient, own in bags.items() if len(own) == 1}
    several = {patient: own for patient, own in bags.items() if len(own) > 1}
    scores = pd.concat(
        [
            slide_scores.loc[list(single.values())].set_axis(list(single)),
            _score(saved, inputs, several, cohort.table),
        ]
    )
    return scores.reindex(list(cohort.slides)).rename_axis("patient"), lost


def _score(
    saved: SavedModel, inputs: Inputs, bags: Mapping[str, Sequence[str]], covariates: pd.DataFrame | None
) -> pd.DataFrame:
    if not bags:
        columns = [name for column in saved.score_columns for name in (column, f"{column}_spread")]
        return pd.DataFrame(columns=columns, dtype=float)
    return saved.score(inputs.feature_set, bags, None if covariates is None else covariates.loc[list(bags)])


def _table(
    version: Version,
    saved: SavedModel,
    scores: pd.DataFrame,
    troubles: Troubles,
    seen: set[str],
) -> pd.DataFrame:
    states = [troubles.get(name, ("scored", "")) for name in scores.index]
    facts = {
        "verdict": str(version.verdict),
        "trained_on": scores.index.isin(seen),
        "status": [status for status, _ in states],
        "reason": [reason for _, reason in states],
    }
    parts = []
    for target in saved.targets:
        classes = scores[list(target.score_columns)] if target.task == "multiclass" else {}
        parts.append(top_scores(target, scores).assign(**facts, **classes))
    return pd.concat(parts).sort_index(kind="stable").reset_index()


def top_scores(target: Target, scores: pd.DataFrame) -> pd.DataFrame:
    """One score for each row: of the positive class, of the likeliest of many, or the risk."""
    values = scores[list(target.score_columns)].to_numpy(float)
    spreads = scores[[f"{column}_spread" for column in target.score_columns]].to_numpy(float)
    chosen = np.arange(len(values)), np.nan_to_num(values).argmax(axis=1)
    names = np.array(target.classes[-len(target.score_columns) :] or [""], object)
    columns = {
        "target": target.name,
        "class": np.where(np.isnan(values[chosen]), "", names[chosen[1]]),
        "score": values[chosen],
        "spread": spreads[chosen],
    }
    return pd.DataFrame(columns, scores.index)
