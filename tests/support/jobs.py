"""Real training jobs in processes of their own. They are forked, so the libraries are imported once.

python jobs.py race|kill PROJECT COHORT
"""

import functools
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import signal
import sys

from histovault import Project
from histovault_registry.registry import Registry

RACERS = 8
WRITES = (
    *("create_experiment", "create_run", "log_artifacts", "log_batch", "set_terminated"),
    *("create_registered_model", "create_model_version", "set_model_version_tag", "update_model_version"),
)
FORK = multiprocessing.get_context("fork")


def train(path, cohort, seed=0):
    Project(path).train(cohort, features="f", target="y", aggregator="linear", model="shared", seed=seed)


def race(path, cohort):
    for package in ("histovault.training", "histovault.auditing", "histovault.reports", "histovault.stats"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
    for store in ("tracking", "model_registry"):
        importlib.import_module(f"mlflow.store.{store}.sqlalchemy_store")
    start = FORK.Barrier(RACERS)

    def racer(seed):
        start.wait()
        train(path, cohort, seed)

    jobs = [FORK.Process(target=racer, args=[seed]) for seed in range(RACERS)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    print(*(job.exitcode for job in jobs))


def kill(path, cohort):
    """Where the job writes to the registry, twins go first, each killed one write later than the last."""
    from mlflow import MlflowClient

    def twin(writes, step):
        count = itertools.count()

        def doomed(method):
            def call(*given, **options):
                if next(count) == writes:
                    os.kill(os.getpid(), signal.SIGKILL)
                return method(*given, **options)

            return call

        for name in WRITES:
            setattr(MlflowClient, name, doomed(getattr(MlflowClient, name)))
        step()

    def after_twins(step):
        def call(*arguments, **options):
            write = functools.partial(step, *arguments, **options)
            for writes in itertools.count():
                job = FORK.Process(target=twin, args=(writes, write))
                job.start()
                job.join()
                verdicts = [version.verdict for version in Project(path).registry.versions()]
                print(step.__name__, job.exitcode, *verdicts, flush=True)
                if job.exitcode != -signal.SIGKILL:
                    break
            return write()

        return call

    for store in ("tracking", "model_registry"):
        importlib.import_module(f"mlflow.store.{store}.sqlalchemy_store")
    Registry.register, Registry.record_audit = map(after_twins, (Registry.register, Registry.record_audit))
    train(path, cohort)


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    {"race": race, "kill": kill}[sys.argv[1]](*sys.argv[2:])
