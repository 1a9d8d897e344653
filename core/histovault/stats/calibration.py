"""Whether probabilities mean what they say."""

from typing import NamedTuple

import numpy as np
from scipy import special

from histovault.stats.ranking import rank_within

NEWTON_STEPS = 60
LONGEST_STEP = 2.0


class Calibration(NamedTuple):
    """Each group's share of positives, mean probability, slope (ideally 1) and Brier score."""

    observed: np.ndarray
    expected: np.ndarray
    slope: np.ndarray
    brier: np.ndarray


def is_probability(scores: np.ndarray) -> bool:
    """Whether all scores lie between 0 and 1."""
    return bool(((scores >= 0) & (scores <= 1)).all())


def group_calibration(probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Calibration:
    """Calibration within the groups 0, 1, 2…. The slope is NaN where scores separate the classes."""
    sizes = np.bincount(groups)
    observed, expected, brier = (
        np.bincount(groups, values) / sizes
        for values in (labels, probabilities, (probabilities - labels) ** 2)
    )
    logits = special.logit(np.clip(probabilities, 1e-7, 1 - 1e-7))
    areas = rank_within(logits, labels, groups).value
    overlapping = (areas > 0) & (areas < 1)
    slopes = np.full(len(sizes), np.nan)
    if overlapping.any():
        kept = overlapping[groups]
        slopes[overlapping] = _slopes(logits[kept], labels[kept], (overlapping.cumsum() - 1)[groups[kept]])
    return Calibration(observed, expected, slopes, brier)


def _slopes(logits: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """One logistic regression of label on logit for each group, all in step by Newton's method."""
    sizes = np.bincount(groups)
    logits = logits - (np.bincount(groups, logits) / sizes)[groups]
    fit = np.array([special.logit(np.bincount(groups, labels) / sizes), np.zeros(len(sizes))])
    for _ in range(NEWTON_STEPS):
        fitted = special.expit(fit[0, groups] + fit[1, groups] * logits)
        error, weight = labels - fitted, fitted * (1 - fitted)
        g0, g1, h00, h01, h11 = (
            np.bincount(groups, terms)
            for terms in (error, error * logits, weight, weight * logits, weight * logits**2)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            step = np.array([h11 * g0 - h01 * g1, h00 * g1 - h01 * g0]) / (h00 * h11 - h01**2)
            length = np.abs(step).max(axis=0)
            fit += step / np.maximum(length / LONGEST_STEP, 1)
        if not (length > 1e-6).any():
            break
    return np.where(length <= 1e-6, fit[1], np.nan)
