"""What runs on a Dask worker. The client imports this too, so torch is imported inside the functions."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from distributed import get_worker

from histovault.embedding.method import EncoderIdentity, Method
from histovault.embedding.outcome import Outcome
from histovault.embedding.reuse import is_current
from histovault.errors import USER_ERRORS, InputError
from histovault.slides.sources import SlideFile
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet

if TYPE_CHECKING:
    from histovault.embedding.extraction import Extractor

THREADS_VARIABLE = "HISTOVAULT_THREADS"
REPORT_INTERVAL_S = 1.0
MOST_LOADED_ENCODERS = 3

_extractors: dict[str, Extractor] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class Job:
    """What all tasks of one run share. Workers keep the loaded encoder under its token."""

    token: str
    method: Method
    slide_mpp: float | None
    replace: bool
    device: str
    precision: str
    batch: int | None
    keep_blurred: bool = False

    def outcome(self, slide: str, record: SlideRecord, status: str) -> Outcome:
        return Outcome.of(slide, record, status, self.slide_mpp, self.method.tiling.tile_px)


def identify(job: Job) -> EncoderIdentity:
    """Load the encoder, and tell what it is."""
    return _extractor(job).engine.identity


def embed_slide(job: Job, target: FeatureSet, file: SlideFile, stored: SlideRecord | None) -> Outcome:
    """Embed and store one slide. Its own troubles become its outcome; only an unfit worker raises."""
    from histovault.slides.opening import open_slide

    extractor = _extractor(job)
    identity = extractor.engine.identity
    here = replace(target.recipe, weights_digest=identity.weights_digest, probe=identity.probe)
    if differences := target.recipe.differences(here):
        raise InputError(
            f"The worker {get_worker().address} does not make the features of '{target.name}', which has "
            f"{'; '.join(differences)}. Give every worker the same weights and libraries."
        )
    try:
        file.check_present()
        stamp, fingerprint = file.stamp(), file.fingerprint()
        if (
            stored
            and stored.fingerprint == fingerprint
            and is_current(stored, file, job.method, job.slide_mpp)
        ):
            return job.outcome(file.id, stored, "cached")
        if (
            stored
            and stored.fingerprint != fingerprint
            and stored.source_path != str(file.path)
            and not job.replace
        ):
            raise InputError(
                f"The set has another slide of this name, from {stored.source_path}. "
                "Rename this one, or add --replace to overwrite that one."
            )
        tissue_inputs = job.method.tissue_inputs(file.id)
        with open_slide(file, job.slide_mpp) as slide:
            bag, record = extractor.extract(slide, job.method, _reporter(job, file), job.keep_blurred)
        if file.stamp() != stamp:
            raise InputError("The file changed while it was read. Run the command again once it is complete.")
        record = replace(
            record,
            fingerprint=fingerprint,
            stamp=stamp,
            source_path=str(file.path),
            tissue_inputs=tissue_inputs,
        )
        return job.outcome(file.id, target.write(file.id, bag, record), "written")
    except USER_ERRORS as error:
        return Outcome.failed(file.id, str(error))
    except OSError as error:
        return Outcome.failed(
            file.id, f"{error}. Check the file and its permissions, then run the command again."
        )
    except Exception as error:  # a plugin's fault on one slide must not cost the others
        return Outcome.failed(file.id, f"{type(error).__name__}: {error}")


def release(token: str) -> None:
    """Give a worker its memory back."""
    if extractor := _extractors.pop(token, None):
        extractor.threads.shutdown(wait=False, cancel_futures=True)


def _extractor(job: Job) -> Extractor:
    with _loading:
        if job.token not in _extractors:
            import torch

            from histovault.embedding.engine import Engine
            from histovault.embedding.extraction import Extractor

            # A client that was killed never released its encoder.
            for token in list(_extractors)[: 1 - MOST_LOADED_ENCODERS]:
                del _extractors[token]
            method = job.method
            engine = Engine(
                method.encoder, method.weights, device=job.device, precision=job.precision, batch=job.batch
            )
            count = int(os.environ.get(THREADS_VARIABLE) or get_worker().state.nthreads)
            # A thread for each core, with a batch of its own, beats all cores sharing one batch.
            threads = ThreadPoolExecutor(count, "embed", initializer=torch.set_num_threads, initargs=(1,))
            _extractors[job.token] = Extractor(engine, threads, count)
        return _extractors[job.token]


def _reporter(job: Job, file: SlideFile) -> Callable[[float], None]:
    """Tells the client how far a slide has come, and stops when the client has lost interest."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    reported_s = time.monotonic()

    def report(share: float) -> None:
        nonlocal reported_s
        if task.state == "cancelled" or worker.status.name.startswith("clos"):
            raise CancelledError
        if time.monotonic() - reported_s > REPORT_INTERVAL_S:
            reported_s = time.monotonic()
            worker.log_event(job.token, (file.id, share))

    return report
