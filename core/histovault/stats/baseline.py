"""What a variable alone predicts, in cross-validation."""

import numpy as np

from histovault.stats.survival import expected_events


def one_hot_svm(labels: np.ndarray, levels: np.ndarray, level_count: int) -> np.ndarray:
    """Each level's decision value under a linear SVM on the one-hot levels.

    This is scikit-learn's `LinearSVC` at its defaults, solved exactly. Every decision value lies between
    −1 and 1, so the squared hinge is the square, and the fit is ridge regression on the signs.
    """
    sizes = np.bincount(levels, minlength=level_count)
    sums = np.bincount(levels, 2.0 * labels - 1, level_count)
    shrinkage = 2 / (1 + 2 * sizes)
    intercept = shrinkage @ sums / (1 + shrinkage @ sizes)
    return intercept + shrinkage * (sums - sizes * intercept)


def baseline_scores(
    labels: np.ndarray, levels: np.ndarray, folds: np.ndarray, times: np.ndarray | None = None
) -> np.ndarray:
    """Out-of-fold scores from the levels alone: the SVM, or for survival events over expected events."""
    scores, count = np.empty(len(labels)), int(levels.max()) + 1
    for fold in np.unique(folds):
        train = folds != fold
        if times is None:
            by_level = one_hot_svm(labels[train], levels[train], count)
        else:
            expected = np.bincount(levels[train], expected_events(labels[train], times[train]), count)
            by_level = (np.bincount(levels[train], labels[train], count) + 1) / (expected + 1)
        scores[~train] = by_level[levels[~train]]
    return scores
