"""Training towards scores that tell nothing about a confounder once the label is known."""

import numpy as np
import torch
from torch import Tensor

from histovault.training.scaling import feature_scales, principal_axes

PROBE_PENALTIES = 10.0 ** np.arange(2, -3.1, -0.5)
FEWEST_IN_LEVEL = 5
HEAVIEST_WEIGHT = 5.0


def label_groups(codes: np.ndarray) -> np.ndarray:
    """The groups within which a confounder is to make no difference: classes, or event by time quartile."""
    if codes.ndim == 1:
        return np.nan_to_num(codes, nan=-1).astype(int)
    times, events = codes.T
    quartile = np.searchsorted(np.nanquantile(times, [0.25, 0.5, 0.75]), times)
    return np.nan_to_num(4 * events + quartile, nan=-1).astype(int)


def balancing_weights(groups: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Weights under which label and level are unrelated. Each label keeps its total, and -1 is unknown."""
    weights, both = np.ones(len(groups)), (groups >= 0) & (levels >= 0)
    if both.any():
        group, level = groups[both], levels[both]
        counts = np.zeros((group.max() + 1, level.max() + 1))
        np.add.at(counts, (group, level), 1)
        expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
        ratios = np.minimum((expected + 1) / (counts + 1), HEAVIEST_WEIGHT)[group, level]
        weights[both] = ratios * np.bincount(group)[group] / np.bincount(group, ratios)[group]
    return weights


def level_contrasts(groups: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """(patients, levels): each level's indicator less its share in the label, at unit variance.

    Scores that are unrelated to the confounder given the label have no covariance with any column.
    """
    both = (groups >= 0) & (levels >= 0)
    common = np.flatnonzero(np.bincount(levels[both]) >= FEWEST_IN_LEVEL)
    contrasts = ((levels[:, None] == common) & both[:, None]).astype(np.float32)
    for group in np.unique(groups[both]):
        members = both & (groups == group)
        contrasts[members] -= contrasts[members].mean(0)
    spread = contrasts.std(0)
    return contrasts[:, spread > 0] / spread[spread > 0]


def correction(vectors: Tensor, logits: Tensor, contrasts: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear term that cancels the logits' covariance with the contrasts.

    It is a multiple of a ridge probe that reads the confounder from the vectors. The probe's effect is
    measured leaving each patient out: on those it was fitted to, it would seem to do more than it does.
    `strength` weighs the covariance that is left against the variance that the term adds.
    """
    centre, scales, count = vectors.mean(0), feature_scales(vectors), len(vectors)
    axes, variances = principal_axes((vectors - centre) * scales)
    scores = (vectors - centre) * scales @ axes

    def probe(penalty: float) -> tuple[Tensor, Tensor]:
        inverse = 1 / (count * (variances + penalty))
        weight, leverage = inverse[:, None] * (scores.T @ contrasts), (scores.square() @ inverse)[:, None]
        return weight, (scores @ weight - leverage * contrasts) / (1 - leverage).clamp(min=1e-3)

    weight, left_out = min(
        map(probe, PROBE_PENALTIES), key=lambda fit: float((fit[1] - contrasts).square().sum())
    )
    effect, covariance = contrasts.T @ left_out / count, contrasts.T @ logits / count
    normal = strength * effect.T @ effect + left_out.T @ left_out / count
    multiples = torch.linalg.pinv(normal, rtol=1e-4, hermitian=True) @ (strength * effect.T @ covariance)
    weight = -scales[:, None] * (axes @ weight @ multiples)
    return weight, -centre @ weight


def dependence(logits: Tensor, groups: Tensor, contrasts: Tensor, weights: Tensor) -> Tensor:
    """For each model, about the share of the scores' variance within labels that the levels explain.

    Args:
        logits: (patients, models, outputs).
        groups: (patients,) from `label_groups`.
        contrasts: (patients, levels) from `level_contrasts`.
        weights: (patients, models): 1 for the patients that count, else 0.
    """
    members = torch.nn.functional.one_hot(groups.clamp(min=0)).float()
    sums = torch.einsum("pg,pm,pmo->gmo", members, weights, logits)
    means = sums / (members.T @ weights).clamp(min=1)[..., None]
    residuals = (logits - means[groups.clamp(min=0)]) * weights[..., None]
    # Without each patient's product with itself, a small batch shows no dependence that is not there.
    pairs = torch.einsum("pl,pmo->lmo", contrasts, residuals).square().sum((0, 2))
    own = torch.einsum("p,pmo->m", contrasts.square().sum(1), residuals.square())
    count = weights.sum(0).clamp(min=1)
    return (pairs - own) / count / (residuals.square().sum((0, 2)) + 0.01 * count)
