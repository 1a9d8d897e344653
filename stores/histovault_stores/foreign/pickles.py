"""PyTorch files, read without running anything that they name."""

import pickle
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from histovault_stores.errors import StoreError

# torch keeps one list of allowed names for the whole process.
_ALLOWING = threading.Lock()


class _PickledType:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = state[1]


class _PickledArray:
    """Stands in for NumPy's own constructors, which could make objects of a file's bytes."""

    def __init__(self, *_: Any) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        _version, shape, kind, by_columns, content = self.state
        dtype = np.dtype(kind.byte_order + kind.code)
        if dtype.kind not in "fiub":
            raise StoreError(f"It holds a NumPy array of {dtype}. Save numbers of shape (tiles, width).")
        return np.frombuffer(content, dtype).reshape(shape, order="F" if by_columns else "C").copy()


class _PickledScalar(_PickledArray):
    """Stands in for one NumPy number."""

    def __init__(self, kind: _PickledType, content: bytes) -> None:
        self.state = (1, (), kind, False, content)


_STAND_INS: list[Any] = [
    (_PickledType, "numpy.dtype"),
    (_PickledArray, "numpy.ndarray"),
    *((_PickledArray, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_PickledScalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def load_named(path: Path) -> Mapping[str, Any]:
    """What a file holds, by name. Each may be tensors or NumPy arrays, and is ready for `as_array`."""
    try:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            with _ALLOWING, torch.serialization.safe_globals(_STAND_INS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise StoreError(
            "It is damaged, or a pickle of more than tensors and arrays, which could run code. "
            "If you trust it, load it yourself and save only the tensor."
        ) from None
    return content if isinstance(content, Mapping) else {"features": content}


def as_array(value: Any) -> np.ndarray:
    """A tensor, an array, or a list of them with one for each tile, as one array."""
    if isinstance(value, list | tuple):
        return np.array([as_array(item) for item in value])
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
    return np.asarray(value)
