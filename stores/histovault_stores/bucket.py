"""Feature sets in an object store, which has no rename.

A writer announces itself in `staging`, puts its files in a subgroup of its own, and then puts the record that
names this subgroup. Two writers share no file but the record, so the later one wins whole.
"""

import json
import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import fsspec

from histovault_stores.backend import ABANDONED_AFTER_S, DESCRIPTION, RECORD, SLIDES, STAGING, Files
from histovault_stores.errors import StoreError

CONFLICT_WAITS_S = tuple(0.05 * 2**attempt for attempt in range(8))


@dataclass(frozen=True)
class Bucket:
    """A `Backend` for `s3://`. Credentials and the endpoint come from the usual AWS settings."""

    url: str

    @contextmanager
    def _connected(self) -> Iterator[fsspec.AbstractFileSystem]:
        try:
            from botocore.exceptions import BotoCoreError, ClientError

            files = fsspec.filesystem("s3", use_listings_cache=False)
        except ImportError:
            raise StoreError(f"The store {self.url} needs s3fs: pip install 'histovault[s3]'.") from None
        try:
            yield files
        except (OSError, BotoCoreError, ClientError) as error:
            raise StoreError(
                f"The store {self.url} cannot be used: {error}. Check that the bucket exists, your AWS "
                "credentials, and AWS_ENDPOINT_URL if the server is not Amazon's."
            ) from error

    def child(self, name: str) -> "Bucket":
        return Bucket(f"{self.url}/{name}")

    def read(self, path: str) -> bytes | None:
        with self._connected() as files, suppress(FileNotFoundError):
            return files.cat_file(f"{self.url}/{path}")
        return None

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        with self._connected() as files:
            urls = [f"{self.url}/{path}" for path in paths]
            contents = files.cat_ranges(urls, None, None, on_error="return") if urls else []
            for content in contents:
                if isinstance(content, Exception) and not isinstance(content, FileNotFoundError):
                    raise content
        return [content if isinstance(content, bytes) else None for content in contents]

    def read_into(self, path: str, buffer: memoryview) -> bytes | None:
        content = self.read(path)
        if content is None or len(content) < len(buffer):
            return None
        buffer[:] = memoryview(content)[: len(buffer)]
        return content[len(buffer) :]

    def entries(self, path: str) -> list[str]:
        with self._connected() as files, suppress(FileNotFoundError):
            return [url.rpartition("/")[2] for url in files.ls(f"{self.url}/{path}", refresh=True)]
        return []

    def put(self, path: str, content: bytes) -> None:
        self._put(path, content, "overwrite")

    def create(self, path: str, content: bytes) -> None:
        # Some servers ignore the condition. Each record names its recipe, so recipes still cannot mix unseen.
        self._put(path, content, "create")

    def _put(self, path: str, content: bytes, mode: str) -> None:
        """Put one object, which another job may be putting at the same moment."""
        for wait_s in CONFLICT_WAITS_S:
            with self._connected() as files:
                try:
                    files.pipe_file(f"{self.url}/{path}", content, mode=mode)
                    return
                except OSError as error:
                    if not _is_conflict(error):
                        raise
            if mode == "create" and self.read(path) is not None:
                return
            time.sleep(wait_s * random.uniform(0.5, 1.5))
        raise StoreError(f"Other jobs keep writing {self.url}/{path}. Run the command again.")

    def delete(self, path: str) -> None:
        with self._connected() as files, suppress(FileNotFoundError):
            if found := files.find(f"{self.url}/{path}"):
                files.rm(found)

    def publish(self, folder: str, files: Files, record: Callable[[str | None], bytes]) -> None:
        subgroup = f"{int(time.time())}-{secrets.token_hex(6)}"
        notice, content = f"{STAGING}/{folder}@{subgroup}", record(subgroup)
        group = f"{self.url}/{SLIDES}/{folder}/{subgroup}"
        objects = {f"{group}/{path}": b"".join(pieces) for path, pieces in files.items()}
        if self.read(DESCRIPTION) is None:
            raise StoreError(f"The feature set {self.url} has been removed. Run the command again.")
        self.put(notice, b"")
        with self._connected() as remote:
            remote.pipe({**objects, f"{group}/{RECORD}": content})
        if self.read(notice) is None:
            raise StoreError(f"{group} was removed while it was written. Run the command again.")
        self.put(f"{SLIDES}/{folder}/{RECORD}", content)
        self.delete(notice)
        # In this order: a subgroup that is there, then has no notice, then is not current, never will be.
        present = set(self.entries(f"{SLIDES}/{folder}"))
        present -= {begun for other, begun in self._notices() if other == folder}
        for older in present - {RECORD, subgroup, self._current(folder)}:
            self.delete(f"{SLIDES}/{folder}/{older}")

    def generation(self, path: str) -> int:
        return 0  # the record tells, since it names its own subgroup

    def unpublished(self) -> set[str]:
        begun = {folder for folder, _ in self._notices()}
        return {folder for folder in begun if self.read(f"{SLIDES}/{folder}/{RECORD}") is None}

    def sweep(self) -> None:
        for folder, subgroup in self._notices():
            if time.time() - int(subgroup.partition("-")[0]) > ABANDONED_AFTER_S:
                if subgroup != self._current(folder):
                    self.delete(f"{SLIDES}/{folder}/{subgroup}")
                self.delete(f"{STAGING}/{folder}@{subgroup}")

    def _notices(self) -> list[list[str]]:
        return [name.split("@") for name in self.entries(STAGING) if name.count("@") == 1]

    def _current(self, folder: str) -> str:
        with suppress(ValueError, KeyError):
            return json.loads(self.read(f"{SLIDES}/{folder}/{RECORD}") or b"")["attributes"]["subgroup"]
        return ""


def _is_conflict(error: OSError) -> bool:
    """Servers name a lost race in many ways, but all answer 409 or 412."""
    response = getattr(error.__cause__, "response", {})
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = response.get("Error", {}).get("Code")
    named = code in ("ConditionalRequestConflict", "OperationAborted", "PreconditionFailed")
    return status in (409, 412) or named or isinstance(error, FileExistsError)
