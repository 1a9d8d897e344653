"""Zarr v3 arrays, written and read as plain files.

The zarr library spends milliseconds on each array, copies each chunk, and reads a missing one as its fill
value. These arrays are uncompressed and chunked by rows only, so a chunk can go straight to its place.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from histovault_stores.backend import Backend, Files
from histovault_stores.errors import DamagedError
from histovault_stores.precision import all_finite
from histovault_stores.sealed import MAX_NUMBER

CHUNK_BYTES = 8 << 20
CHECKSUM_BYTES = 4
DIMENSIONS = {
    "features": ("tile", "dim"),
    "x": ("tile",),
    "y": ("tile",),
    "tissue_fraction": ("tile",),
    "sharpness": ("tile",),
    "mask_preview": ("mask_y", "mask_x"),
}
_FILL_VALUES = {"f": "NaN", "i": -(2**63), "u": 0, "b": False}


def encode_array(name: str, values: np.ndarray) -> tuple[dict[str, Any], Files]:
    """An array's entry in the slide's record, and its files."""
    # Zarr pads the last chunk to full size, so the rows are spread evenly.
    chunk_rows = max(1, math.ceil(len(values) / max(1, math.ceil(values.nbytes / CHUNK_BYTES))))
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": values.shape,
        "data_type": values.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": (chunk_rows, *values.shape[1:])}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _FILL_VALUES[values.dtype.kind],
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "dimension_names": DIMENSIONS[name],
    }
    text = json.dumps(metadata).encode()
    files: Files = {f"{name}/zarr.json": [text]}
    checksums = []
    for number, start in enumerate(range(0, len(values), chunk_rows)):
        content = _bytes_of(np.ascontiguousarray(values[start : start + chunk_rows]))
        padding = bytes(chunk_rows * values[0].nbytes - len(content))
        checksums.append(google_crc32c.extend(google_crc32c.value(content), padding))
        tail = padding + checksums[-1].to_bytes(CHECKSUM_BYTES, "little")
        files[_chunk_key(name, number, values.ndim)] = [content.data, tail]
    entry = {
        "dtype": values.dtype.name,
        "shape": values.shape,
        "chunk_rows": chunk_rows,
        "metadata_crc32c": google_crc32c.value(text),
        "chunk_crc32c": checksums,
    }
    return entry, files


@dataclass(frozen=True)
class StoredArray:
    """An array as the slide's record describes it. Whatever is read is checked against that."""

    backend: Backend
    group: str
    name: str
    dtype: str
    shape: Sequence[int]
    chunk_rows: int
    metadata_crc32c: int
    chunk_crc32c: Sequence[int]

    @classmethod
    def of_entry(cls, backend: Backend, group: str, name: str, entry: Any) -> StoredArray:
        """The array that an entry in a slide's record describes."""
        with suppress(TypeError):
            array = cls(backend, group, name, **entry)
            if (
                all(type(size) is int and 0 <= size < MAX_NUMBER for size in (*array.shape, array.chunk_rows))
                and len(array.shape) == len(DIMENSIONS[name])
                and array.chunk_rows
                and isinstance(array.chunk_crc32c, list)
                and len(array.chunk_crc32c) == math.ceil(array.shape[0] / array.chunk_rows)
            ):
                return array
        raise DamagedError(f"its record has an impossible entry for the array {name}")

    def check_metadata(self) -> None:
        """Make sure that other readers of Zarr see what was written."""
        key = f"{self.name}/zarr.json"
        content = self.backend.read(f"{self.group}/{key}")
        if content is None:
            raise DamagedError(f"{key} is missing or unreadable")
        if google_crc32c.value(content) != self.metadata_crc32c:
            raise DamagedError(f"{key} fails its checksum")
        own = json.loads(content)
        chunk_rows = own["chunk_grid"]["configuration"]["chunk_shape"][0]
        if (own["data_type"], own["shape"], chunk_rows) != (self.dtype, self.shape, self.chunk_rows):
            raise DamagedError(f"{key} and the slide's record describe different arrays")

    def read(self, chunks: range | None = None) -> np.ndarray:
        """The rows of these consecutive chunks. Default: all."""
        self.check_metadata()
        chunks = range(len(self.chunk_crc32c)) if chunks is None else chunks
        rows = min(self.shape[0], chunks.stop * self.chunk_rows) - chunks.start * self.chunk_rows
        values = np.empty((rows, *self.shape[1:]), self.dtype)
        for start, number in zip(range(0, rows, self.chunk_rows), chunks, strict=True):
            self._read_chunk(number, values[start : start + self.chunk_rows])
        return values

    def _read_chunk(self, number: int, rows: np.ndarray) -> None:
        key, content = _chunk_key(self.name, number, rows.ndim), _bytes_of(rows)
        tail = self.backend.read_into(f"{self.group}/{key}", content.data)
        if tail is None:
            raise DamagedError(f"{key} is missing, cut short or unreadable")
        if len(content) + len(tail) != self.chunk_rows * rows[0].nbytes + CHECKSUM_BYTES:
            raise DamagedError(f"{key} has the wrong length")
        checksum = google_crc32c.extend(google_crc32c.value(content), tail[:-CHECKSUM_BYTES])
        # The record's copy of the checksum also catches a sound chunk in the wrong place.
        if not checksum == int.from_bytes(tail[-CHECKSUM_BYTES:], "little") == self.chunk_crc32c[number]:
            raise DamagedError(f"{key} fails its checksum")
        if rows.dtype.kind == "f" and not all_finite(rows):
            raise DamagedError(f"{key} holds NaN or infinite values")


def _chunk_key(name: str, number: int, dimensions: int) -> str:
    return f"{name}/c/{number}" + "/0" * (dimensions - 1)


def _bytes_of(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)
