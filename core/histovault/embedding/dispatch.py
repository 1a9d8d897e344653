"""Keeps a cluster's workers supplied with slides, and tells their faults from those of the slides."""

import logging
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, Future, KilledWorker

from histovault.embedding import tasks
from histovault.embedding.method import EncoderIdentity
from histovault.embedding.outcome import Fault, Outcome
from histovault.errors import InputError, MachineError
from histovault.slides.sources import SlideFile
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet

log = logging.getLogger(__name__)

# While one slide is opened, masked or written, the other keeps the encoder busy.
SLIDES_PER_WORKER = 2
POLL_S = 1.0
# Each try costs the whole timeout, and a thread.
MAX_HANGS_PER_SLIDE = 2
MAX_MOUNT_FAULTS_IN_A_ROW = 10


@dataclass
class _Task:
    """A call, the workers that could not do it, and those that it was last sent to, if not to any."""

    function: Callable[..., tasks.Reply]
    arguments: tuple[Any, ...]
    file: SlideFile | None = None
    faults: dict[str, Fault] = field(default_factory=dict)
    workers: set[str] | None = None


class Dispatcher:
    """Runs one job's tasks. A worker that is at fault is retired: it gets no more of them."""

    def __init__(self, client: Client, job: tasks.Job, local_workers: int) -> None:
        """Starts to load the encoder, so that the caller can do other things meanwhile."""
        self._client, self._job, self._local_workers = client, job, local_workers
        self._running: dict[Future, _Task] = {}
        self._finished: SimpleQueue[Future] = SimpleQueue()
        self._retired: dict[str, str] = {}
        self._untold: list[str] = []
        self._mount_faults: Counter[str] = Counter()
        self._devices: set[str] = set()
        self._submit(_Task(tasks.identify, (job,)))

    def identity(self) -> EncoderIdentity:
        """What the first worker that can load the encoder tells of it."""
        ((_, identity),) = self._results(deque())
        if not isinstance(identity, EncoderIdentity):
            raise MachineError("Loading the encoder crashed the worker. Give it more memory.")
        return identity

    def embed(
        self, target: FeatureSet, files: Sequence[SlideFile], stored: Mapping[str, SlideRecord]
    ) -> Iterator[Outcome]:
        """Yield each slide's outcome as it comes."""
        # A slide that was on a worker when it died is tried alone, and after a second death is not opened.
        for crashes in range(3):
            waiting = deque(
                _Task(tasks.embed_slide, (self._job, target, file, stored.get(file.id), crashes == 2), file)
                for file in files
            )
            files = []
            for task, result in self._results(waiting, alone=crashes > 0):
                assert task.file
                if isinstance(result, Outcome):
                    yield result
                elif isinstance(result, Fault) or crashes == 2:
                    reason = result.reason if isinstance(result, Fault) else tasks.CRASHED
                    yield Outcome.failed(task.file.id, reason)
                else:
                    if not crashes:
                        log.warning(
                            "A worker died while it held %s, which is tried again alone.", task.file.id
                        )
                    files.append(task.file)

    def close(self) -> None:
        """Cancel what still runs."""
        for future in self._running:
            future.release()

    def _results(self, waiting: deque[_Task], alone: bool = False) -> Iterator[tuple[_Task, object]]:
        """Each task with its result: a `Fault` if no worker could do it, and `None` if its worker died."""
        while waiting or self._running:
            alive = set(self._client.nthreads())
            fit = self._fit(alive)
            for future, task in list(self._running.items()):
                if task.workers and not task.workers & alive and not future.done():
                    future.release()  # Dask would wait for these very workers for ever
                    yield self._running.pop(future), None
            # Few tasks at a time: the scheduler stays quick, and a lost worker takes little with it.
            while waiting and len(self._running) < (1 if alone else SLIDES_PER_WORKER * max(1, len(fit))):
                task = waiting[0]
                if not fit and (self._retired or task.faults):
                    break
                waiting.popleft()
                task.workers = fit - task.faults.keys() if self._retired or task.faults else None
                hangs = sum(fault.kind == "hang" for fault in task.faults.values())
                if task.workers == set() or hangs >= MAX_HANGS_PER_SLIDE:
                    yield task, list(task.faults.values())[-1]
                else:
                    self._submit(task)
            with suppress(Empty):
                future = self._finished.get(timeout=POLL_S if waiting or self._running else 0)
                if future in self._running:
                    task = self._running.pop(future)
                    if isinstance(result := self._collect(task, future), Fault):
                        waiting.appendleft(task)
                    else:
                        yield task, result

    def _submit(self, task: _Task) -> None:
        key = f"{task.function.__name__}-{uuid.uuid4().hex}"
        workers = task.workers and sorted(task.workers)
        future = self._client.submit(task.function, *task.arguments, key=key, workers=workers)
        self._running[future] = task
        future.add_done_callback(self._finished.put)

    def _collect(self, task: _Task, future: Future) -> object:
        try:
            reply = future.result()
        except KilledWorker:
            return None
        if not isinstance(reply, tasks.Reply):
            raise InputError("A worker has another version of histovault. Install this one on every worker.")
        worker, device, result = reply
        if device and device not in self._devices:
            self._devices.add(device)
            log.info("Embedding on %s.", device)
        if not isinstance(result, Fault):
            del self._mount_faults[worker]
            # Only now is it known that the job goes on. If it stops, one message says why.
            while self._untold and worker not in self._retired:
                retired = self._untold.pop()
                log.warning(
                    "The worker %s is retired, and others do its slides. %s", retired, self._retired[retired]
                )
            return result
        task.faults[worker] = result
        self._mount_faults[worker] += result.kind in ("mount", "hang")
        if (
            result.kind == "worker"
            or (result.kind == "absent" and task.file and tasks.is_present(task.file))
            or self._mount_faults[worker] >= MAX_MOUNT_FAULTS_IN_A_ROW
        ) and worker not in self._retired:
            self._retired[worker] = result.reason
            self._untold.append(worker)
        return result

    def _fit(self, alive: set[str]) -> set[str]:
        """The workers that are not retired. There may be none for a while, as when one restarts."""
        if alive and alive <= self._retired.keys() and len(self._retired) >= self._local_workers:
            reason = list(self._retired.values())[-1]
            raise MachineError(
                f"No worker is left, so the job stops. {reason} Finished work is kept."
                if self._devices
                else reason
            )
        return alive - self._retired.keys()
