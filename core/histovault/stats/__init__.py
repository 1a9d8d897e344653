"""Pure functions on arrays. Permutation tests and bootstraps, which need numba, are in `resampling`."""

from histovault.stats.ranking import (
    Difference,
    Estimate,
    auroc,
    auroc_interval,
    concordance,
    delong_test,
    rank_within,
)
from histovault.stats.survival import cox_regression, kaplan_meier, logrank_test
from histovault.stats.testing import benjamini_hochberg

__all__ = [
    "Difference",
    "Estimate",
    "auroc",
    "auroc_interval",
    "benjamini_hochberg",
    "concordance",
    "cox_regression",
    "delong_test",
    "kaplan_meier",
    "logrank_test",
    "rank_within",
]
