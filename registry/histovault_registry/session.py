"""MLflow's client, without its telemetry, its chatter or its tracebacks."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from histovault_registry.errors import RegistryError

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "histovault"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # pages for runs, not for chat traces
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true"}
_PROGRESS_BAR = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"


@contextmanager
def mlflow_client(uri: str, place: str) -> Iterator[MlflowClient]:
    """A client of its own, so that the user's tracking URI and active run stay as they are."""
    os.environ.update(NO_TELEMETRY)  # read when MLflow is imported, and again at every call
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    logger = logging.getLogger("mlflow")
    level, chosen_bar = logger.level, _PROGRESS_BAR in os.environ
    logger.setLevel(logging.CRITICAL)
    os.environ.setdefault(_PROGRESS_BAR, "false")
    try:
        yield MlflowClient(uri, uri)
    except MlflowException as error:
        raise RegistryError(f"MLflow at {place} failed: {error.message}") from None
    finally:
        logger.setLevel(level)
        if not chosen_bar:
            os.environ.pop(_PROGRESS_BAR, None)


@cache
def schema_revisions() -> list[str]:
    """The revisions of the database that the installed MLflow knows, its own first."""
    os.environ.update(NO_TELEMETRY)
    from alembic.script import ScriptDirectory
    from mlflow.store import db_migrations

    return [script.revision for script in ScriptDirectory(db_migrations.__path__[0]).walk_revisions()]


@contextmanager
def unless_it_exists() -> Iterator[None]:
    """Let another job be the first to create something."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
