"""Whether scores go with a variable among patients of one block, and by how much."""

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from histovault.stats.testing import ChiSquare, chi_square, count_table, crossed

NEWTON_STEPS = 20
STEADYING_PATIENTS = 5
"""A small fold's spread is drawn towards that of all, as if by this many more patients."""


def centred(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """The values less their block's mean."""
    return values - (np.bincount(blocks, values) / np.maximum(np.bincount(blocks), 1))[blocks]


def centred_ranks(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Van Elteren's scores: midranks within the block over its size plus one, less a half."""
    cells = crossed(blocks, np.unique(values, return_inverse=True)[1])
    tied, sizes = np.bincount(cells), np.bincount(blocks)
    midranks = (tied.cumsum() - (tied - 1) / 2)[cells] - (sizes.cumsum() - sizes)[blocks]
    return midranks / (sizes[blocks] + 1) - 0.5


def _block_variances(ranks: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return np.bincount(blocks, ranks**2) / np.maximum(np.bincount(blocks) - 1, 1)


def _level_scatter(table: np.ndarray) -> np.ndarray:
    """The scatter of one-hot levels about their mean, summed over the blocks in the table's rows."""
    return np.diag(table.sum(axis=0)) - (table.T / np.maximum(table.sum(axis=1), 1)) @ table


def _inverse_scatter(table: np.ndarray, block_weights: np.ndarray) -> tuple[np.ndarray, int]:
    """A generalised inverse of `_level_scatter` with weighted blocks, and its rank.

    The scatter is a diagonal less a term for each block, so hundreds of sites need no large decomposition.
    """
    diagonal = block_weights @ table
    scales = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    rows = table * np.sqrt(block_weights / np.maximum(table.sum(axis=1), 1))[:, None] * scales
    _, sizes, directions = np.linalg.svd(rows, full_matrices=False)
    lost = sizes**2 > 1 - 1e-9
    gains = np.where(lost, 0, 1 / np.where(lost, 1, 1 - sizes**2)) - 1
    inverse = np.diag(scales**2) + ((directions * scales).T * gains) @ (directions * scales)
    return inverse, int(np.count_nonzero(diagonal) - lost.sum())


def level_test(scores: np.ndarray, levels: np.ndarray, blocks: np.ndarray) -> ChiSquare:
    """The stratified Kruskal–Wallis test, which for two levels is van Elteren's."""
    ranks = centred_ranks(scores, blocks)
    inverse, freedom = _inverse_scatter(count_table(blocks, levels), _block_variances(ranks, blocks))
    sums = np.bincount(levels, ranks)
    return chi_square(sums @ inverse @ sums, freedom)


def trend_test(scores: np.ndarray, numbers: np.ndarray, blocks: np.ndarray) -> ChiSquare:
    """Spearman's rank correlation within each block, combined over the blocks."""
    ranks, others = centred_ranks(scores, blocks), centred_ranks(numbers, blocks)
    variance = _block_variances(ranks, blocks) @ np.bincount(blocks, others**2)
    return chi_square((ranks @ others) ** 2 / variance, 1) if variance else chi_square(0, 0)


def held_out_test(scores: np.ndarray, levels: np.ndarray, blocks: np.ndarray, folds: np.ndarray) -> ChiSquare:
    """`level_test` for levels that each lie in one fold: within the folds, and between them.

    Whatever lifts one fold's patients by chance also sinks the models of the other folds, which learn from
    those patients. So the folds' offsets are k / (k − 1) times as wide as those of any k groups.
    """
    within, between = level_test(scores, levels, crossed(blocks, folds)), level_test(scores, folds, blocks)
    count = len(np.unique(folds))
    statistic = within.statistic + between.statistic * (1 - 1 / count) ** 2
    return chi_square(statistic, within.freedom + between.freedom)


def on_one_scale(
    scores: np.ndarray, labels: np.ndarray, folds: np.ndarray, probabilities: bool, survival: bool
) -> np.ndarray:
    """Out-of-fold scores without what differs between the folds' models, whoever their patients are.

    That is how steep each model is, and the share of positives that it learned from. What stays is how far a
    fold's patients lie from the point at which its model expects them.
    """
    logits = special.logit(scores.clip(1e-15, 1 - 1e-15)) if probabilities else scores
    cells, sizes, share = crossed(folds, labels), np.bincount(folds), labels.mean()
    # As if every fold had the cohort's mix of labels.
    weights = np.where(labels, share, 1 - share) / np.bincount(cells)[cells]
    weights /= np.bincount(folds, weights)[folds]
    means = offsets = np.bincount(folds, weights * logits).astype(float)
    # A model's intercept sets the mean of its probabilities, so a steeper one has another mean logit.
    for _ in range(NEWTON_STEPS * probabilities):
        chances = special.expit(logits - offsets[folds])
        slopes = np.bincount(folds, weights * chances * (1 - chances)) + 1e-12
        offsets = offsets + np.clip((np.bincount(folds, weights * chances) - share) / slopes, -1, 1)
    if not survival:
        priors = special.logit((labels.sum() - np.bincount(folds, labels) + 0.5) / (len(labels) - sizes + 1))
        priors -= np.average(priors, weights=sizes)
        # A model of balanced classes has no such prior, so only as much is taken off as the scores show.
        offsets = offsets - priors * np.clip((sizes * priors) @ offsets / (sizes @ priors**2 + 1e-12), 0, 1)
    squares = centred(logits, cells) ** 2
    variances = (np.bincount(folds, squares) + STEADYING_PATIENTS * squares.mean()) / (
        sizes + STEADYING_PATIENTS
    )
    offsets = offsets - np.average(offsets, weights=sizes)
    return (logits - (means - offsets)[folds]) / np.sqrt(np.where(variances > 0, variances, 1))[folds]


def level_offsets(scores: np.ndarray, levels: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Each level's sum of centred ranks over the root of its size: large where it surely scores higher."""
    return np.bincount(levels, centred_ranks(scores, blocks)) / np.sqrt(np.maximum(np.bincount(levels), 1))


def score_shift(
    scores: np.ndarray,
    labels: np.ndarray,
    levels: np.ndarray,
    blocks: np.ndarray,
    folds: np.ndarray | None = None,
) -> float:
    """How far the levels move the scores, as a share of what the label does.

    In a least-squares fit of the scores on levels and blocks, this is twice the standard deviation of the
    levels' offsets, less what noise explains, over the label's coefficient. Given `folds`, both are taken
    within folds. It is NaN where the fit cannot tell levels from labels.
    """
    scores = scores / (np.abs(scores).max() or 1)
    scores = (scores - scores.mean()) / (scores.std() or 1)
    table = count_table(blocks, levels)
    inverse, freedom = _inverse_scatter(table, np.ones(len(table)))
    within = centred(scores, blocks)
    sums = np.bincount(levels, within)
    offsets = inverse @ sums
    spare = len(scores) - np.count_nonzero(table.any(axis=1)) - freedom
    # Levels that no chain of shared blocks links have no common scale, so each family is centred alone.
    links = sparse.csr_array(table)
    families = connected_components(links.T @ links, directed=False)[1]
    cells = families[levels] if folds is None else crossed(families[levels], folds)
    contrast = centred(labels.astype(float), cells)
    if not freedom or spare <= 0 or not contrast.any():
        return np.nan
    separation = contrast @ (scores - offsets[levels]) / (contrast @ contrast)
    noise = (within @ within - sums @ offsets) / spare
    scatter = _level_scatter(count_table(cells, levels))
    variance = max(offsets @ scatter @ offsets - noise * np.sum(scatter * inverse), 0) / len(scores)
    return float(2 * np.sqrt(variance) / max(abs(separation), 1e-6))
