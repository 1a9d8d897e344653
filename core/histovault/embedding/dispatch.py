"""Keeps a cluster's workers supplied with slides, and finds out which slide crashed one."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from distributed import Client, Future, KilledWorker, as_completed

from histovault.embedding.outcome import Outcome
from histovault.embedding.tasks import Job, embed_slide
from histovault.slides.sources import SlideFile
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet

log = logging.getLogger(__name__)

# While one slide is opened, masked or written, the other keeps the encoder busy.
SLIDES_PER_WORKER = 2
CRASHED = "It crashed its worker, also when tried alone. Check the file, and give the worker more memory."


def dispatch(
    client: Client,
    job: Job,
    target: FeatureSet,
    files: Sequence[SlideFile],
    stored: Mapping[str, SlideRecord],
) -> Iterator[Outcome]:
    """Yield each slide's outcome as it comes."""

    def run(
        queue: Sequence[SlideFile], room: Callable[[], int]
    ) -> Iterator[tuple[SlideFile, Outcome | None]]:
        waiting, finished = iter(queue), as_completed(loop=client.loop)
        running: dict[Future, SlideFile] = {}
        try:
            while True:
                # Few tasks at a time: the scheduler stays quick, and a lost worker takes little with it.
                for file in islice(waiting, max(0, room() - len(running))):
                    key = f"embed-{uuid.uuid4().hex}"
                    future = client.submit(embed_slide, job, target, file, stored.get(file.id), key=key)
                    running[future] = file
                    finished.add(future)
                if not running:
                    return
                future = next(finished)
                try:
                    outcome = future.result()
                except KilledWorker:
                    outcome = None
                yield running.pop(future), outcome
        finally:
            for future in running:
                future.release()

    suspects: list[SlideFile] = []
    for file, outcome in run(files, lambda: SLIDES_PER_WORKER * max(1, len(client.nthreads()))):
        if outcome:
            yield outcome
        else:
            log.warning("A worker died while it held %s, which will be tried again alone.", file.id)
            suspects.append(file)
    for file, outcome in run(suspects, lambda: 1):
        yield outcome or Outcome.failed(file.id, CRASHED)
