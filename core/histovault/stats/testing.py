"""What the tests share: corrections and codes for groups."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


class ChiSquare(NamedTuple):
    """A test statistic, its degrees of freedom and its p-value, which is NaN where nothing can be tested."""

    statistic: float
    freedom: int
    p: float


def benjamini_hochberg(p_values: ArrayLike, more_tests: int = 0) -> np.ndarray:
    """The q-values. NaNs stay NaN and are no tests. `more_tests` count as if their p-values were 1."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    q = np.full(len(p), np.nan)
    scaled = p[order] * (len(order) + more_tests) / np.arange(1, len(order) + 1)
    q[order] = np.minimum.accumulate(scaled[::-1])[::-1].clip(max=1)
    return q


def crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Codes 0, 1, 2… for the combinations of two codes that occur."""
    return np.unique(first.astype(np.int64) * (int(second.max()) + 1) + second, return_inverse=True)[1]


def count_table(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """How often each combination of two codes occurs."""
    shape = int(rows.max(initial=0)) + 1, int(columns.max(initial=0)) + 1
    cells = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def chi_square(statistic: float, freedom: int) -> ChiSquare:
    """A statistic with its p-value."""
    statistic = max(float(statistic), 0.0)
    return ChiSquare(statistic, freedom, float(special.chdtrc(freedom, statistic)) if freedom else np.nan)
