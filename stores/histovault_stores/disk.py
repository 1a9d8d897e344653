"""Feature sets on a file system: written aside, flushed, then renamed into place."""

import errno
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from histovault_stores.backend import ABANDONED_AFTER_S, RECORD, SLIDES, STAGING, Files

_LOST = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG, errno.ESTALE)
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST)
_NO_FOLDER_FLUSH = (errno.EACCES, errno.EINVAL, errno.EBADF, errno.ENOTSUP)
IN_USE_WAITS_S = tuple(0.01 * 2**attempt for attempt in range(9))


@dataclass(frozen=True)
class Disk:
    """A `Backend` for local and network file systems. It takes no locks."""

    url: str

    def child(self, name: str) -> "Disk":
        return Disk(f"{self.url}/{name}")

    def read(self, path: str) -> bytes | None:
        with _unless_lost(), Path(f"{self.url}/{path}").open("rb", buffering=0) as file:
            return file.readall()
        return None

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        return [self.read(path) for path in paths]

    def read_into(self, path: str, buffer: memoryview) -> bytes | None:
        with _unless_lost(), Path(f"{self.url}/{path}").open("rb") as file:
            return file.read() if file.readinto(buffer) == len(buffer) else None
        return None

    def entries(self, path: str) -> list[str]:
        try:
            return os.listdir(f"{self.url}/{path}")  # noqa: PTH208  # a Path for each name is ten times slower
        except (FileNotFoundError, NotADirectoryError):
            return []

    def put(self, path: str, content: bytes) -> None:
        target = Path(self.url, path)
        target.parent.mkdir(exist_ok=True)
        with _scratch(Path(self.url, STAGING)) as scratch:
            (scratch / "file").write_bytes(content)
            _move(os.replace, scratch / "file", target)

    def create(self, path: str, content: bytes) -> None:
        target = Path(self.url)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(target.parent) as scratch:
            _write_flushed(scratch, {path: [content]})
            _rename_if_free(scratch, target)
        _flush_folder(target.parent)

    def delete(self, path: str) -> None:
        _discard(Path(self.url, path))

    def publish(self, folder: str, files: Files, record: Callable[[str | None], bytes]) -> None:
        target, staging = Path(self.url, SLIDES, folder), Path(self.url, STAGING)
        target.parent.mkdir(exist_ok=True)
        older: list[Path] = []
        with _scratch(staging) as scratch:
            _write_flushed(scratch, {**files, RECORD: [record(None)]})
            try:
                # No portable call swaps two folders, so an older result steps aside first.
                while not _rename_if_free(scratch, target):
                    with suppress(FileNotFoundError):
                        older.append(_move(os.rename, target, staging / _scratch_name()))
            except BaseException:
                if older:
                    _rename_if_free(older[-1], target)
                raise
        _flush_folder(target.parent)
        for result in older:
            shutil.rmtree(result, ignore_errors=True)

    def generation(self, path: str) -> tuple[int, ...] | None:
        with _unless_lost():
            status = Path(f"{self.url}/{path}").stat()
            return status.st_ino, status.st_ctime_ns
        return None if self.entries(STAGING) else ()

    def unpublished(self) -> set[str]:
        return set()

    def sweep(self) -> None:
        for folder in (Path(self.url, STAGING), Path(self.url, SLIDES), Path(self.url).parent):
            for leftover in folder.glob(".*@*@*@*"):
                if _abandoned(leftover.name):
                    _discard(leftover)


@contextmanager
def _unless_lost() -> Iterator[None]:
    """A bad sector costs one slide, as a missing file does. A lack of permission is an error of its own."""
    try:
        yield
    except OSError as error:
        if error.errno not in _LOST:
            raise


def _scratch_name() -> str:
    return f".{int(time.time())}@{os.getpid()}@{secrets.token_hex(6)}@{socket.gethostname()}"


def _abandoned(scratch_name: str) -> bool:
    started_s, process, _, host = scratch_name[1:].split("@", 3)
    if not (started_s.isdecimal() and process.isdecimal()):
        return False
    died_here = host == socket.gethostname() and _has_died(int(process))
    return died_here or time.time() - int(started_s) > ABANDONED_AFTER_S


def _has_died(process: int) -> bool:
    try:
        # In a container, nothing may ever collect a killed job.
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    # Nothing is made with `parents`: a writer whose set or scratch folder was removed must fail.
    parent.mkdir(exist_ok=True)
    folder = parent / _scratch_name()
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _discard(path: Path) -> None:
    """Remove in one step, so that nobody reads, or publishes, half a folder."""
    with suppress(FileNotFoundError):
        if path.is_dir():
            shutil.rmtree(_move(os.rename, path, path.with_name(_scratch_name())), ignore_errors=True)
        else:
            path.unlink()


def _move(rename: Callable[[Path, Path], None], source: Path, target: Path) -> Path:
    """Windows moves nothing in which a reader or a virus scanner has a file open, so wait for them."""
    for wait_s in IN_USE_WAITS_S:
        try:
            rename(source, target)
            return target
        except PermissionError as error:
            if not hasattr(error, "winerror"):
                raise
        time.sleep(wait_s)
    rename(source, target)
    return target


def _rename_if_free(source: Path, target: Path) -> bool:
    try:
        _move(os.rename, source, target)
    except OSError as error:
        if error.errno not in _TAKEN:
            raise
        return False
    return True


def _write_flushed(root: Path, files: Files) -> None:
    folders = sorted({path[:end] for path in files for end, letter in enumerate(path) if letter == "/"})
    # Plain strings, because making a Path for each of these costs as much as the system call.
    for folder in folders:
        os.mkdir(f"{root}/{folder}")  # noqa: PTH102
    for path, pieces in files.items():
        with open(f"{root}/{path}", "wb") as file:  # noqa: PTH123
            file.writelines(pieces)
    for path in files:
        _flush(f"{root}/{path}", os.O_WRONLY)  # Windows flushes only what is open for writing
    for folder in (*folders, ""):
        _flush_folder(f"{root}/{folder}")


def _flush_folder(path: Path | str) -> None:
    """Windows cannot open a folder, and some network file systems cannot flush one."""
    try:
        _flush(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in _NO_FOLDER_FLUSH:
            raise


def _flush(path: Path | str, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
