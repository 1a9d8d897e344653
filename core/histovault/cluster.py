"""A Dask client: the user's own cluster, or worker processes on this machine."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from unittest import mock

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster

from histovault.errors import InputError

CONNECT_TIMEOUT_S = 15
LOCAL_SETTINGS = {
    # One task to a worker and no second try, so that a crash takes nothing else down.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.allowed-failures": 0,
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.large-graph-warning-threshold": "1GB",
    "distributed.diagnostics.nvml": False,
    # Dask's default makes glibc hand every activation back to the system, and fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 1 << 28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 1 << 25,
}


@contextmanager
def connect(scheduler: str | Client | None, local_workers: Sequence[Mapping[str, str]]) -> Iterator[Client]:
    """Connect to a cluster. Without one, start a one-task worker for each set of environment variables."""
    if isinstance(scheduler, Client):
        yield scheduler
    elif scheduler:
        try:
            client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {scheduler} ({error}). Check the address, "
                "or leave out --scheduler to work on this machine."
            ) from None
        with client:
            yield client
    else:
        with _local(local_workers) as client:
            yield client


@contextmanager
def _local(environments: Sequence[Mapping[str, str]]) -> Iterator[Client]:
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL, **loopback}
    workers = {
        number: {"cls": Nanny, "options": {**options, "env": dict(environment)}}
        for number, environment in enumerate(environments)
    }
    scheduler = {"cls": Scheduler, "options": {"port": 0, "dashboard": False, **loopback}}
    # A new process would first run the user's script again, unless it cannot tell which that is.
    script = mock.patch.dict(vars(sys.modules["__main__"]), __spec__=None, __file__=None)
    with (
        script,
        dask.config.set(LOCAL_SETTINGS),
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
