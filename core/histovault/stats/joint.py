"""What a score adds to many variables taken together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from histovault.stats.ranking import rank_within
from histovault.stats.survival import expected_events

FOLDS = 5
SLIGHT_PENALTY = 0.001
"""Keeps a fit finite where a level holds one class. More would leave imbalance, which flatters the score."""
MIN_RESIDUAL_SD = 0.3
"""Where the variables explain nearly all of a score, what is left is the misfit of a linear model."""
MIN_OVERLAP_PATIENTS = 2
"""With less weight left, the variables fix the label, and no two patients are alike but for it."""
INTERACTING_TERMS = 5
EVENTS_PER_TERM = 3
MAX_STEPS = 30


class JointTest(NamedTuple):
    """The one-sided p-value that scores tell of the label beyond the variables, and three AUROCs.

    `joint` is between patients who are alike in the variables. `known` is of the variables alone and
    `combined` of them with the score, both cross-validated.
    """

    p: float
    joint: float
    known: float
    combined: float


@dataclass(frozen=True)
class Terms:
    """A design matrix. One variable is kept as `groups`, so that hundreds of sites need no dense columns."""

    groups: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, levels: Sequence[np.ndarray], numbers: Sequence[np.ndarray], patients: int) -> Terms:
        """One-hot levels, of which -1 is one too, and the normal scores of numbers, with 0 for NaN."""
        codes = [np.unique(own, return_inverse=True)[1] for own in levels] or [np.zeros(patients, int)]
        largest = int(np.argmax([own.max() for own in codes]))
        groups = codes.pop(largest)
        columns = [np.ones(patients)]
        for own in codes:
            sizes = np.bincount(own)
            columns += [own == level for level in range(len(sizes)) if level != sizes.argmax()]
        for values in numbers:
            columns.append(np.zeros(patients))
            columns[-1][~np.isnan(values)] = normal_scores(values[~np.isnan(values)])
        return cls(groups, np.array(columns, float).T)

    def plus(self, *columns: np.ndarray) -> Terms:
        """With more columns."""
        return replace(self, columns=np.column_stack([self.columns, *columns]))

    def group_sums(self, values: np.ndarray) -> np.ndarray:
        """(groups, columns) from (patients, columns)."""
        cells = self.groups[:, None] * values.shape[1] + np.arange(values.shape[1])
        return np.bincount(cells.ravel(), values.ravel()).reshape(-1, values.shape[1])

    def centred(self, values: np.ndarray) -> np.ndarray:
        """(patients, columns) less their group's mean."""
        return values - (self.group_sums(values) / np.bincount(self.groups)[:, None])[self.groups]


def normal_scores(values: np.ndarray) -> np.ndarray:
    """The values' midranks as quantiles of the standard normal distribution."""
    _, index, ties = np.unique(values, return_inverse=True, return_counts=True)
    return special.ndtri((ties.cumsum() - ties / 2) / len(values))[index]


def joint_test(
    scores: np.ndarray, labels: np.ndarray, terms: Terms, times: np.ndarray | None = None
) -> JointTest:
    """The generalised covariance measure (Shah and Peters 2020) of scores and labels, given the terms.

    Args:
        scores: (patients, classes), with one column for a binary label or for survival.
        labels: The same shape: whether the patient is of that class, or had the event.
        terms: The variables.
        times: Follow-up times, for survival. The label's residuals are then martingale residuals.
    """
    plain = _LeastSquares(terms)
    pairs = zip(scores.T, labels.T, strict=True)
    classes = [_one_class(normal_scores(own), truth, terms, plain, times) for own, truth in pairs]
    products, variances, areas = map(np.array, zip(*classes, strict=True))
    # The products' own spread allows for unequal noise, but is too small by chance if positives are few.
    by_patient, freedom = products.sum(axis=0), len(scores) - plain.rank - 1
    variance = max(by_patient @ by_patient * len(scores) / max(freedom, 1), variances.sum())
    defined = np.isfinite(areas).sum(axis=0)
    p = special.stdtr(freedom, -by_patient.sum() / np.sqrt(variance)) if defined[0] and variance else np.nan
    means = np.where(defined, np.nansum(areas, axis=0) / np.maximum(defined, 1), np.nan)
    return JointTest(float(p), *means.tolist())


class _LeastSquares:
    """Projects onto terms."""

    def __init__(self, terms: Terms) -> None:
        self.terms, centred = terms, terms.centred(terms.columns)
        sizes, directions = np.linalg.eigh(centred.T @ centred)
        kept = sizes > 1e-9 * max(sizes.max(), 1)
        self.basis = centred @ (directions[:, kept] / np.sqrt(sizes[kept]))
        self.rank = int(terms.groups.max() + 1 + kept.sum())

    def residuals(self, values: np.ndarray) -> np.ndarray:
        centred = self.terms.centred(values[:, None])[:, 0]
        return centred - self.basis @ (centred @ self.basis)


