"""Which slides are in the files and folders that a user named."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from histovault.errors import InputError, StoreError, listing
from histovault.slides.sources import TABLE_NAME, files_below, require_utf8
from histovault_stores.foreign.parts import ForeignSlide, foreign_slide
from histovault_stores.foreign.reading import READERS, blaming, read_slide
from histovault_stores.foreign.tensors import COORDINATES, archived_slides, read_archive, sidecar_of

_LOOKS_LIKE_FEATURES = re.compile(
    r"\.(csv|tsv|xls[xm]?|parquet|feather|arrow|pkl|pickle|joblib|safetensors|mat|h5ad|he5|hdf"
    r"|tfrecords?|h5|pt|np[yz])(\.(gz|bz2|xz|zst))?$",
    re.IGNORECASE,
)
_BARE_ARRAY = re.compile(rb"0([,\t]\d+)+\r?\n-?\d+\.[\de+-]+[,\t]|[,\t]0([,\t]\d+)+\r?\n0[,\t]")
MAX_HEADER_BYTES = 1 << 16
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """One slide in one file, not read yet."""

    slide: str
    path: Path
    load: Callable[[], ForeignSlide]


def find_sources(
    inputs: Iterable[str | os.PathLike[str]], was_imported: Callable[[Path], bool] = lambda _: False
) -> list[Source]:
    """Every slide in these files and folders. Two sources of one id are refused.

    A table that `was_imported` is neither refused nor passed over, so that its slides can become stale.
    """
    files: dict[Path, None] = {}
    passed_over: list[Path] = []
    for name in inputs:
        path = Path(os.path.abspath(Path(name).expanduser()))  # noqa: PTH100  # `resolve` loses a link's name
        taken, others = _search(path, was_imported) if path.is_dir() else ([_named_file(path)], [])
        files |= dict.fromkeys(taken)
        passed_over += others
    sidecars = {sidecar_of(path) for path in files if path.suffix.lower() in READERS}
    archives, sources = _Archives(), []
    for path in (path for path in files if path not in sidecars):
        require_utf8(path)
        if _holds_tiles(path):
            sources.append(Source(_slide_of(path), path, partial(_table_of_tiles, path)))
        elif TABLE_NAME.search(path.name):
            sources += _table_sources(path, was_imported)
        elif slides := archives.slides(path):
            sources += [Source(slide, path, partial(archives.load, path, slide)) for slide in slides]
        else:
            sources.append(Source(_slide_of(path), path, partial(read_slide, path)))
    _report(sorted(set(passed_over) - files.keys()), {source.slide for source in sources})
    return _one_for_each_slide(sources)


def _slide_of(path: Path) -> str:
    from histovault.cohort.ids import slide_stem

    return slide_stem(TABLE_NAME.sub("", path.name) if TABLE_NAME.search(path.name) else path.stem)


def _named_file(path: Path) -> Path:
    if TABLE_NAME.search(path.name):
        return path
    if not path.exists():
        raise InputError(f"{path} does not exist. Name feature files, or folders of them.")
    if path.suffix.lower() not in READERS:
        raise InputError(
            f"{path} is no feature file. Name {', '.join(READERS)} files or a table of vectors; "
            "slides go to `histovault embed`."
        )
    return path


def _search(folder: Path, was_imported: Callable[[Path], bool]) -> tuple[list[Path], list[Path]]:
    """The feature files under a folder, and the other files that look like some."""
    taken, others = list[Path](), list[Path]()
    for path in sorted(files_below(folder, skipped_folder="")):
        if path.suffix.lower() in READERS:
            only_tiling = path.stem.endswith(COORDINATES) or "patches" in path.parts[len(folder.parts) : -1]
            (others if only_tiling else taken).append(path)
        elif _LOOKS_LIKE_FEATURES.search(path.name) or path.parent.suffix == ".zarr":
            others.append(path.parent if path.parent.suffix == ".zarr" else path)
    tables = [path for path in others if TABLE_NAME.search(path.name)]
    if taken := taken or [path for path in tables if _holds_tiles(path) or was_imported(path)]:
        return taken, others
    unread = f", only {listing((path.name for path in others), 3)}" if others else ""
    raise InputError(
        f"{folder} holds no feature files ({', '.join(READERS)}){unread}. Name a table by its own path."
    )


def _report(passed_over: list[Path], slides: set[str]) -> None:
    """Name the files that may hold a slide which is not imported."""
    stems = (
        (path, _slide_of(path).removesuffix(COORDINATES).removesuffix("_patches")) for path in passed_over
    )
    if unread := [path for path, slide in stems if slide not in slides]:
        logger.warning(
            "These files are not imported: %s. If they hold features, name them by their own paths, "
            "saved as %s or a table.",
            *(listing(unread), ", ".join(READERS)),
        )


def _holds_tiles(path: Path) -> bool:
    """Whether a file starts as pandas writes a bare array. Such a table need not be read for its ids."""
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return bool(_BARE_ARRAY.match(file.read(MAX_HEADER_BYTES)))
    return False


def _table_sources(path: Path, was_imported: Callable[[Path], bool]) -> list[Source]:
    from histovault.importing.vector_tables import table_slides

    try:
        return [Source(slide or _slide_of(path), path, load) for slide, load in table_slides(path)]
    except InputError:
        if not was_imported(path):
            raise
        return [Source(_slide_of(path), path, partial(_table_of_tiles, path))]  # it fails again, in its turn


def _table_of_tiles(path: Path) -> ForeignSlide:
    from histovault.importing.vector_tables import table_slides

    try:
        (slide, load), *_ = table_slides(path)
    except InputError as error:
        raise StoreError(str(error)) from error
    with blaming(path):
        if slide is not None:
            raise StoreError(
                "Its first column is not all numbers. Correct it, or head it 'slide' if it holds ids."
            )
        return load()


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
        if isinstance(content, StoreError):
            raise StoreError(str(content)) from content
        with blaming(path):
            return foreign_slide("NumPy", *content[slide])

    @staticmethod
    def _content_or_error(path: Path) -> dict | StoreError:
        try:
            with blaming(path):
                return read_archive(path)
        except StoreError as error:
            return error
