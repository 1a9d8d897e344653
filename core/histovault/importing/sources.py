"""Which slides are in the files and folders that a user named."""

from __future__ import annotations

import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from histovault.errors import InputError, StoreError, listing
from histovault.slides.sources import files_below, require_utf8
from histovault_stores.foreign.parts import ForeignSlide, foreign_slide
from histovault_stores.foreign.reading import READERS, blaming, read_slide
from histovault_stores.foreign.tensors import COORDINATES, archived_slides, read_archive

_TABLE = re.compile(r"\.(csv|tsv|txt|xls[xm]?|parquet)(\.gz|#.*)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One slide in one file, not read yet."""

    slide: str
    path: Path
    load: Callable[[], ForeignSlide]


def find_sources(inputs: Iterable[str | os.PathLike[str]]) -> list[Source]:
    """Every slide in these files and folders. Two sources of one id are refused."""
    from histovault.cohort.ids import slide_stem

    archives, sources = _Archives(), []
    for path in dict.fromkeys(file for name in inputs for file in _files(Path(name).expanduser())):
        require_utf8(path)
        if _TABLE.search(path.name):
            from histovault.importing.vector_tables import table_slides

            sources += [Source(slide, path, load) for slide, load in table_slides(path)]
        elif slides := archives.slides(path):
            sources += [Source(slide, path, partial(archives.load, path, slide)) for slide in slides]
        else:
            sources.append(Source(slide_stem(path.stem), path, partial(read_slide, path)))
    return _one_for_each_slide(sources)


def _files(path: Path) -> list[Path]:
    path = Path(os.path.abspath(path))  # noqa: PTH100  # unlike `resolve`, it keeps a link's own name
    if path.is_dir():
        if found := sorted(_feature_files(path)):
            return found
        raise InputError(
            f"{path} holds no feature files ({', '.join(READERS)}). Name a table by its own path."
        )
    if _TABLE.search(path.name):
        return [path]
    if not path.exists():
        raise InputError(f"{path} does not exist. Name feature files, or folders of them.")
    if path.suffix.lower() not in READERS:
        raise InputError(
            f"{path} is no feature file. Name {', '.join(READERS)} files or a table of vectors; "
            "slides go to `histovault embed`."
        )
    return [path]


def _feature_files(folder: Path) -> Iterator[Path]:
    """The feature files under a folder, without the files that hold only coordinates."""
    for path in files_below(folder, skipped_folder="patches"):
        if path.suffix.lower() in READERS and not path.stem.endswith(COORDINATES):
            yield path


def _one_for_each_slide(sources: list[Source]) -> list[Source]:
    by_slide = defaultdict(list)
    for source in sources:
        by_slide[source.slide].append(source)
    for slide, found in by_slide.items():
        # CLAM writes each slide twice, and only the HDF5 file has coordinates.
        places = {source.path.parent: source for source in found}
        with_coordinates = found[0].path.parent.with_name("h5_files") if len(found) == 2 else None
        if with_coordinates and places.keys() == {with_coordinates, with_coordinates.with_name("pt_files")}:
            by_slide[slide] = [places[with_coordinates]]
    if clashes := [slide for slide, found in by_slide.items() if len(found) > 1]:
        paths = " and ".join(str(source.path) for source in by_slide[clashes[0]][:3])
        more = f" The same goes for {listing(clashes[1:], 3)}." if clashes[1:] else ""
        raise InputError(
            f"The slide '{clashes[0]}' comes more than once: in {paths}.{more} "
            "Name the files of one encoder only, or give each slide its own id."
        )
    return [found[0] for found in by_slide.values()]


class _Archives:
    """Files of many slides. Each is read once, and only the latest few stay in memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = lru_cache(maxsize=2)(self._content_or_error)

    def slides(self, path: Path) -> list[str] | None:
        try:
            with blaming(path):
                return archived_slides(path) if path.suffix.lower() == ".npz" else None
        except StoreError:
            return None  # it fails again, in its turn, as the file of one slide

    def load(self, path: Path, slide: str) -> ForeignSlide:
        with self._lock:
            content = self._read(path)
        if isinstance(content, str):
            raise StoreError(content)
        with blaming(path):
            return foreign_slide("NumPy", *content[slide])

    @staticmethod
    def _content_or_error(path: Path) -> dict | str:
        try:
            with blaming(path):
                return read_archive(path)
        except StoreError as error:
            return str(error)