def _one_class(
    scores: np.ndarray, labels: np.ndarray, terms: Terms, plain: _LeastSquares, times: np.ndarray | None
) -> tuple[np.ndarray, float, tuple[float, float, float]]:
    """Each patient's product of residuals, their sum's variance under equal noise, and the three AUROCs."""
    excess = labels - (labels.mean() if times is None else expected_events(labels, times))
    strongest = _strongest(terms.columns, scores, excess)
    # Real labels follow no additive model, and nor does a score that was fitted to them.
    interactions = [a * b for a, b in combinations(terms.columns[:, strongest[:INTERACTING_TERMS]].T, 2)]
    spline = _spline(scores - plain.residuals(scores))
    flexible = _LeastSquares(terms.plus(*interactions, *spline))

    events = labels.sum() if times is not None else min(labels.sum(), (~labels).sum())
    few = np.r_[0, strongest[: max(events // EVENTS_PER_TERM, 1)]]
    balancing = Terms(terms.groups, terms.columns[:, few]).plus(*spline)
    risks = _fit(balancing, labels, times, np.ones(len(labels), bool), SLIGHT_PENALTY)
    expected = _expected(risks, labels, times, np.ones(len(labels), bool))

    score_left, label_left = flexible.residuals(scores), flexible.residuals(labels - expected)
    noise = max(score_left @ score_left / max(len(scores) - flexible.rank, 1), MIN_RESIDUAL_SD**2)
    overlap = np.abs(labels - expected)
    if overlap.sum() < MIN_OVERLAP_PATIENTS:
        joint = np.nan
    elif times is None:
        joint = overlap_auroc(scores, labels, overlap)
    else:
        joint = overlap_concordance(scores, labels, times, risks)
    folds = np.lexsort((*terms.columns.T, terms.groups, excess, scores, labels)).argsort() % FOLDS
    known, combined = (_cross_validated(own, labels, times, folds) for own in (terms, terms.plus(scores)))
    return score_left * label_left, noise * (label_left @ label_left), (joint, known, combined)


def _strongest(columns: np.ndarray, scores: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """The columns after the intercept, by how closely they go with the score or the label."""
    centred, both = columns[:, 1:] - columns[:, 1:].mean(axis=0), np.column_stack([scores, excess])
    ties = centred.T @ ((both - both.mean(axis=0)) / (both.std(axis=0) + 1e-12))
    return 1 + np.argsort(-(ties**2).sum(axis=1) / ((centred**2).sum(axis=0) + 1e-12), kind="stable")


def _spline(index: np.ndarray) -> list[np.ndarray]:
    """A linear spline in what the variables predict of the score."""
    index = index.round(9)
    return [index, *(np.maximum(index - knot, 0) for knot in np.quantile(index, [0.25, 0.5, 0.75, 0.9]))]


def _expected(
    risks: np.ndarray, labels: np.ndarray, times: np.ndarray | None, rows: np.ndarray
) -> np.ndarray:
    """The probabilities of these logits, or the events expected at these log hazards. 0 outside `rows`."""
    if times is None:
        return special.expit(risks) * rows
    return expected_events(labels & rows, times, np.exp(risks - risks.max()) * rows)


def _fit(
    terms: Terms, labels: np.ndarray, times: np.ndarray | None, rows: np.ndarray, penalty: float
) -> np.ndarray:
    """Everybody's logits or log hazards, by ridge logistic or Cox regression on `rows`."""
    columns, groups = terms.columns, terms.groups
    penalties = np.r_[1e-6, np.full(columns.shape[1] - 1, penalty)]
    slopes, offsets = np.zeros(columns.shape[1]), np.zeros(groups.max() + 1)
    risks = np.zeros(len(labels))
    for _ in range(MAX_STEPS):
        expected = _expected(risks, labels, times, rows)
        weights = expected * (1 - expected) if times is None else expected
        errors, weighted = labels * rows - expected, columns * weights[:, None]
        # Newton's step. The groups' block of the Hessian is diagonal, and is eliminated first.
        diagonal, across = np.bincount(groups, weights) + penalty, terms.group_sums(weighted)
        pull = (np.bincount(groups, errors) - penalty * offsets) / diagonal
        hessian = weighted.T @ columns + np.diag(penalties) - (across.T / diagonal) @ across
        gradient = errors @ columns - penalties * slopes - pull @ across
        step = linalg.cho_solve(linalg.cho_factor(hessian, check_finite=False), gradient, check_finite=False)
        group_step = pull - across @ step / diagonal
        change = columns @ step + group_step[groups]
        share = 1 / max(np.abs(change[rows]).max() / 4, 1)
        slopes, offsets, risks = slopes + share * step, offsets + share * group_step, risks + share * change
        if weights @ change**2 < 1e-2:
            break
    return risks


def _cross_validated(terms: Terms, labels: np.ndarray, times: np.ndarray | None, folds: np.ndarray) -> float:
    """The mean AUROC over the folds. Below chance is noise, which would flatter whatever is set beside it."""
    risks, penalty = np.zeros(len(labels)), max(1, terms.columns.shape[1] / 10)
    for fold in np.unique(folds):
        risks[folds == fold] = _fit(terms, labels, times, folds != fold, penalty)[folds == fold]
    return float(np.maximum(rank_within(risks.round(9), labels, folds, times).average(), 0.5))


def overlap_auroc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The AUROC in which a pair weighs the product of its patients' weights."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, weights * labels), np.bincount(ranks, weights * ~labels)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else np.nan


def overlap_concordance(
    scores: np.ndarray, events: np.ndarray, times: np.ndarray, risks: np.ndarray
) -> float:
    """The concordance in which those who outlive an event weigh their relative hazard.

    As with overlap weights, that makes them resemble the patients who have the events.
    """
    from histovault.stats.kernels import hazard_weighted_pairs

    order = np.lexsort((events, -times))
    ranks, hazards = np.unique(scores, return_inverse=True)[1], np.exp(risks - risks.max())
    wins, pairs = hazard_weighted_pairs(ranks[order], events[order], hazards[order])
    return wins / pairs if pairs else np.nan
