"""Any tool's feature file, by its extension."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from histovault_stores.errors import StoreError
from histovault_stores.foreign.hdf5 import read_hdf5
from histovault_stores.foreign.parts import ForeignSlide
from histovault_stores.foreign.tensors import read_numpy, read_torch, sidecar_of, with_sidecar

READERS = {
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    ".pt": read_torch,
    ".pth": read_torch,
    ".npy": read_numpy,
    ".npz": read_numpy,
}
# What h5py, torch and NumPy raise on a file that is cut short, or is something else.
_BAD_FILE = (
    *(OSError, EOFError, MemoryError, RuntimeError, ValueError, TypeError, LookupError, AttributeError),
    *(AssertionError, SyntaxError, struct.error, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into one message that names it."""
    try:
        yield
    except StoreError as error:
        raise StoreError(f"{path}: {error}") from error
    except _BAD_FILE as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise StoreError(f"{path} cannot be read ({cause}). Copy or extract it again.") from error


def read_slide(path: Path) -> ForeignSlide:
    """The slide in a file that holds one."""
    with blaming(path):
        slide = READERS[path.suffix.lower()](path)
    if (
        len(slide.bag)
        and slide.bag.x is None
        and slide.recipe.level == "tile"
        and (sidecar := sidecar_of(path))
    ):
        with blaming(sidecar):
            return with_sidecar(slide, sidecar)
    return slide
