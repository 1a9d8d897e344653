"""MLflow on SQLite inside the project folder.

MLflow's client does the writing. Reading goes straight to the database, because importing MLflow takes
longer than any query, and its searches can join nothing.
"""

from __future__ import annotations

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from histovault_registry.errors import RegistryError
from histovault_registry.session import (
    EXPERIMENT,
    EXPERIMENT_TAGS,
    NO_TELEMETRY,
    mlflow_client,
    schema_revisions,
)
from histovault_registry.tags import AUDIT_OF, PREFIX, AuditRuns, StoredVersion
from histovault_registry.version import Version
from histovault_registry.weights import folder_digest, folder_stamp

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger("histovault.registry")

BUSY_TIMEOUT_S = 120
# MLflow stores absolute addresses, and these are all the columns that hold one of ours.
ADDRESS_COLUMNS = {
    "experiments": ("artifact_location",),
    "runs": ("artifact_uri",),
    "model_versions": ("source", "storage_location"),
}


class LocalBackend:
    """A folder with `mlflow.db` and `artifacts/`. It may be moved or copied."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.database = self.folder / "mlflow.db"
        self.artifacts = self.folder / "artifacts"
        self.address = str(self.folder)

    @property
    def uri(self) -> str:
        """The tracking URI."""
        return _sqlite_uri(self.database)

    def files(self, run_id: str) -> str:
        """Where a run's files are."""
        return f"{self.artifacts}/{run_id}/artifacts"

    def fetch(self, run_id: str, path: str) -> Path:
        """A file or folder of a run."""
        return Path(self.files(run_id), path)

    def read(self, name: str | None = None) -> tuple[list[StoredVersion], AuditRuns]:
        """The versions of one model or of all, and the audit runs, as of one moment."""
        runs = AuditRuns()
        if not self.database.exists():
            return [], runs
        named, arguments = ("name = ?", [name]) if name is not None else ("1", [])
        with self._connection() as database:
            if os.access(self.database, os.W_OK) and os.access(self.folder, os.W_OK):
                self._follow_move(database)
            database.execute("BEGIN")
            rows = database.execute(
                "SELECT name, version, run_id, creation_time, instr(source, "
                "(SELECT artifact_location || '/' FROM experiments WHERE experiments.name = ?)) IS 1 "
                f"FROM model_versions WHERE current_stage != 'Deleted_Internal' AND {named}",
                [EXPERIMENT, *arguments],
            )
            versions = {row[:2]: StoredVersion(*row) for row in rows}
            tags = f"SELECT name, version, key, value FROM model_version_tags WHERE {named}"
            for model, number, key, value in database.execute(tags, arguments):
                if key.startswith(PREFIX) and (version := versions.get((model, number))):
                    version.tags[key] = value
            aliases = f"SELECT name, version, alias FROM registered_model_aliases WHERE {named}"
            for model, number, alias in database.execute(aliases, arguments):
                if version := versions.get((model, number)):
                    version.aliases.append(alias)
            for row in database.execute(
                "SELECT run_uuid, value, status FROM tags JOIN runs USING (run_uuid) "
                "WHERE key = ? AND lifecycle_stage = 'active'",
                [AUDIT_OF],
            ):
                runs.add(*row)
        return list(versions.values()), runs

    def experiment_tags(self) -> dict[str, str]:
        """The tags of histovault's experiment."""
        if not self.database.exists():
            return {}
        with self._connection() as database:
            query = (
                "SELECT key, value FROM experiment_tags JOIN experiments USING (experiment_id) WHERE name = ?"
            )
            return dict(database.execute(query, [EXPERIMENT]))

    def check(self) -> None:
        """Fail if an existing registry cannot be written, and migrate one of an older MLflow."""
        if self.database.exists():
            with self.writing():
                pass

    def intact(self, version: Version) -> bool:
        """Whether a version's files are the registered ones, by reading them all."""
        return folder_digest(version.folder) == version.weights_digest

    def all_intact(self, versions: Sequence[Version]) -> list[bool]:
        """The same for many. Files that nothing has touched since they were last read are not read again."""
        return [self._intact_by_stamp(version) for version in versions]

    @contextmanager
    def writing(self) -> Iterator[MlflowClient]:
        """A client, for one process at a time. The system drops the lock of a process that dies."""
        from filelock import FileLock

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "writing.lock"):
            if not self.database.exists():
                self._create()
            self._match_schema()
            with self._connection() as database:
                self._follow_move(database)
            with self._client(self.database) as client:
                yield client

    def _intact_by_stamp(self, version: Version) -> bool:
        stamp = version.weights_digest + folder_stamp(f"{version.files}/model/data")
        checked = Path(f"{self.folder}/checked/{version.run_id}")
        with suppress(OSError):
            if checked.read_bytes() == stamp.encode():
                return True
        if not self.intact(version):
            return False
        with suppress(OSError):  # only a cache, and the folder may be read-only
            checked.parent.mkdir(exist_ok=True)
            checked.write_bytes(stamp.encode())
        return True

    def _create(self) -> None:
        """Build the database aside, because a kill in the middle of MLflow's migrations would ruin it."""
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self.folder) as scratch:
            draft = Path(scratch, self.database.name)
            with self._client(draft) as client:
                client.create_experiment(EXPERIMENT, self.artifacts.as_uri(), EXPERIMENT_TAGS)
            with closing(sqlite3.connect(draft)) as database, database:
                # MLflow's own default experiment would write to ./mlruns.
                default = f"{self.artifacts.as_uri()}/default"
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = 0", [default]
                )
            draft.rename(self.database)

    def _match_schema(self) -> None:
        """Left to itself, MLflow would migrate an older database in place, where a kill ruins it."""
        with self._connection() as database:
            (found,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
            latest, *earlier = schema_revisions()
            if found == latest:
                return
            if found not in earlier:
                raise RegistryError(
                    f"The registry {self.database} was written by a newer MLflow than the installed "
                    f"{metadata.version('mlflow')}. Upgrade it: pip install --upgrade mlflow."
                )
            kept = self.database.with_name(f"mlflow.{found}.db")
            with closing(sqlite3.connect(kept)) as copy:
                database.backup(copy)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self.folder) as scratch:
            draft = Path(shutil.copy(kept, scratch))
            shutil.copymode(self.database, draft)
            shutil.copymode(self.database, kept)
            command = [sys.executable, "-m", "mlflow", "db", "upgrade", _sqlite_uri(draft)]
            done = subprocess.run(command, env=os.environ | NO_TELEMETRY, capture_output=True, text=True)
            if done.returncode:
                raise RegistryError(
                    f"MLflow could not migrate {self.database}, which is unchanged: "
                    f"{done.stderr[-300:].strip()} Install the MLflow that wrote it."
                )
            draft.replace(self.database)
        log.warning(
            "The registry was migrated for MLflow %s. The old one is kept as %s.",
            metadata.version("mlflow"),
            kept,
        )

    @contextmanager
    def _client(self, database: Path) -> Iterator[MlflowClient]:
        with mlflow_client(_sqlite_uri(database), str(self.database)) as client:
            try:
                yield client
            finally:
                # MLflow pools connections by path for good; they would follow a moved or replaced file.
                for service in (client._tracking_client, client._get_registry_client()):
                    service.store.engine.dispose()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.database, timeout=BUSY_TIMEOUT_S)) as database:
                yield database
        except sqlite3.Error as error:
            raise RegistryError(
                f"The registry {self.database} cannot be used: {error}. "
                "Check its permissions and the free space, or restore it from a backup."
            ) from None

    def _follow_move(self, database: sqlite3.Connection) -> None:
        """Point the stored addresses at this folder, so that MLflow never touches the old one."""
        new = self.artifacts.as_uri()
        query = "SELECT artifact_location FROM experiments WHERE name = ?"
        for (old,) in database.execute(query, [EXPERIMENT]).fetchall():
            if old == new:
                continue
            with database:
                for table, columns in ADDRESS_COLUMNS.items():
                    for column in columns:
                        database.execute(
                            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                            {"old": old, "new": new},
                        )


def _sqlite_uri(database: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()
