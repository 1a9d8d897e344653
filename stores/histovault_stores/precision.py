"""Which values may be stored, and in how many bits."""

from collections.abc import Callable

import numpy as np

from histovault_stores.errors import StoreError

SAMPLED_ROWS = 128
ROWS_THAT_SHOW_A_RANGE = 8
MAX_ERROR_SHARE = 0.02


def all_finite(values: np.ndarray) -> bool:
    """`np.isfinite(values).all()` from the floats' bit patterns, which is many times faster for float16."""
    if not values.size or values.dtype not in (np.float16, np.float32):
        return bool(np.isfinite(values).all())
    signed, unsigned = (f"{kind}{values.itemsize}" for kind in "iu")
    infinities = np.array([np.inf, -np.inf], values.dtype)
    return bool(
        values.view(signed).max() < infinities.view(signed)[0]
        and values.view(unsigned).max() < infinities.view(unsigned)[1]
    )


def _halved(features: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(features, np.float16)


def storable(
    features: np.ndarray, narrow: bool = True, halve: Callable[[np.ndarray], np.ndarray] = _halved
) -> np.ndarray:
    """The features as float16, or as float32 where float16 would damage them or `narrow` is off."""
    with np.errstate(over="ignore", invalid="ignore"):
        if features.dtype == np.float16 or (narrow and not _blurred_by_float16(features)):
            half = halve(features)
            if all_finite(half):
                return half
        wide = np.ascontiguousarray(features, np.float32)
    if not all_finite(wide):
        rows = np.flatnonzero(~np.isfinite(wide).all(axis=1))
        raise StoreError(
            f"{len(rows):,} of its {len(wide):,} vectors hold NaN or infinite values (first: number "
            f"{rows[0]}): a value is missing, or the encoder overflowed. Compute them again in float32."
        )
    return wide


def _blurred_by_float16(features: np.ndarray) -> bool:
    """Whether rounding hides the differences in some dimension: tiny values, or a large offset."""
    if not features.size:
        return False
    sample = features[:: max(1, len(features) // SAMPLED_ROWS)].astype(np.float32)
    error = np.abs(sample.astype(np.float16) - sample).max(axis=0)
    scale = np.abs(sample).max(axis=0)
    if len(sample) >= ROWS_THAT_SHOW_A_RANGE:
        spread = np.ptp(sample, axis=0)
        scale = np.where(spread > 0, spread, scale)
    return bool((error > MAX_ERROR_SHARE * scale).any())
