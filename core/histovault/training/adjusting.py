"""Training towards scores that tell nothing about a confounder once the label is known."""

import numpy as np
import torch
from torch import Tensor

from histovault.training.scaling import principal_axes

NOISY_VARIANCE = 0.5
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


def confounder_directions(vectors: Tensor, contrasts: Tensor) -> Tensor:
    """(width, directions), orthonormal: where the levels' mean vectors differ among patients of one label.

    Along axes of little variance the measured differences are mostly noise, behind which a model would
    hide a real one. So the differences count twice: as measured, and shrunk along those axes.
    """
    vectors = vectors - vectors.mean(0)
    axes, variances = principal_axes(vectors)
    trust = variances / (variances + NOISY_VARIANCE * variances.sum() / vectors.shape[1]).clamp(min=1e-30)
    measured = vectors.T @ contrasts
    offsets = torch.cat([measured, (axes * trust) @ (axes.T @ measured)], dim=1)
    directions, sizes, _ = torch.linalg.svd(offsets, full_matrices=False)
    return directions[:, : min(int((sizes > 1e-3 * sizes[0]).sum()), vectors.shape[1] // 2)].contiguous()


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
