"""Cheap registries: a ready empty database, and made-up versions and audits."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from histovault_registry.local import LocalBackend
from histovault_registry.records import AuditRecord, Finding, ModelFacts, TargetFacts


@functools.cache
def _empty_database():
    folder = Path(tempfile.mkdtemp(prefix="histovault-empty-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    backend = LocalBackend(folder)
    with backend.writing():
        return backend.database


def ready_project(path):
    """Give a project folder an empty registry, without the seconds of MLflow's migrations."""
    (Path(path) / "registry").mkdir(parents=True, exist_ok=True)
    shutil.copy(_empty_database(), Path(path) / "registry")
    return Path(path)


def register(registry, name="m", target="MSI", auroc=0.85, patients=None, **facts):
    """Register a folder that stands in for a saved model."""
    known = {
        "targets": [TargetFacts(target, "binary", {"auroc": auroc}, "1")],
        "aggregator": "clam",
        "encoder": "resnet50",
        "feature_set": "r50",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights.safetensors").write_bytes(b"weights of " + name.encode())
        listed = patients or {"p1": ["s1", "s2"], "p2": ["s3"]}
        return registry.register(name, Path(folder), ModelFacts(**{**known, **facts}), listed)


def finding(by="site", verdict="clear", target="MSI", patients=100, **values):
    return Finding(target, by, verdict, patients, **{"auroc": 0.85, "adjusted_auroc": 0.84, **values})


def record(*tested, required=None, **facts):
    """An audit that tested all it had to, unless `required` says otherwise."""
    findings = tested or [finding()]
    required = [(f.target, f.by) for f in findings if f.by] if required is None else required
    return AuditRecord(**{"findings": list(findings), "required": required, "patients": 100, **facts})
