"""Aggregators that are scikit-learn estimators. scikit-learn and skops load only when one is used."""

from typing import Any

import numpy as np

from histovault.errors import InputError, listing
from histovault.training.design import Design
from histovault.training.losses import Head

TRUSTED_TYPES = (
    "sklearn._loss._loss.CyHalfBinomialLoss",
    "sklearn._loss._loss.CyHalfMultinomialLoss",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.tree._tree.Tree",
)
"""Parts of fitted scikit-learn models that are loaded besides what skops trusts by itself."""
SMALLEST_PROBABILITY = 1e-7


def fit(design: Design, vectors: np.ndarray, head: Head, seed: int) -> Any:
    """One target's estimator. For survival, `y` has the fields `event` and `time`, as in scikit-survival."""
    from sklearn.base import is_classifier
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.utils.validation import has_fit_parameter

    assert design.spec.estimator is not None
    estimator = design.spec.estimator(design.settings)
    unseeded = [name for name, value in estimator.get_params().items() if value is None]
    estimator.set_params(**{name: seed for name in unseeded if name.endswith("random_state")})
    rows = head.weights.numpy() > 0
    labels, weights = head.labels.numpy()[rows], head.weights.numpy()[rows]
    weighted = (weights != 1).any() and has_fit_parameter(estimator, "sample_weight")
    if head.task == "survival":
        if is_classifier(estimator):
            raise InputError(f"'{design.spec.name}' is a classifier. For survival, use --aggregator linear.")
        labels = np.rec.fromarrays(
            [labels == 1, head.times.numpy()[rows]], dtype=[("event", bool), ("time", float)]
        )
    elif not hasattr(estimator, "predict_proba"):
        estimator = CalibratedClassifierCV(estimator, cv=3, ensemble=False)
    return estimator.fit(vectors[rows], labels, **({"sample_weight": weights} if weighted else {}))


def logits(estimators: list[Any], design: Design, vectors: np.ndarray) -> np.ndarray:
    """(patients, outputs)."""
    parts = []
    for estimator, target in zip(estimators, design.targets, strict=True):
        if target.task == "survival":
            parts.append(estimator.predict(vectors)[:, None])
            continue
        probabilities = np.zeros((len(vectors), len(target.classes)))
        probabilities[:, estimator.classes_] = estimator.predict_proba(vectors)
        logs = np.log(probabilities + SMALLEST_PROBABILITY)
        parts.append(logs if target.task == "multiclass" else np.diff(logs))
    return np.hstack(parts)


def dump(estimators: list[Any], design: Design) -> bytes:
    """The estimators as a skops file. One that could not be loaded again is refused now."""
    import skops.io

    data = skops.io.dumps(estimators)
    _checked_types(data, design)
    return data


def load(data: bytes, design: Design) -> list[Any]:
    """The estimators of a skops file."""
    import skops.io

    return skops.io.loads(data, trusted=_checked_types(data, design))


def _checked_types(data: bytes, design: Design) -> list[str]:
    """The file's types beyond skops' own list. The installed plugin says which to trust, never the file."""
    import skops.io

    assert design.spec.estimator is not None
    unfitted = skops.io.dumps(design.spec.estimator(design.settings))
    trusted = {*TRUSTED_TYPES, *design.spec.trusted_types, *skops.io.get_untrusted_types(data=unfitted)}
    found = skops.io.get_untrusted_types(data=data)
    if others := sorted(set(found) - trusted):
        raise InputError(
            f"The fitted '{design.spec.name}' holds types that are not trusted: {listing(others)}. "
            "If they belong to it, name them in its AggregatorSpec(trusted_types=...)."
        )
    return found
