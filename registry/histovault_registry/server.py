"""A team's MLflow server. What is fetched from it is kept in the project folder."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from histovault_registry.errors import RegistryError
from histovault_registry.session import EXPERIMENT, mlflow_client
from histovault_registry.tags import AUDIT_OF, PREFIX, AuditRuns, StoredVersion
from histovault_registry.version import Version
from histovault_registry.weights import folder_digest

if TYPE_CHECKING:
    from mlflow import MlflowClient

ANSWER_TIMEOUT_S = 20
DOWNLOAD_THREADS = 8


class ServerBackend:
    """An MLflow server. MLflow's own variables give the credentials."""

    def __init__(self, folder: Path, url: str) -> None:
        parts = urlsplit(url)
        self.uri = url.rstrip("/")
        self.address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        """The URL without a password, for messages."""
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise RegistryError(
                f"'{self.address}' is not the address of an MLflow server. "
                "Set HISTOVAULT_MLFLOW to one like http://host:5000, or leave it unset."
            )
        self.downloads = folder.absolute() / "downloads"
        self._answered = False

    def files(self, run_id: str) -> str:
        """Where a run's files are, once they are fetched."""
        return f"{self.downloads}/{run_id}"

    def fetch(self, run_id: str, path: str) -> Path:
        """A file or folder of a run."""
        target = Path(self.files(run_id), path)
        if not target.exists():
            with self.writing() as client, self._download(client, run_id, path) as download:
                _keep(download, target)
        return target

    def read(self, name: str | None = None) -> tuple[list[StoredVersion], AuditRuns]:
        """The versions of one model or of all, and the audit runs."""
        with self.writing() as client:
            return read_through_client(client, name)

    def experiment_tags(self) -> dict[str, str]:
        """The tags of histovault's experiment."""
        with self.writing() as client:
            experiment = client.get_experiment_by_name(EXPERIMENT)
        return dict(experiment.tags) if experiment else {}

    def check(self) -> None:
        """Fail if the server does not answer, or does not let this user read."""
        self.experiment_tags()

    def intact(self, version: Version) -> bool:
        """Whether the server's files are the registered ones. If so, `version.folder` has them."""
        with self.writing() as client, self._download(client, version.run_id, "model/data") as download:
            if folder_digest(download) != version.weights_digest:
                return False
            if folder_digest(version.folder) != version.weights_digest:
                shutil.rmtree(version.folder, ignore_errors=True)
                _keep(download, version.folder)
            return True

    def all_intact(self, versions: Sequence[Version]) -> list[bool]:
        """The same for many, keeping nothing. A server tells of no change, so each has to be read."""

        def check(version: Version) -> bool:
            with self._download(client, version.run_id, "model/data") as download:
                return folder_digest(download) == version.weights_digest

        with self.writing() as client, ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            return list(pool.map(check, versions))

    @contextmanager
    def writing(self) -> Iterator[MlflowClient]:
        """A client."""
        with mlflow_client(self.uri, self.address) as client:
            if not self._answered:
                self._expect_answer()
            yield client

    def _expect_answer(self) -> None:
        """MLflow itself would go on trying for minutes."""
        from mlflow.exceptions import MlflowException
        from mlflow.utils.credentials import get_default_host_creds
        from mlflow.utils.rest_utils import http_request

        try:
            credentials = get_default_host_creds(self.uri)
            reply = http_request(credentials, "/health", "GET", max_retries=0, timeout=ANSWER_TIMEOUT_S)
            self._answered = reply.status_code != 404
        except MlflowException:
            self._answered = False
        if not self._answered:
            raise RegistryError(
                f"No MLflow server answers at {self.address}. Check the address and its certificate, "
                "or unset HISTOVAULT_MLFLOW to use the registry in the project folder."
            )

    @contextmanager
    def _download(self, client: MlflowClient, run_id: str, path: str) -> Iterator[Path]:
        """A fresh copy in a temporary place, which does not exist if the server has none."""
        from mlflow.exceptions import MlflowException

        self.downloads.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self.downloads) as scratch:
            try:
                listed = client.list_artifacts(run_id, path.rpartition("/")[0] or None)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                listed = []
            if any(entry.path == path for entry in listed):
                client.download_artifacts(run_id, path, scratch)
            yield Path(scratch, path)


def read_through_client(client: MlflowClient, name: str | None) -> tuple[list[StoredVersion], AuditRuns]:
    """Read in three searches, whatever the number of versions."""
    # The runs come first: an audit that finishes meanwhile then counts as deleted, never as clear too soon.
    runs = AuditRuns()
    if experiment := client.get_experiment_by_name(EXPERIMENT):
        search = partial(client.search_runs, [experiment.experiment_id], f"tags.`{AUDIT_OF}` != ''")
        for run in _pages(search, 10_000):
            runs.add(run.info.run_id, run.data.tags[AUDIT_OF], run.info.status)
    # MLflow's filters cannot escape quotes, so a name that has one is sought among all.
    named = f"name = '{name}'" if name is not None and not set(name) & set("'\"\\`") else None
    aliases: dict[tuple[str, int], list[str]] = {}
    for model in _pages(partial(client.search_registered_models, named), 1000):
        for alias, number in model.aliases.items():
            aliases.setdefault((model.name, int(number)), []).append(alias)
    search = partial(client.search_model_versions, named, order_by=["name", "version_number"])
    versions = [
        StoredVersion(
            found.name,
            int(found.version),
            found.run_id,
            found.creation_timestamp,
            bool(experiment and found.source.startswith(f"{experiment.artifact_location}/")),
            {key: value for key, value in found.tags.items() if key.startswith(PREFIX)},
            aliases.get((found.name, int(found.version)), []),
        )
        for found in _pages(search, 10_000)
        if name in (None, found.name)
    ]
    return versions, runs


def _pages(search: Callable[..., Any], size: int) -> Iterator[Any]:
    page = search(max_results=size)
    yield from page
    while page.token:
        page = search(max_results=size, page_token=page.token)
        yield from page


def _keep(download: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # another process was first, or there was nothing to fetch
        download.rename(target)
