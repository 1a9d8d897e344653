"""Cheap registries: a ready empty database, and made-up versions and audits."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from histovault_registry.local import LocalBackend
from histovault_registry.records import AuditRecord, Finding, ModelFacts, TargetFacts
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe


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


def vector_cohorts(project, **cohorts):
    """Store a vector for each made-up patient, and return the tables. Values are arguments of `_cohort`."""
    made = {name: _cohort(name, **options) for name, options in cohorts.items()}
    features = project.store.create("v", Recipe(width=6, encoder="toy"))
    for table, vectors in made.values():
        for slide, vector in zip(table["slide"], vectors, strict=True):
            features.write(slide, Bag(vector[None]))
    return {name: table for name, (table, _) in made.items()}


def _cohort(name, n=240, separation=3.0, site_link=0.0, site_shift=0.0):
    """The label `y` lies in the first feature, and the site in the second."""
    random = np.random.default_rng(list(name.encode()))
    site = np.arange(n) % 4
    label = random.random(n) < 0.5 + site_link * (2 * (site % 2) - 1)
    vectors = random.normal(size=(n, 6))
    vectors[:, :2] += np.column_stack([separation * (label - 0.5), site_shift * (site % 2)])
    ids = [f"{name}-{at}" for at in range(n)]
    columns = {"y": label * 1, "site": [f"H{at}" for at in site], "sex": random.choice(["F", "M"], n)}
    return pd.DataFrame({"patient": ids, "slide": ids, **columns}), vectors
