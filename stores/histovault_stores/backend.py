"""What a feature set needs from the place that holds it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

Files = dict[str, list[bytes | memoryview]]
"""The content of files, in pieces, by their relative paths."""

DESCRIPTION, RECORD = "featureset.json", "zarr.json"
SLIDES, STAGING = "slides", "staging"
MEANS = "cache/means"
ABANDONED_AFTER_S = 24 * 3600


class Backend(Protocol):
    """A folder on a disk or in an object store. Paths are relative to it."""

    @property
    def url(self) -> str: ...

    def child(self, name: str) -> "Backend":
        """A folder inside this one."""

    def read(self, path: str) -> bytes | None:
        """A file's content, or `None` if it is missing or the disk has lost it."""

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        """`read` for many small files."""

    def read_into(self, path: str, buffer: memoryview) -> bytes | None:
        """Fill the buffer from a file and return the rest, or `None` if the file is missing or too short."""

    def entries(self, path: str) -> list[str]:
        """The names in a folder. A missing folder has none."""

    def put(self, path: str, content: bytes) -> None:
        """Write or replace one file in one step. It may be lost in a power cut."""

    def create(self, path: str, content: bytes) -> None:
        """Make this folder, with one file in it, unless someone else has."""

    def delete(self, path: str) -> None:
        """Remove a file or a folder, if it is there."""

    def publish(self, folder: str, files: Files, record: Callable[[str | None], bytes]) -> None:
        """Make `slides/FOLDER` hold these files, whole or not at all.

        `record` gives the slide's record, once it is told in which subgroup the files lie, if in any.
        """

    def generation(self, path: str) -> Hashable:
        """With its record, this tells whether a slide's folder was replaced. `None` while it may be."""

    def unpublished(self) -> set[str]:
        """The folders in `slides` that a writer has begun and that hold no slide yet."""

    def sweep(self) -> None:
        """Remove what killed writers left behind."""
