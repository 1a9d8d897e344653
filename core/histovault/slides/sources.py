"""Turns files, folders and tables of paths into a list of slides with ids."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from histovault.errors import InputError, listing

log = logging.getLogger(__name__)

# The one list of slide formats. Longest first, so that `x.ome.tif` is `x`.
READABLE_EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".ome.tf2", ".ome.tf8", ".tiff", ".tif", ".btf", ".tf2", ".tf8"),
    *(".ptiff", ".ptif", ".qptiff", ".svs", ".svslide", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif"),
    *(".czi", ".avs"),
)
UNREADABLE_EXTENSIONS = (
    *(".vsi", ".isyntax", ".i2syntax", ".ome.zarr", ".ndpis", ".afi", ".kfb", ".sdpc", ".mds", ".mdsx"),
    *(".tmap", ".tron", ".zyp", ".ibl", ".dmetrix", ".vsf", ".nd2", ".lif", ".oir", ".oib", ".zvi", ".ims"),
    *(".jp2", ".jpx"),
)
DICOM_EXTENSIONS = (".dcm", ".dicom")
PICTURE_EXTENSIONS = (".png", ".jpg", ".jpeg")
SLIDE_EXTENSIONS = READABLE_EXTENSIONS + UNREADABLE_EXTENSIONS + DICOM_EXTENSIONS + PICTURE_EXTENSIONS
TABLE_NAME = re.compile(r"(?i)\.((csv|tsv|txt|xls[xm]?|parquet)(\.(gz|bz2|zst|lz4))?|xls[xm]#.*)$")
PATH_COLUMNS = ("path", "slide_path", "wsi_path", "file_path", "filepath", "wsi", "file", "filename", "slide")
MPP_HEADING = re.compile(r"(slide_)?(mpp(_x)?|microns?_per_pixel|pixel_size)(_?[(\[].*)?")
HASH_BLOCK_BYTES = 1 << 22

SlideInputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class SlideFile:
    """One slide on disk.

    Attributes:
        id: The file's name less its extension, or a DICOM folder's name.
        path: The file, or the DICOM folder.
        mpp: The pixel size that the user's table gives for it, which wins over the file's own.
    """

    id: str
    path: Path
    mpp: float | None = None

    def check_present(self) -> None:
        """A table may name a missing file, and a worker may not see the client's disk."""
        if not self.path.is_dir():
            _require_file(self.path)

    def parts(self) -> list[Path]:
        """Every file that holds some of the slide."""
        extension = self.path.suffix.lower()
        if self.path.is_dir():
            return sorted(_require_file(file) for file in self.path.iterdir() if _is_dicom(file))
        _require_file(self.path)
        if extension == ".mrxs" and self.path.with_suffix("").is_dir():
            return [
                self.path,
                *sorted(file for file in self.path.with_suffix("").iterdir() if file.is_file()),
            ]
        if extension in (".vms", ".vmu"):
            values = (line.partition("=")[2].strip() for line in self.path.read_text("latin-1").splitlines())
            return [self.path, *(file for value in values if (file := self.path.parent / value).is_file())]
        return [self.path]

    def stamp(self) -> str:
        """Changes whenever the content may have, for one `stat`. Unlike mtime, ctime cannot be set."""
        stats = [part.stat() for part in self.parts()]
        return xxhash.xxh3_64_hexdigest(
            repr([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]).encode()
        )

    def fingerprint(self, progress: Callable[[], None] = lambda: None) -> str:
        """A hash of the whole content, whatever the files are called."""
        return content_hash(self.parts(), progress)


def _require_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise InputError(f"{path} is a pipe, a device or a folder. Put the slide's file in its place.")
    if path.is_symlink():
        raise InputError(f"{path} is a link that leads to no file. Point it at the slide.")
    raise InputError(f"There is no file {path}. Check the path; every worker must see the same one.")


def _is_dicom(path: Path) -> bool:
    """Archives name DICOM files `IM0` or by a number with dots, so those are told by their first bytes."""
    if path.suffix.lower() in DICOM_EXTENSIONS:
        return True
    if path.suffix.strip(".0123456789") or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
    return False


def content_hash(files: Iterable[Path], progress: Callable[[], None] = lambda: None) -> str:
    """Hash files by what they hold, in any order. `progress` is called after each block."""
    digests = []
    for file in files:
        digest = xxhash.xxh3_128()
        with file.open("rb") as stream:
            while block := stream.read(HASH_BLOCK_BYTES):
                digest.update(block)
                progress()
        digests.append(digest.digest())
    return "xxh128:" + xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def find_slides(inputs: SlideInputs) -> list[SlideFile]:
    """List the slides in order of id. Two files with one id are refused."""
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    found: dict[str, SlideFile] = {}
    for path in (Path(os.path.abspath(Path(each).expanduser())) for each in paths):  # noqa: PTH100 (keeps links)
        is_table = TABLE_NAME.search(path.name) and not path.is_dir()
        if not is_table and not os.path.lexists(path):
            raise InputError(f"There is no file or folder {path}. Check the path.")
        for slide in _from_table(path) if is_table else _from_path(path):
            require_utf8(slide.path)
            other = found.setdefault(slide.id, slide)
            if other.path != slide.path and os.path.realpath(other.path) != os.path.realpath(slide.path):
                raise InputError(
                    f"{other.path} and {slide.path} are both the slide '{slide.id}'. Rename one."
                )
            if other.mpp and slide.mpp and other.mpp != slide.mpp:
                raise InputError(f"{slide.path} is listed with mpp {other.mpp} and {slide.mpp}. Keep one.")
            if slide.mpp:
                found[slide.id] = slide
    if not found:
        raise InputError("No slides were given. Name slide files, a folder of them, or a table of paths.")
    return [found[name] for name in sorted(found)]


