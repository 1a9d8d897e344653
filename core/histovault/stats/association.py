"""How the variables of a cohort go together."""

import numpy as np
from scipy import special

from histovault.stats.testing import count_table

CELL_PADDING = 0.01
"""Added to each cell of an odds ratio, as in the figures of Dawood et al."""


def pair_tables(flags: np.ndarray) -> np.ndarray:
    """The counts n₁₁, n₁₀, n₀₁, n₀₀ for every two columns of 1, 0 and NaN: shape (4, columns, columns)."""
    yes, no = (flags == 1).astype(np.float32), (flags == 0).astype(np.float32)
    only = yes.T @ no
    return np.array([yes.T @ yes, only, only.T, no.T @ no]).astype(np.int64)


def log2_odds(cells: np.ndarray) -> np.ndarray:
    """The log₂ odds ratio of tables whose first axis is n₁₁, n₁₀, n₀₁, n₀₀."""
    both, first, second, neither = cells + CELL_PADDING
    return np.log2(both * neither / (first * second))


def fisher_exact(cells: np.ndarray) -> np.ndarray:
    """Two-sided p-values of many 2 × 2 tables at once, given as four rows n₁₁, n₁₀, n₀₁, n₀₀."""
    seen, firsts, seconds, total = cells[0], cells[0] + cells[1], cells[0] + cells[2], cells.sum(axis=0)
    factorials = special.gammaln(np.arange(total.max(initial=0) + 1) + 1)
    margins = sum(factorials[[firsts, total - firsts, seconds, total - seconds]]) - factorials[total]

    def log_chance(both: np.ndarray) -> np.ndarray:
        return margins - sum(
            factorials[[both, firsts - both, seconds - both, total - firsts - seconds + both]]
        )

    limit = log_chance(seen) + 1e-7
    mode = (firsts + 1) * (seconds + 1) // (total + 2)
    p = np.zeros(len(seen))
    for step, end in ((1, np.minimum(firsts, seconds)), (-1, np.maximum(0, firsts + seconds - total))):
        # Bisect for the table nearest the mode on this side that is no likelier than the one seen.
        likelier, start = mode, end
        while (apart := np.abs(start - likelier) > 1).any():
            middle = np.where(apart, (start + likelier) // 2, start)
            rare = log_chance(middle) <= limit
            likelier, start = np.where(rare | ~apart, likelier, middle), np.where(rare, middle, start)
        first_term = np.where(log_chance(start) <= limit, np.exp(log_chance(start)), 0)
        corners = [start, firsts - start, seconds - start, total - firsts - seconds + start]
        p += _tail_sum(first_term, np.array(corners, float)[[1, 2, 0, 3] if step > 0 else [0, 3, 1, 2]])
    return np.where(log_chance(mode) <= limit, 1, np.minimum(p, 1))


def _tail_sum(term: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Add up the chances of tables as the first two cells fall and the last two rise, while they matter."""
    sums, going = term.copy(), np.arange(len(term))
    while len(going):
        term = term * cells[0] * cells[1] / ((cells[2] + 1) * (cells[3] + 1))
        sums[going] += term
        matters = term > 1e-13 * sums[going]
        going, term, cells = going[matters], term[matters], cells[:, matters] + [[-1], [-1], [1], [1]]
    return sums


def odds_change_test(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The change in log₂ odds between two cohorts and Woolf's p-value, with a half added to each cell."""
    signs = np.array([1, -1, -1, 1])
    change = signs @ (np.log(second + 0.5) - np.log(first + 0.5))
    error = np.sqrt((1 / (first + 0.5) + 1 / (second + 0.5)).sum(axis=0))
    return change / np.log(2), 2 * special.ndtr(-np.abs(change) / error)


def independence_test(first: np.ndarray, second: np.ndarray) -> float:
    """The p-value that two codes are unrelated, or NaN if one is constant.

    Two by two, this is Fisher's test. Larger tables take Pearson's statistic, referred to a chi-square
    with its exact mean and variance under shuffling (Haldane 1940), so that rare levels raise no false alarm.
    """
    table = count_table(first, second)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return np.nan
    if table.shape == (2, 2):
        return float(fisher_exact(table.reshape(4, 1))[0])
    n, (rows, columns) = float(table.sum()), table.shape
    if n < 4:
        return 1.0
    row_sums, column_sums = table.sum(axis=1), table.sum(axis=0)
    statistic = n * ((table**2 / np.outer(row_sums, column_sums)).sum() - 1)
    mean = (rows - 1) * (columns - 1) * n / (n - 1)
    row_spread, column_spread = ((size - 1) * (n - size) / (n - 1) for size in (rows, columns))
    row_skew, column_skew = (
        (n * (1 / sums).sum() - len(sums) ** 2) / (n - 2) for sums in (row_sums, column_sums)
    )
    variance = 2 * n / (n - 3) * (row_spread - row_skew) * (column_spread - column_skew)
    variance += n**2 / (n - 1) * row_skew * column_skew
    if variance < 1e-9:
        return 1.0
    return float(special.chdtrc(2 * mean**2 / variance, max(2 * mean * statistic / variance, 0)))
