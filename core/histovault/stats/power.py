"""What a stratum of a given size can show."""

import numpy as np
from scipy import special

from histovault.stats.ranking import hanley_variance

POWER = 0.8


def _needed_drop(
    area: float, drop: np.ndarray | float, pairs: np.ndarray, sizes: np.ndarray, alpha: float
) -> np.ndarray:
    """The distance that a two-sided test needs between `area` and a stratum that lies `drop` below it."""
    with np.errstate(divide="ignore", invalid="ignore"):
        null, real = (
            np.sqrt(hanley_variance(value, pairs, sizes)) for value in (area, area - np.asarray(drop))
        )
    return special.ndtri(1 - alpha / 2) * null + special.ndtri(POWER) * real


def smallest_drop(area: float, pairs: np.ndarray, sizes: np.ndarray, alpha: float) -> np.ndarray:
    """The least fall below the AUROC `area` that each stratum shows 4 times in 5; NaN if none would."""
    drops = np.arange(0.001, area, 0.001) if area > 0.001 else np.zeros(1)
    shown = drops >= _needed_drop(area, drops, pairs[:, None], sizes[:, None], alpha)
    return np.where(shown.any(axis=1), drops[shown.argmax(axis=1)], np.nan)


def patients_needed(
    area: float, drop: float, pairs: np.ndarray, sizes: np.ndarray, alpha: float
) -> np.ndarray:
    """The size at which each stratum, with its mix of classes, shows this drop 4 times in 5."""
    candidates = np.unique(np.ceil(np.geomspace(4, 1e7, 1500)))
    shown = drop >= _needed_drop(area, drop, (pairs / sizes**2)[:, None] * candidates**2, candidates, alpha)
    return np.where(shown.any(axis=1), candidates[shown.argmax(axis=1)], np.nan)
