"""What MLflow's own tools see: runs with parameters and metrics, and a model that `pyfunc` loads."""

from __future__ import annotations

import json
import math
import platform
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault_registry.errors import RegistryError
from histovault_registry.records import AuditRecord, ModelFacts
from histovault_registry.session import EXPERIMENT, EXPERIMENT_TAGS, unless_it_exists
from histovault_registry.weights import DIGEST_FILE

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo

PYFUNC_LOADER = "histovault.pyfunc"
MOST_PARAMETER_CHARACTERS = 6000
MOST_METRICS = 800


def now_ms() -> int:
    """The time as MLflow counts it."""
    return time.time_ns() // 1_000_000


def experiment_id(client: MlflowClient) -> str:
    """That of histovault's experiment, which is made if there is none."""
    experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment is None:
        with unless_it_exists():
            client.create_experiment(EXPERIMENT, tags=EXPERIMENT_TAGS)
        experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment.lifecycle_stage != "active":
        raise RegistryError(
            f"The MLflow experiment '{EXPERIMENT}' was deleted. "
            f"Bring it back with `mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return str(experiment.experiment_id)


@contextmanager
def new_run(client: MlflowClient, name: str, tags: Mapping[str, str]) -> Iterator[RunInfo]:
    """A run that ends as finished, or as failed if the block raises."""
    run = client.create_run(experiment_id(client), tags=dict(tags), run_name=name[:250]).info
    try:
        yield run
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            client.set_terminated(run.run_id, "FAILED")
        raise
    client.set_terminated(run.run_id)


def log_training(client: MlflowClient, run_id: str, facts: ModelFacts) -> None:
    """Log a version's facts as parameters and metrics."""
    parameters = {
        **facts.settings,
        "target": ", ".join(target.name for target in facts.targets),
        **{key: getattr(facts, key) for key in ("aggregator", "encoder", "feature_set", "cohort_digest")},
    }
    metrics = {
        key if len(facts.targets) == 1 else f"{key}.{target.name}": value
        for target in facts.targets
        for key, value in target.metrics.items()
    }
    _log(client, run_id, parameters, metrics)


def log_audit(client: MlflowClient, run_id: str, record: AuditRecord, weights_digest: str) -> None:
    """Log an audit's result as parameters and metrics."""
    parameters = {
        **record.settings,
        **{
            key: getattr(record, key)
            for key in ("verdict", "standard", "cohort", "cohort_digest", "external")
        },
        "weights_digest": weights_digest,
    }
    metrics = {f"auroc.{target}": value for target, value in record.auroc.items()}
    metrics |= {f"joint_auroc.{joint.target}": joint.joint_auroc for joint in record.joint}
    for finding in record.findings:
        key = ".".join(filter(None, ["adjusted_auroc", finding.target, finding.label, finding.by]))
        metrics[key] = finding.adjusted_auroc
    _log(client, run_id, parameters, metrics)


def write_mlmodel(folder: Path, facts: ModelFacts, run_id: str, weights_digest: str) -> None:
    """Describe `folder / "data"` to MLflow. Its own way starts a process to guess the requirements."""
    from mlflow.models import Model

    model = Model(artifact_path="model", run_id=run_id)
    environment = {"virtualenv": "python_env.yaml"}
    python = platform.python_version()
    model.add_flavor(
        "python_function", loader_module=PYFUNC_LOADER, data="data", env=environment, python_version=python
    )
    model.save(folder / "MLmodel")
    (folder / DIGEST_FILE).write_text(weights_digest, encoding="ascii")
    packages = {"histovault": metadata.version("histovault"), **facts.packages}
    pins = "".join(f"{package}=={version}\n" for package, version in packages.items() if version)
    (folder / "requirements.txt").write_text(pins, encoding="utf-8")
    needs = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(json.dumps(needs), encoding="utf-8")


def _log(
    client: MlflowClient, run_id: str, parameters: Mapping[str, Any], metrics: Mapping[str, float]
) -> None:
    """These are for reading in MLflow's pages. The records that decide anything are in the version's tags."""
    from mlflow.entities import Metric, Param

    numbers = [(key, float(value)) for key, value in _keyed(metrics).items() if math.isfinite(value)]
    client.log_batch(
        run_id,
        [Metric(key, value, now_ms(), 0) for key, value in numbers[:MOST_METRICS]],
        [Param(key, str(value)[:MOST_PARAMETER_CHARACTERS]) for key, value in _keyed(parameters).items()],
        synchronous=True,
    )


def _keyed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell keys as MLflow allows, keeping `ER+` and `ER=` apart."""
    keyed: dict[str, Any] = {}
    for key, value in values.items():
        spelt = re.sub(r"[^\w .-]|^\.", "_", key)[:240]
        keyed[f"{spelt}.{len(keyed)}" if spelt in keyed else spelt] = value
    return keyed
