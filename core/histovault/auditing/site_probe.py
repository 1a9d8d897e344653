"""How well a feature set gives away where each slide came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from histovault.cohort.cohort import Cohort
from histovault.errors import InputError
from histovault.progress import progress
from histovault.stats.classes import per_class
from histovault.stats.roles import column_for

if TYPE_CHECKING:
    from histovault_stores.feature_set import FeatureSet

FOLDS = 5
FEWEST_PATIENTS = 20
"""Smaller sites are left out, unless no two sites are this large."""
MOST_PATIENTS = 20_000


@dataclass(frozen=True)
class SiteProbe:
    """A cross-validated linear model of the site on each patient's mean vector.

    Attributes:
        features: The feature set.
        column: The column of sites.
        patients: Those in the sites that are large enough.
        left_out: Those in smaller sites, without a site or features, or beyond a sample of 20,000.
        accuracy: The share whose site it names.
        balanced_accuracy: The mean of that over the sites.
        largest_share: The accuracy of always naming the largest site.
        sites: Each site's patients, AUROC, sensitivity and specificity.
    """

    features: str
    column: str
    patients: int
    left_out: int
    accuracy: float
    balanced_accuracy: float
    largest_share: float
    sites: pd.DataFrame = field(repr=False)

    def __str__(self) -> str:
        return (
            f"From the features '{self.features}', a linear model names the {self.column} of "
            f"{self.accuracy:.0%} of {self.patients:,} patients, among {len(self.sites)} sites; naming the "
            f"largest would give {self.largest_share:.0%}."
        )


def probe_site(cohort: Cohort, feature_set: FeatureSet, column: str | None, seed: int) -> SiteProbe:
    """Fit and test the probe, with folds by patient."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not (column := column or column_for("site", cohort.table.columns)):
        raise InputError(
            f"{cohort.source} has no column of sites under a usual name. Name it with --site-column."
        )
    tiles = {
        slide: record.tiles
        for slide, record in feature_set.records().items()
        if record.status not in ("empty", "stale")
    }
    slides = cohort.match(tiles).slides
    sites = cohort.column(column)[[bool(slides[patient]) for patient in cohort.table.index]].dropna()
    sites = sites.sample(min(len(sites), MOST_PATIENTS), random_state=seed).sort_index()
    sizes = sites.value_counts()
    sites = sites[sites.map(sizes) >= (FEWEST_PATIENTS if (sizes >= FEWEST_PATIENTS).sum() > 1 else FOLDS)]
    truth, names = pd.factorize(sites, sort=True)
    if len(names) < 2:
        raise InputError(
            f"The probe needs two values of '{column}' with {FOLDS} patients each. Leave out --features."
        )
    own = [slide for patient in sites.index for slide in slides[patient]]
    counts = np.array([len(slides[patient]) for patient in sites.index])
    weights, starts = np.array([[tiles[slide]] for slide in own], np.float32), counts.cumsum() - counts
    vectors = np.add.reduceat(feature_set.pooled(own).to_numpy() * weights, starts) / np.add.reduceat(
        weights, starts
    )
    scores = np.empty((len(truth), len(names)))
    with progress("Site probe", FOLDS, "folds") as advance:
        for train, test in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(vectors, truth):
            model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1_000, tol=1e-3))
            scores[test] = model.fit(vectors[train], truth[train]).predict_proba(vectors[test])
            advance()
    table = per_class(scores, truth, list(names)).rename(columns={"class": "site"})
    return SiteProbe(
        features=feature_set.name,
        column=str(sites.name),
        patients=len(truth),
        left_out=len(cohort) - len(truth),
        accuracy=float((scores.argmax(axis=1) == truth).mean()),
        balanced_accuracy=float(table["sensitivity"].mean()),
        largest_share=float(table["n"].max() / len(truth)),
        sites=table,
    )
