"""An embedding run, as the client sees it."""

import logging
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import xxhash
from distributed import Client

from histovault.cluster import connect
from histovault.embedding import tasks
from histovault.embedding.dispatch import SLIDES_PER_WORKER, Dispatcher
from histovault.embedding.method import EncoderIdentity, Method
from histovault.embedding.outcome import Outcome
from histovault.embedding.reuse import is_untouched
from histovault.embedding.settings import EmbedSettings
from histovault.errors import InputError
from histovault.hardware import core_count, gpu_ids
from histovault.progress import progress
from histovault.slides.sources import SlideFile
from histovault_stores.recipe import Recipe
from histovault_stores.store import FeatureStore

log = logging.getLogger(__name__)

# Past this, the threads of one process wait for one another's turn in the interpreter.
CORES_PER_WORKER = 16


def embed_slides(
    store: FeatureStore,
    name: str,
    files: Sequence[SlideFile],
    method: Method,
    settings: EmbedSettings,
    like: Recipe | None = None,
) -> list[Outcome]:
    """Bring the set `name` up to date with these slides. With `like`, the encoder must be that recipe's."""
    part, parts = settings.shard_of_count()
    # By a hash of the id, so that the parts stay apart even if slides are added between their starts.
    files = [file for file in files if xxhash.xxh3_64_intdigest(file.id.encode()) % parts == part]
    if name in store:
        known = store.open(name).recipe
        # Whatever differs without the encoder being loaded is refused at once.
        probe = known.probe or (1.0,) * known.width
        store.create(name, method.recipe(EncoderIdentity(known.weights_digest or "", probe)))
    job = tasks.Job(
        f"histovault-{uuid.uuid4().hex}",
        method,
        settings.slide_mpp,
        settings.replace,
        settings.device,
        settings.precision,
        settings.batch,
        settings.keep_blurred,
        settings.read_timeout,
    )
    local = [] if settings.scheduler else local_workers(settings, len(files))
    with _workers(job, settings, local) as client, closing(Dispatcher(client, job, len(local))) as dispatcher:
        records = store.open(name).records(file.id for file in files) if name in store else {}
        stored = {slide: record for slide, record in records.items() if not record.damage}
        outcomes = {
            file.id: job.outcome(file.id, stored[file.id], "cached")
            for file in files
            if file.id in stored and is_untouched(stored[file.id], file, method, settings.slide_mpp)
        }
        recipe = method.recipe(dispatcher.identity())
        if like and (differences := replace(like, stride_um=recipe.stride_um).differences(recipe)):
            raise InputError(
                f"The model's features cannot be made here. They have {'; '.join(differences)}. "
                "Give the same weights with --weights, and install the same versions of the plugins."
            )
        target = store.create(name, recipe)
        pending = [file for file in files if file.id not in outcomes]
        if pending:
            for outcome in _with_progress(
                client, job, dispatcher.embed(target, pending, stored), len(pending)
            ):
                outcomes[outcome.slide] = outcome
    return [outcomes[file.id] for file in files]


@contextmanager
def _workers(job: tasks.Job, settings: EmbedSettings, local: list[dict[str, str]]) -> Iterator[Client]:
    with connect(settings.scheduler, local, SLIDES_PER_WORKER) as client:
        if not client.nthreads():
            log.info("The cluster has no workers yet. Waiting for one.")
        try:
            yield client
        finally:
            if not local and client.status == "running":
                with suppress(OSError):
                    client.run(tasks.release, job.token, on_error="ignore")


def local_workers(settings: EmbedSettings, slide_count: int) -> list[dict[str, str]]:
    """The environment of each worker process: one for each GPU, else as few as keep all cores busy."""
    gpus, cores = [] if settings.device == "cpu" else gpu_ids(), core_count()
    wanted = len(gpus) or -(-cores // CORES_PER_WORKER) if settings.workers is None else settings.workers
    count = min(wanted, max(1, slide_count))
    return [
        {tasks.THREADS_VARIABLE: str(max(2 if gpus else 1, -(-cores // count)))}
        | ({"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {})
        for number in range(count)
    ]


def _with_progress(
    client: Client, job: tasks.Job, outcomes: Iterator[Outcome], count: int
) -> Iterator[Outcome]:
    shares: dict[str, float] = {}
    lock, tiles = threading.Lock(), 0
    with progress("Embedding", count, "slides") as advance:

        def reach(slide: str, share: float) -> None:
            with lock:
                gain = max(0.0, share - shares.get(slide, 0.0))
                shares[slide] = shares.get(slide, 0.0) + gain
            advance(gain, f"{tiles:,} tiles stored")

        client.subscribe_topic(job.token, lambda event: reach(*event[1]))
        try:
            for outcome in outcomes:
                tiles += outcome.tiles
                reach(outcome.slide, 1.0)
                # A long run's log must tell of a failure before the table does.
                if outcome.status == "failed" and count > 40:
                    log.warning("%s failed: %s", outcome.slide, outcome.reason)
                yield outcome
        finally:
            if client.status == "running":
                client.unsubscribe_topic(job.token)
