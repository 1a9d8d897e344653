"""How well one score for each class names the right class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from histovault.stats.ranking import auroc


def confusion_matrix(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Patients by true class (rows) and highest-scoring class (columns)."""
    classes = scores.shape[1]
    cells = truth.astype(np.int64) * classes + scores.argmax(axis=1)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def top_k_accuracy(scores: np.ndarray, truth: np.ndarray, k: int) -> float:
    """The share of patients whose class is among the `k` highest scores. Ties share the places."""
    own = scores[np.arange(len(truth)), truth.astype(np.int64), None]
    return float(np.clip((k - (scores > own).sum(axis=1)) / (scores == own).sum(axis=1), 0, 1).mean())


def per_class(scores: np.ndarray, truth: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
    """Each class against the rest: its patients, AUROC, sensitivity and specificity."""
    confusion = confusion_matrix(scores, truth)
    right, members, called = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    with np.errstate(invalid="ignore"):
        return pd.DataFrame(
            {
                "class": list(names),
                "n": members,
                "auroc": [auroc(scores[:, index], truth == index) for index in range(len(names))],
                "sensitivity": right / members,
                "specificity": 1 - (called - right) / (len(truth) - members),
            }
        )
