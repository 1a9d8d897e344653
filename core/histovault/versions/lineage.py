"""From a version to what it was made of, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import pandas as pd

from histovault.cohort.ids import patient_key, slide_stem
from histovault.training.saved import SavedModel
from histovault_registry.registry import Registry
from histovault_registry.tables import audits_table
from histovault_registry.version import Version
from histovault_stores.store import FeatureStore


@dataclass(frozen=True, eq=False)
class Lineage:
    """What a version was made of.

    Attributes:
        model: `NAME@VERSION`.
        features: The feature set that it was trained on.
        parent: What it was fine-tuned from, if anything.
        children: The versions that were fine-tuned from it.
        slides: `slide`, `patient`, `fingerprint`, and `stored`: whether the feature set's vectors
            for the slide are now the `same`, `changed` or `gone`.
        audits: Its audits, with the MLflow run of each.
    """

    model: str
    features: str
    parent: str
    children: list[str]
    slides: pd.DataFrame
    audits: pd.DataFrame

    def __repr__(self) -> str:
        stored = ", ".join(
            f"{count:,} {state}" for state, count in self.slides["stored"].value_counts().items()
        )
        patients = self.slides["patient"].nunique()
        lines = [
            f"{self.model} was trained on {len(self.slides):,} slides of {patients:,} patients in the "
            f"feature set '{self.features}' (now {stored}), and has {len(self.audits)} audit(s)."
        ]
        lines += [f"It was fine-tuned from {self.parent}."] if self.parent else []
        lines += [f"Fine-tuned from it: {', '.join(self.children)}."] if self.children else []
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        tables = (table.to_html(index=False, max_rows=10) for table in (self.audits, self.slides))
        return f"<p>{escape(repr(self))}</p>{''.join(tables)}"


def trace(version: Version, saved: SavedModel, registry: Registry, store: FeatureStore) -> Lineage:
    """The lineage of one version."""
    name = version.facts.feature_set
    records = store.open(name).records(saved.slides["slide"]) if name in store else {}
    stored = [
        "gone" if slide not in records else "same" if records[slide].features_digest == digest else "changed"
        for slide, digest in zip(saved.slides["slide"], saved.slides["digest"], strict=True)
    ]
    slides = saved.slides[["slide", "patient", "fingerprint"]].assign(stored=stored)
    children = [str(other) for other in registry.versions() if other.facts.parent == str(version)]
    return Lineage(str(version), name, version.facts.parent, children, slides, audits_table(version))


def trained_on(
    registry: Registry, features: str | None, patient: str | None, slide: str | None
) -> Sequence[Version]:
    """The versions that learned from all that is named, themselves or through the one they started from."""
    versions = registry.versions()
    by_cohort: dict[str, bool] = {}

    def saw_patient_and_slide(version: Version) -> bool:
        if version.patients_digest not in by_cohort:
            own = registry.patients(version)
            if patient is not None:
                own = {name: own[name] for name in own if patient_key(name) == patient_key(patient)}
            by_cohort[version.patients_digest] = any(
                slide is None or slide in slides or slide_stem(slide) in slides for slides in own.values()
            )
        return by_cohort[version.patients_digest]

    found: set[str] = set()
    for version in sorted(versions, key=lambda version: version.created_ms):  # parents come first
        itself = features in (None, version.facts.feature_set) and (
            (patient is None and slide is None) or saw_patient_and_slide(version)
        )
        if itself or version.facts.parent in found:
            found.add(str(version))
    return [version for version in versions if str(version) in found]
