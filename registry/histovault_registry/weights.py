"""Telling whether a saved model is still the one that was registered."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

DIGEST_FILE = "digest.txt"
"""Beside a saved model, for loaders that see no registry."""


def folder_digest(folder: Path) -> str:
    """A digest of the names and contents of a folder's files."""
    digest = hashlib.sha256()
    for name, entry in sorted(_files(str(folder)), key=lambda pair: pair[0]):
        with Path(entry).open("rb") as file:
            digest.update(os.fsencode(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def folder_stamp(folder: str) -> str:
    """A signature that costs no reading. It holds each file's change time, which no tool can set back."""
    stats = sorted((name, entry.stat()) for name, entry in _files(folder))
    return repr([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])


def _files(folder: str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.is_dir():
            yield from _files(entry.path, f"{prefix}{entry.name}/")
        elif not entry.name.startswith("."):  # file managers leave their own hidden files
            yield prefix + entry.name, entry
