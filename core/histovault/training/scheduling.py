"""Folds as Dask tasks: on threads of this process, which share one copy of the features, or on a cluster."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import dask.threaded
import torch

from histovault.hardware import choose_device, core_count, device_name
from histovault.progress import Advance, progress
from histovault.training.bags import BagSource
from histovault.training.fitting import FoldResult, fit_fold
from histovault.training.job import Job

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

MOST_THREADS = 8
"""More folds than this would only wait for Python's lock, and add their batches to the memory."""


@dataclass(frozen=True, eq=False)
class FoldTask:
    """One fold of the run's model of this number and name."""

    model: int
    name: str
    fold: int
    job: Job
    source: BagSource


Finished = Callable[[FoldTask, FoldResult], None]


def check_devices(jobs: Iterable[Job]) -> None:
    """Name this machine's devices, or refuse a GPU that does not work, before any features are read."""
    names = {device_name(choose_device(job.design.device)) for job in jobs}
    log.info("Training on %s.", " and ".join(sorted(names)))


def read_features(source: BagSource, slides: Iterable[str]) -> None:
    """One pass over the slides, which takes their means and fills the cache."""
    wanted = list(slides)
    with progress("Reading features", len(wanted), "slides") as advance:
        pool = ThreadPoolExecutor(min(4, core_count()))
        try:
            for _ in pool.map(source.mean, wanted):
                advance()
        finally:
            pool.shutdown(cancel_futures=True)


def run_here(tasks: Sequence[FoldTask], workers: int | None, finished: Finished) -> None:
    """Run the folds in order on Dask's threaded scheduler. `finished` is called in this thread."""
    cores, before = min(core_count(), torch.get_num_threads()), torch.get_num_threads()
    # The threads of a fold decide its rounding, so they must not depend on what else is left to do.
    threads = max(1, cores // (workers or len(tasks[0].job.splits.names)))
    on_gpu = any(choose_device(asked).type == "cuda" for asked in {task.job.design.device for task in tasks})
    workers = workers or (torch.cuda.device_count() if on_gpu else min(cores // threads, MOST_THREADS))
    stopped, waiting = threading.Event(), iter(tasks)

    def run_next(advance: Advance) -> tuple[FoldTask, FoldResult]:
        # Dask starts independent tasks in an order of its own, and models should finish one by one.
        task, shown = next(waiting), 0.0

        def tick(share: float) -> None:
            nonlocal shown
            if stopped.is_set():
                raise CancelledError
            if share > shown:
                advance(share - shown, task.name)
                shown = share

        torch.set_num_threads(threads)
        result = fit_fold(task.job, task.source, task.fold, tick)
        advance(1 - shown, task.name)
        return task, result

    def collect(key: str, outcome: list, *_: object) -> None:
        finished(*outcome.pop())

    with progress("Training", len(tasks), "folds") as advance, ThreadPoolExecutor(workers) as pool:
        graph = {f"fold-{number}": (lambda: [run_next(advance)],) for number in range(len(tasks))}
        try:
            dask.threaded.get(graph, list(graph), pool=pool, callbacks=[(None, None, None, collect, None)])
        finally:
            stopped.set()
            torch.set_num_threads(before)


def run_on_cluster(tasks: Sequence[FoldTask], client: Client, finished: Finished) -> None:
    """Each worker gets a feature set's cache once, and fills it for all the folds that it runs."""
    from distributed import as_completed

    shared = {id(part): part for task in tasks for part in (task.job, task.source)}
    sent = {key: dask.delayed(part, traverse=False, pure=False) for key, part in shared.items()}
    fit = dask.delayed(_fit_on_worker, pure=False)
    futures = client.compute([fit(sent[id(task.job)], sent[id(task.source)], task.fold) for task in tasks])
    by_key = {future.key: task for future, task in zip(futures, tasks, strict=True)}
    devices: set[str] = set()
    try:
        with progress("Training", len(tasks), "folds") as advance:
            for future in as_completed(futures, loop=client.loop):
                result, device = future.result()
                if device not in devices:
                    devices.add(device)
                    log.info("Training on the cluster, on %s.", device)
                finished(by_key[future.key], result)
                advance(1, by_key[future.key].name)
    finally:
        if client.status == "running":
            client.cancel(futures)


def _fit_on_worker(job: Job, source: BagSource, fold: int) -> tuple[FoldResult, str]:
    device = device_name(choose_device(job.design.device, fold))
    return fit_fold(job, source, fold, tick=lambda share: None), device
