"""Finished work of a run that is not over, so that the same command goes on where it was interrupted."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout

from histovault.training.fitting import FoldResult


@dataclass(frozen=True)
class Journal:
    """A folder of fold results and registered versions, by the model's number in the run."""

    folder: Path

    def has_fold(self, model: int, fold: int) -> bool:
        """Whether that fold is done."""
        return (self.folder / f"{model}-{fold}").exists()

    def fold(self, model: int, fold: int) -> FoldResult:
        """A fold that is done."""
        arrays = safetensors.numpy.load_file(self.folder / f"{model}-{fold}")
        scores = arrays.pop("scores")
        return FoldResult({suffix: data.tobytes() for suffix, data in arrays.items()}, scores)

    def add_fold(self, model: int, fold: int, result: FoldResult) -> None:
        """Keep a fold."""
        files = {suffix: np.frombuffer(data, np.uint8) for suffix, data in result.files.items()}
        self._write(
            f"{model}-{fold}",
            safetensors.numpy.save({"scores": np.ascontiguousarray(result.scores), **files}),
        )

    def version(self, model: int) -> int | None:
        """The number under which a model was registered, if it was."""
        path = self.folder / f"{model}-version"
        return int(path.read_bytes()) if path.exists() else None

    def add_version(self, model: int, number: int) -> None:
        """Note that a model is registered."""
        self._write(f"{model}-version", b"%d" % number)

    def forget(self, model: int) -> None:
        """Drop all that is kept of a model."""
        for path in self.folder.glob(f"{model}-*"):
            path.unlink()

    def _write(self, name: str, data: bytes) -> None:
        partial = self.folder / "partial"
        partial.write_bytes(data)
        partial.replace(self.folder / name)


@contextmanager
def open_journal(parent: Path, digest: str) -> Iterator[Journal]:
    """The run's journal, which goes when the run ends well. A twin of a live run gets one of its own."""
    folder = parent / digest
    parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(parent / f"{digest}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with tempfile.TemporaryDirectory() as private:
            yield Journal(Path(private))
        return
    try:
        folder.mkdir(exist_ok=True)
        yield Journal(folder)
        shutil.rmtree(folder)
    finally:
        lock.release()