def require_utf8(path: Path) -> None:
    """Refuse a name from an older encoding, which no table could hold."""
    shown = str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")
    if shown != str(path):
        raise InputError(f"The name of {shown} is not UTF-8, so no table could hold it. Rename it.")


def _slide(path: Path, mpp: float | None = None) -> SlideFile:
    name = path.name
    if _is_dicom(path):
        return SlideFile(path.parent.name, path.parent, mpp)
    for extension in SLIDE_EXTENSIONS:
        if name.lower().endswith(extension):
            return SlideFile(name[: -len(extension)], path, mpp)
    return SlideFile(name if path.is_dir() else path.stem, path, mpp)


def _from_path(path: Path) -> list[SlideFile]:
    if not path.is_dir() or path.name.lower().endswith(UNREADABLE_EXTENSIONS):
        return [_slide(path)]
    files = list(files_below(path, skipped_folder="lost+found"))
    slides = [
        _slide(file) for file in files if file.name.lower().endswith(READABLE_EXTENSIONS) or _is_dicom(file)
    ]
    # A file that cannot be read gets a row that says so, unless it lies there with its converted copy.
    converted = {slide.id for slide in slides}
    others = (_slide(file) for file in files if file.name.lower().endswith(UNREADABLE_EXTENSIONS))
    slides += {slide.id: slide for slide in others if slide.id not in converted}.values()
    pictures = [file for file in files if file.name.lower().endswith(PICTURE_EXTENSIONS)]
    if slides and pictures:
        log.info(
            "%s: %d PNG or JPEG files are taken for thumbnails (%s). To embed one, name it.",
            *(path, len(pictures), listing((file.name for file in pictures), 3)),
        )
    if not slides and not pictures:
        raise InputError(
            f"{path} holds no slides. Known endings: {', '.join(READABLE_EXTENSIONS)}, .dcm, .png, .jpg."
        )
    return slides or [_slide(file) for file in pictures]


def files_below(folder: Path, skipped_folder: str, seen: set[Path] | None = None) -> Iterator[Path]:
    """All files below a folder, through links, but not hidden ones. An unreadable folder raises."""
    seen = set() if seen is None else seen
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    with os.scandir(folder) as listed:
        entries = [entry for entry in listed if not entry.name.startswith(".")]
    for entry in entries:
        # `entry.is_dir` raises on a link to itself. An OME-Zarr folder is one image.
        is_folder = Path(entry.path).is_dir() if entry.is_symlink() else entry.is_dir()
        if not is_folder or entry.name.lower().endswith(".ome.zarr"):
            yield Path(entry.path)
        elif entry.name != skipped_folder:
            yield from files_below(Path(entry.path), skipped_folder, seen)


def _from_table(path: Path) -> Iterator[SlideFile]:
    from histovault.cohort.tables import read_table
    from histovault.slides.pixels import positive_number

    if path.suffix.lower() == ".txt" and path.exists():
        lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]
        if all(line.lower().endswith(SLIDE_EXTENSIONS) for line in lines):
            yield from (_slide(_locate(line, path)) for line in lines)
            return
    table = read_table(path)
    columns = {str(name).strip().lower().replace(" ", "_"): name for name in table.columns}
    path_column = next((columns[name] for name in PATH_COLUMNS if name in columns), None)
    if path_column is None:
        raise InputError(
            f"{path} has no column of slide paths. Head it `path`; it has {listing(table.columns)}."
        )
    table = table.fillna("")
    size_columns = [name for key, name in columns.items() if MPP_HEADING.fullmatch(key)]
    if len(size_columns) > 1:
        raise InputError(
            f"{path} gives pixel sizes under {listing(size_columns)}. Keep one column, headed `mpp`."
        )
    sizes = table[size_columns[0]] if size_columns else [""] * len(table)
    for cell, size in zip(table[path_column], sizes, strict=True):
        if not cell:
            raise InputError(
                f"{path} has a row with nothing under '{path_column}'. Fill it in or delete the row."
            )
        if size and positive_number(size) is None:
            raise InputError(
                f"{path}: the mpp of {cell} is '{size}'. Write a number of micrometres, such as 0.25."
            )
        yield _slide(_locate(cell, path), positive_number(size))


def _locate(written: str, table: Path) -> Path:
    """A path is relative to the table, else to where the command runs. A missing file fails alone, later."""
    places = [(base / Path(written).expanduser()).absolute() for base in (table.parent, Path())]
    return next((place for place in places if place.exists()), places[0])
