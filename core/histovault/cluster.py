"""A Dask client: the user's own cluster, or worker processes on this machine."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from multiprocessing import spawn
from multiprocessing.spawn import get_preparation_data as _preparation
from typing import Any
from unittest import mock

import dask
from distributed import Client, KilledWorker, Nanny, Scheduler, Security, SpecCluster, Worker
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError, inproc
from distributed.utils import silence_logging_cmgr

from histovault.errors import InputError, MachineError
from histovault.hardware import core_count

CONNECT_TIMEOUT_S = 15
LOST_CLUSTER = (CancelledError, ClosedClientError, CommClosedError, ConnectionError, TimeoutError)
# A terminal sends Ctrl-C to every process. The client alone answers, and ends its workers.
IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
LOCAL_SETTINGS: dict[str, object] = {
    # No queue on a worker and no second try, so that a crash takes as little as possible with it.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.allowed-failures": 0,
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.large-graph-warning-threshold": "1GB",
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Dask's default makes glibc hand every activation back to the system, and fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 1 << 28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 1 << 25,
}


@contextmanager
def connect(
    scheduler: str | Client | None, local_workers: Sequence[Mapping[str, str]], tasks_per_worker: int = 1
) -> Iterator[Client]:
    """Connect to a cluster. Without one, start a worker process for each set of environment variables.

    With no local workers either, the one worker lives in this process.
    """
    with ExitStack() as stack:
        if isinstance(scheduler, Client):
            yield stack.enter_context(_faults_as_messages(scheduler))
            return
        if scheduler:  # Dask logs tracebacks when it loses one; the caller says so in a line
            stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
        address = scheduler or stack.enter_context(_local(local_workers, tasks_per_worker))
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Check the address, "
                "or leave out --scheduler to work on this machine."
            ) from None
        stack.enter_context(closing(client))
        yield stack.enter_context(_faults_as_messages(client))


@contextmanager
def _faults_as_messages(client: Client) -> Iterator[Client]:
    try:
        yield client
    except KilledWorker:
        raise MachineError(
            "A worker crashed. Finished work is kept: give the workers more memory, "
            "then run the command again to go on."
        ) from None
    except (*LOST_CLUSTER, OSError) as error:
        # The store raises OSError too, and so does a call to a scheduler that has gone.
        if client.status == "running" and not isinstance(error, LOST_CLUSTER):
            raise
        raise MachineError(
            "The connection to the cluster was lost. Finished work is kept: check the scheduler, "
            "then run the command again to go on."
        ) from None
    except RuntimeError as error:
        if "deserialization of the task graph" not in str(error):  # Dask has no class for this
            raise
        raise InputError(
            "The Dask scheduler could not load the work. Install the same histovault and plugins for the "
            "scheduler as for the workers and this program; its log names what is missing."
        ) from None


@contextmanager
def _local(environments: Sequence[Mapping[str, str]], tasks_per_worker: int) -> Iterator[SpecCluster]:
    """Whoever reaches Dask can run code. So processes talk by TLS, with a key that only they hold."""
    security = _temporary_security() if environments else Security(require_encryption=False)
    link = {"protocol": "tls", "host": "127.0.0.1"} if environments else {"protocol": "inproc"}
    # Else Dask looks for a route to the internet to name this process, and warns where there is none.
    inproc.global_manager._ip = inproc.global_manager._ip or "127.0.0.1"
    common = {**link, "security": security}
    in_process = {"cls": _Worker, "options": {**common, "memory_limit": 0, "nthreads": core_count()}}
    options = {
        **common,
        "worker_class": _Worker,
        "memory_limit": 0,
        "nthreads": tasks_per_worker,
        "silence_logs": logging.CRITICAL,
        "preload": [IGNORE_CTRL_C],
    }
    workers = {
        number: {"cls": _Nanny, "options": {**options, "env": dict(environment)}}
        for number, environment in enumerate(environments)
    }
    scheduler = {"cls": _Scheduler, "options": {**common, "port": 0, "dashboard": False}}
    with (
        # Workers import from their scratch folder, and Dask's default is one that all users share.
        tempfile.TemporaryDirectory(prefix="histovault-", ignore_cleanup_errors=True) as scratch,
        mock.patch.object(spawn, "get_preparation_data", _preparation_without_script),
        mock.patch.dict(os.environ),  # a nanny sets its worker's variables in this process too
        dask.config.set({**LOCAL_SETTINGS, "temporary-directory": scratch}),
        SpecCluster(
            workers or {0: in_process}, scheduler, security=security, silence_logs=logging.CRITICAL
        ) as cluster,
    ):
        yield cluster


def _temporary_security() -> Security:
    """A new key that vouches for itself. `Security.temporary` takes RSA, which is slow to make."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=histovault")
    now, year = datetime.now(UTC), timedelta(days=365)
    unsigned = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - year)
        .not_valid_after(now + year)
    )
    certificate = unsigned.sign(key, SHA256()).public_bytes(Encoding.PEM).decode()
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    roles = {
        f"tls_{role}_{part}": text
        for role in ("client", "scheduler", "worker")
        for part, text in (("cert", certificate), ("key", secret))
    }
    return Security(require_encryption=True, tls_ca_file=certificate, **roles)


def _preparation_without_script(name: str) -> dict[str, object]:
    """Keeps a new worker from running the user's script again. Its plugins reach the worker by value."""
    return {key: value for key, value in _preparation(name).items() if not key.startswith("init_main")}


class _WithoutHttp:
    def start_http_server(self, *_: Any, **__: Any) -> None:
        """Dask serves logs and metrics to anyone, even with its dashboard off."""


class _Scheduler(_WithoutHttp, Scheduler):
    pass


class _Worker(_WithoutHttp, Worker):
    pass


class _Nanny(Nanny):
    async def kill(self, timeout: float = 5, reason: str = "nanny-kill") -> None:
        """End the worker at once. All it writes is atomic, and unloading torch would take a second."""
        if self.process is not None and self.process.is_alive():
            await self.process.process.kill()
            await self.process.stopped.wait()
