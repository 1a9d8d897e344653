"""Two models on the same patients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histovault import stats
from histovault.auditing.cases import against_the_rest
from histovault.auditing.subject import Subject
from histovault.cohort.ids import patient_key
from histovault.errors import InputError, listing
from histovault.plugin.analysis import Target
from histovault.stats.resampling import paired_bootstrap

COLUMNS = ["target", "n", "auroc_first", "auroc_second", "difference", "low", "high", "p_delong"]


@dataclass(frozen=True, eq=False)
class Pairing:
    """Two models' scores for the same patients. With `times`, the labels are events."""

    target: str
    first: np.ndarray
    second: np.ndarray
    labels: np.ndarray
    times: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The first model less the second.

    Attributes:
        table: For each target, both AUROCs, their difference with DeLong's interval and test, the paired
            bootstrap's, and `q`, DeLong's p-value corrected over the targets.
        wilcoxon_p: The signed-rank test of the differences over the targets. NaN for a single one.
    """

    table: pd.DataFrame
    wilcoxon_p: float

    @property
    def sentence(self) -> str:
        """The comparison in words."""
        difference = self.table["difference"].dropna()
        if len(self.table) > 1:
            return (
                f"The first model is ahead on {(difference > 0).sum()} of {len(difference)} targets, by a "
                f"median of {difference.median():+.3f} (Wilcoxon signed-rank p = {self.wilcoxon_p:.2g})."
            )
        row = self.table.iloc[0]
        return (
            f"First less second: {row['difference']:+.3f} (95% interval {row['low']:+.3f} to "
            f"{row['high']:+.3f}, DeLong p = {row['p_delong']:.2g}) on {row['n']:,} shared patients."
        )

    def __repr__(self) -> str:
        return f"{self.table.to_string(index=False, float_format='{:.3f}'.format)}\n{self.sentence}"

    def _repr_html_(self) -> str:
        from histovault.reports.page import render

        return render("notebook.html", heading="Comparison", sentences=[self.sentence], table=self.table)


def compare_scores(pairings: Sequence[Pairing], resamples: int = 1_000, seed: int = 0) -> Comparison:
    """DeLong's test and a paired bootstrap for each target, and Wilcoxon's test over them."""
    rows, resampled = [], []
    for pair in pairings:
        arrays = pair.first, pair.second, pair.labels, pair.times
        areas = (stats.rank_within(scores, pair.labels, times=pair.times).average() for scores in arrays[:2])
        rows.append([pair.target, len(pair.labels), *areas, *stats.delong_test(*arrays)])
        resampled.append(paired_bootstrap(*arrays, resamples=resamples, seed=seed)[1:])
    table = pd.DataFrame(rows, columns=COLUMNS)
    table[["bootstrap_low", "bootstrap_high", "p_bootstrap"]] = resampled
    table["q"] = stats.benjamini_hochberg(table["p_delong"])
    differences = table["difference"].dropna()
    if len(differences) < 2:
        return Comparison(table, np.nan)
    from scipy.stats import wilcoxon

    return Comparison(table, float(wilcoxon(differences).pvalue) if differences.any() else 1.0)


def pair_up(first: Subject, second: Subject) -> list[Pairing]:
    """The targets, classes and patients that both have."""
    if not (first.cohort.has_ids and second.cohort.has_ids) and not first.cohort.table.equals(
        second.cohort.table
    ):
        raise InputError(
            "The tables have no patient ids to pair their rows by. Name them with --patient-column."
        )
    others = {target.name: target for target in second.targets}
    pairings = [
        pair for one in first.targets if one.name in others for pair in _paired(one, others[one.name])
    ]
    if not pairings:
        raise InputError(
            f"{first.title} and {second.title} share no target. Name one that both have with --label."
        )
    return pairings


def _paired(one: Target, other: Target) -> list[Pairing]:
    places = other.covariates.index.map(patient_key).get_indexer(one.covariates.index.map(patient_key))
    own, theirs = np.flatnonzero(places >= 0), places[places >= 0]
    if not len(own):
        raise InputError(f"No patient has '{one.name}' and a score in both tables. Check their patient ids.")
    differ = (one.labels[own] != other.labels[theirs]) | (
        one.task != "binary" and one.classes != other.classes
    )
    if one.times is not None and other.times is not None:
        differ |= ~np.isclose(one.times[own], other.times[theirs])
    if differ.any():
        patients = listing(one.covariates.index[own[differ]], 5)
        raise InputError(f"The tables disagree on '{one.name}' for {patients}. Correct one of them.")
    times = None if one.times is None else one.times[own]
    rivals = {name: scores for name, scores, _ in against_the_rest(other)}
    return [
        Pairing(
            f"{one.name} {name}" if name else one.name, scores[own], rivals[name][theirs], labels[own], times
        )
        for name, scores, labels in against_the_rest(one)
        if name in rivals
    ]
