"""Each task's metrics, as the mean over the folds, with a 95% interval."""

from collections.abc import Sequence

import numpy as np

from histovault.stats import rank_within
from histovault.stats.classes import per_class, top_k_accuracy
from histovault.stats.ranking import Z_95
from histovault.training.targets import Target, known

TOP_K = (1, 3, 5)


def main_metric(target: Target) -> str:
    """The name of the figure by which a model of this target is judged."""
    return "c_index" if target.task == "survival" else "auroc"


def fold_metrics(
    target: Target, folds: Sequence[tuple[np.ndarray, np.ndarray]], patients: int
) -> dict[str, float]:
    """The metrics of each fold's (scores, labels), of `patients` different test patients with a label."""
    folds = [(scores[known(codes)], codes[known(codes)]) for scores, codes in folds]
    rankings = np.array([_ranking(target, *fold) for fold in folds])
    values, variances = rankings[~np.isnan(rankings[:, 0])].T
    scores, codes = (np.concatenate(parts) for parts in zip(*folds, strict=True))
    name = main_metric(target)
    mean, error, spread = np.nan, np.nan, np.nan
    if len(values):
        # Splits whose test patients overlap are worth only as many folds as they have different patients.
        independent = len(values) * patients / len(codes)
        mean, spread = values.mean(), values.std()
        error = np.sqrt(variances.mean() / independent)
    low, high = np.clip([mean - Z_95 * error, mean + Z_95 * error], 0, 1)
    metrics = {
        name: mean,
        f"{name}_low": low,
        f"{name}_high": high,
        f"{name}_sd": spread,
        "patients": patients,
    }
    if len(codes):
        metrics |= _pooled(target, scores, codes)
    return {key: float(value) for key, value in metrics.items()}


def _ranking(target: Target, scores: np.ndarray, codes: np.ndarray) -> tuple[float, float]:
    """AUROC, macro AUROC or concordance, and DeLong's variance."""
    if not len(codes):
        return np.nan, np.nan
    if target.task == "survival":
        rankings = [rank_within(scores[:, 0], codes[:, 1], times=codes[:, 0])]
    elif target.task == "binary":
        rankings = [rank_within(scores[:, 0], codes)]
    else:
        rankings = [rank_within(column, codes == level) for level, column in enumerate(scores.T)]
    if not (defined := [ranking for ranking in rankings if ranking.pairs[0] > 0]):
        return np.nan, np.nan
    influence = np.nan_to_num([ranking.influence for ranking in defined]).mean(0)
    return float(np.mean([ranking.value[0] for ranking in defined])), float(influence @ influence)


def _pooled(target: Target, scores: np.ndarray, codes: np.ndarray) -> dict[str, float]:
    """What is taken over all folds together."""
    pooled = {f"pooled_{main_metric(target)}": _ranking(target, scores, codes)[0]}
    if target.task == "survival":
        return pooled | {"events": codes[:, 1].sum()}
    if target.task == "binary":
        called, positive = scores[:, 0] >= 0.5, codes == 1
        return pooled | {
            "positives": positive.sum(),
            "brier": np.square(scores[:, 0] - codes).mean(),
            "sensitivity": _mean(called[positive]),
            "specificity": _mean(~called[~positive]),
        }
    top = {f"top_{k}": top_k_accuracy(scores, codes, k) for k in TOP_K if k < len(target.classes)}
    return (
        pooled | top | {"balanced_accuracy": per_class(scores, codes, target.classes)["sensitivity"].mean()}
    )


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan
