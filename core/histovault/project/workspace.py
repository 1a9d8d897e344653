"""What every verb works on: the project folder, its store, its registry and the plugins."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from histovault.errors import InputError
from histovault.plugin.catalogue import Catalogue

if TYPE_CHECKING:
    from distributed import Client

    from histovault_registry.registry import Registry
    from histovault_stores.store import FeatureStore


class Workspace:
    """A project folder. Nothing is opened, imported or made until a verb needs it."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        store: str | None = None,
        mlflow: str | None = None,
        scheduler: str | Client | None = None,
        plugins: Iterable[object] = (),
    ) -> None:
        """Open a project. The first write makes its folder.

        Args:
            path: The folder. Default: `HISTOVAULT_PROJECT`, else `./vault`.
            store: Where feature sets live, such as `s3://bucket/prefix`. Default: `HISTOVAULT_STORE`,
                else inside the folder.
            mlflow: The address of an MLflow server. Default: `HISTOVAULT_MLFLOW`, else SQLite in the folder.
            scheduler: A Dask scheduler's address, or a `Client`. Default: `HISTOVAULT_SCHEDULER`,
                else workers on this machine.
            plugins: Specs, or modules and objects with hooks, to use beside the installed plugins.
        """
        self.path = Path(path or os.environ.get("HISTOVAULT_PROJECT") or "vault").expanduser().absolute()
        if self.path.is_file():
            raise InputError(f"The project {self.path} is a file. Name a folder with --project.")
        self.store_url = store or os.environ.get("HISTOVAULT_STORE") or str(self.path / "features")
        self.mlflow_url = mlflow or os.environ.get("HISTOVAULT_MLFLOW") or None
        self.scheduler = scheduler or os.environ.get("HISTOVAULT_SCHEDULER") or None
        self._plugins = tuple(plugins)

    def __repr__(self) -> str:
        return f"Project({str(self.path)!r})"

    @cached_property
    def catalogue(self) -> Catalogue:
        """The plugins."""
        return Catalogue(self._plugins)

    @cached_property
    def store(self) -> FeatureStore:
        """The feature sets."""
        from histovault_stores.store import FeatureStore

        return FeatureStore(self.store_url)

    @cached_property
    def registry(self) -> Registry:
        """The model versions and their audits."""
        from histovault.versions.inspector import Inspector
        from histovault_registry.registry import Registry

        return Registry(self.path / "registry", self.mlflow_url, Inspector())
