"""Kaplan–Meier curves, the log-rank test and Cox regression."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from histovault.stats.ranking import Z_95
from histovault.stats.testing import ChiSquare, chi_square

if TYPE_CHECKING:
    import pandas as pd


class SurvivalCurve(NamedTuple):
    """The share without an event just after each distinct time, and the patients at risk at that time."""

    times: np.ndarray
    survival: np.ndarray
    at_risk: np.ndarray


def _life_table(events: ArrayLike, times: ArrayLike) -> tuple[np.ndarray, ...]:
    """The distinct times, each patient's index into them, and the events and patients at risk at each."""
    distinct, index = np.unique(np.asarray(times, dtype=float), return_inverse=True)
    deaths = np.bincount(index, np.asarray(events, dtype=float))
    return distinct, index, deaths, np.bincount(index)[::-1].cumsum()[::-1]


def kaplan_meier(events: ArrayLike, times: ArrayLike) -> SurvivalCurve:
    """The product-limit estimate."""
    distinct, _, deaths, at_risk = _life_table(events, times)
    return SurvivalCurve(distinct, np.cumprod(1 - deaths / at_risk), at_risk)


def expected_events(events: ArrayLike, times: ArrayLike, hazards: np.ndarray | None = None) -> np.ndarray:
    """The cumulative hazard at each patient's own time: Nelson–Aalen's, or given `hazards` Breslow's."""
    _, index, deaths, at_risk = _life_table(events, times)
    if hazards is None:
        return np.cumsum(deaths / at_risk)[index]
    exposed = np.bincount(index, hazards)[::-1].cumsum()[::-1]
    return hazards * np.cumsum(deaths / np.where(deaths > 0, exposed, 1))[index]


def logrank_test(groups: ArrayLike, events: ArrayLike, times: ArrayLike) -> ChiSquare:
    """Whether survival differs between the groups."""
    names, codes = np.unique(np.asarray(groups), return_inverse=True)
    _, index, deaths, at_risk = _life_table(events, times)
    # Only event times matter, so patients leave the risk set at the last one that they reach.
    last = np.cumsum(deaths > 0)[index]
    deaths, at_risk = deaths[deaths > 0], at_risk[deaths > 0]
    leaving = np.zeros((len(deaths) + 1, len(names)))
    np.add.at(leaving, (last, codes), 1)
    shares = leaving[::-1].cumsum(axis=0)[::-1][1:] / at_risk[:, None]
    weights = deaths * (at_risk - deaths) / np.maximum(at_risk - 1, 1)
    covariance = np.diag(weights @ shares) - (shares.T * weights) @ shares
    excess = np.bincount(codes, np.asarray(events, dtype=float)) - deaths @ shares
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > 1e-9 * max(variances.max(), 1)
    return chi_square(((excess @ directions[:, kept]) ** 2 / variances[kept]).sum(), int(kept.sum()))


def cox_regression(terms: pd.DataFrame, events: ArrayLike, times: ArrayLike) -> pd.DataFrame:
    """Hazard ratios with 95% Wald intervals, one row for each numeric column. NaN where the fit fails."""
    import pandas as pd
    from statsmodels.duration.hazard_regression import PHReg

    design = terms.to_numpy(dtype=float)
    model = PHReg(
        np.asarray(times, float), design - design.mean(axis=0), np.asarray(events, float), ties="efron"
    )
    with warnings.catch_warnings(action="ignore"):
        try:
            fit = model.fit()
            slopes, errors = fit.params, fit.bse
        except np.linalg.LinAlgError:
            slopes = errors = np.full(design.shape[1], np.nan)
        return pd.DataFrame(
            {
                "term": terms.columns,
                "hazard_ratio": np.exp(slopes),
                "low": np.exp(slopes - Z_95 * errors),
                "high": np.exp(slopes + Z_95 * errors),
                "p": 2 * special.ndtr(-np.abs(slopes / errors)),
            }
        )
