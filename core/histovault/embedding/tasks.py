"""What runs on a Dask worker. The client imports this too, so torch is imported inside the functions."""

from __future__ import annotations

import errno
import os
import threading
import time
import weakref
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from distributed import get_worker

from histovault.embedding.method import EncoderIdentity, Method
from histovault.embedding.outcome import Fault, Outcome
from histovault.embedding.reuse import READING_VERSION, is_current, is_examined
from histovault.errors import USER_ERRORS, DamagedError, InputError, MachineError, StoreError
from histovault.slides.sources import SlideFile
from histovault_stores.bag import SlideRecord
from histovault_stores.feature_set import FeatureSet

if TYPE_CHECKING:
    from histovault.embedding.extraction import Extractor
    from histovault.slides.slide import Slide

THREADS_VARIABLE = "HISTOVAULT_THREADS"
REPORT_INTERVAL_S = 1.0
MOST_LOADED_ENCODERS = 3
CRASHED = "It crashed its worker, also when tried alone. Check the file, and give the worker more memory."
# What the system answers when a disk, a mount or its own resources fail, whatever the file holds.
MACHINE_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT),
    *(errno.ENODEV, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC),
)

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
    keep_blurred: bool
    read_timeout_s: float

    def outcome(self, slide: str, record: SlideRecord, status: str) -> Outcome:
        return Outcome.of(slide, record, status, self.slide_mpp, self.method.tiling.tile_px)


class Reply(NamedTuple):
    """A task's result, the worker's address, and its device if it could load the encoder."""

    worker: str
    device: str | None
    result: EncoderIdentity | Outcome | Fault


def identify(job: Job) -> Reply:
    """Load the encoder, and tell what it is."""
    try:
        engine = _extractor(job).engine
    except (MachineError, OSError) as error:
        return Reply(get_worker().address, None, Fault("worker", _message(error)))
    return Reply(get_worker().address, engine.device_name, engine.identity)


def embed_slide(
    job: Job, target: FeatureSet, file: SlideFile, stored: SlideRecord | None, crashed: bool
) -> Reply:
    """Embed and store one slide. Only a worker that makes other features than the set's raises."""
    address = get_worker().address
    try:
        extractor = _extractor(job)
    except Exception as error:  # another worker has loaded the same encoder
        return Reply(address, None, Fault("worker", _message(error)))
    identity = extractor.engine.identity
    here = replace(target.recipe, weights_digest=identity.weights_digest, probe=identity.probe)
    if differences := target.recipe.differences(here):
        raise InputError(
            f"The worker {address} does not make the features of '{target.name}', which has "
            f"{'; '.join(differences)}. Give every worker the same weights and libraries."
        )
    attempt = _Attempt(job, extractor, target, file, stored, crashed)
    return Reply(address, extractor.engine.device_name, attempt.run())


def is_present(file: SlideFile) -> bool:
    """Whether this machine sees anything under the slide's path."""
    return os.path.exists(file.path)  # noqa: PTH110 (it takes a stale mount for absent, and Path raises)


class _Attempt:
    """One worker's try at one slide."""

    def __init__(
        self,
        job: Job,
        extractor: Extractor,
        target: FeatureSet,
        file: SlideFile,
        stored: SlideRecord | None,
        crashed: bool,
    ) -> None:
        from histovault.embedding.watchdog import Watchdog

        self.job, self.extractor, self.target = job, extractor, target
        self.file, self.stored, self.crashed = file, stored, crashed
        self.watchdog = Watchdog(job.read_timeout_s, extractor.threads)
        self.worker = get_worker()
        self.task = self.worker.state.tasks[self.worker.get_current_task()]
        self.reported_s = time.monotonic()
        self.outdated = False
        """Whether the stored features are known not to stand for the slide."""

    def run(self) -> Outcome | Fault:
        """The slide's own troubles become its outcome, and the machine's a fault."""
        from histovault.embedding.watchdog import ReadHung

        try:
            return self.watchdog.run(self._judged, self._is_cancelled)
        except ReadHung:
            return Fault(
                "hang",
                f"Reading {self.file.path} made no progress for {self.job.read_timeout_s:g} s. "
                "Check its disk or mount, or raise --read-timeout.",
            )
        except CancelledError:
            return Fault("unread", "Its worker was stopped. Run the command again.")
        except (MachineError, StoreError, OSError) as error:
            return Fault("worker", _message(error))

    def _judged(self) -> Outcome | Fault:
        source = self._source(self.stored)
        if isinstance(source, Fault):
            return source
        try:
            return self._update(source)
        except (CancelledError, MachineError, StoreError):
            raise
        except Exception as error:  # a plugin's fault on one slide must not cost the others
            if fault := self._fault_in(error) or self._fault_of_disk():
                return fault
            self.extractor.engine.check()
            if self.outdated:
                self.target.mark_stale(self.file.id, _message(error))
            note = " Its stored features are stale, and will not be used." * self.outdated
            return Outcome.failed(self.file.id, _message(error) + note)

    def _update(self, source: SlideRecord) -> Outcome | Fault:
        job, file, stored, spoilage = self.job, self.file, self.stored, None
        if stored and stored.fingerprint != source.fingerprint:
            self.outdated = stored.source_path == source.source_path
            if not self.outdated and not job.replace:
                raise InputError(
                    f"The set has another slide of this name, from {stored.source_path}. "
                    "Rename this one, or add --replace to overwrite that one."
                )
        elif stored and not is_current(stored, file, source.tissue_inputs, job.slide_mpp):
            self.outdated = True
        elif stored:
            # The pixel size that was given for it still holds.
            file = replace(file, mpp=stored.mpp) if stored.mpp_source == "column" else file
            job = replace(job, slide_mpp=stored.mpp) if stored.mpp_source == "option" else job
            if isinstance(
                kept := self._kept(replace(stored, stamp=source.stamp), file, job.slide_mpp), SlideRecord
            ):
                return self.job.outcome(file.id, kept, "cached")
            self.outdated, spoilage = True, kept

        with self._open(file, job.slide_mpp) as slide:
            bag, record = self.extractor.extract(slide, job.method, self._report, job.keep_blurred)
        if record.dropped_tiles and (fault := self._fault_of_disk()):
            return fault
        with self.watchdog.reading():
            if file.stamp() != source.stamp:
                raise InputError(
                    "The file changed while it was read. Run the command again once it is complete."
                )
        facts = {
            name: getattr(source, name) for name in ("fingerprint", "stamp", "source_path", "tissue_inputs")
        }
        record = self.target.write(file.id, bag, replace(record, **facts, reading_version=READING_VERSION))
        outcome = self.job.outcome(file.id, record, "written")
        return outcome._replace(reason=f"{spoilage or ''} {outcome.reason}".strip())

    def _kept(self, stored: SlideRecord, file: SlideFile, slide_mpp: float | None) -> SlideRecord | str:
        """The record of a stored slide whose inputs are the same, or why it must be done again."""
        from histovault.embedding.reexamination import Reexamination

        if is_examined(stored) and not stored.stale:
            return stored
        try:
            bag = self.target.read(file.id, even_if_stale=True)
        except DamagedError:
            return "Embedded again, since its stored features were damaged."
        except OSError as error:
            raise MachineError(_message(error)) from None
        if not is_examined(stored):
            try:
                with self._open(file, slide_mpp) as slide:
                    examination = Reexamination(self.extractor, self.job.method, slide, bag, stored)
                    blurred_share = examination.blurred_share(self.job.keep_blurred)
                    if difference := examination.difference():
                        return f"Embedded again, since an earlier version read it differently: {difference}."
            except InputError:
                self.outdated = not self.crashed
                raise
            stored = replace(stored, blurred_share=blurred_share, reading_version=READING_VERSION)
        return self.target.write(file.id, bag, stored)

    def _source(self, known: SlideRecord | None) -> SlideRecord | Fault:
        """What identifies the slide's inputs. Unless `known` has the file's stamp, every byte is read."""
        file, present = self.file, False
        try:
            with self.watchdog.reading():
                present = is_present(file)
                file.check_present()
                stamp = file.stamp()
                unchanged = known and known.stamp == stamp and known.fingerprint
                return SlideRecord(
                    fingerprint=unchanged or file.fingerprint(self.watchdog.progress),
                    stamp=stamp,
                    source_path=str(file.path),
                    tissue_inputs=self.job.method.tissue_inputs(file.id),
                )
        except CancelledError:
            raise
        except Exception as error:  # a finder's `inputs` is a plugin's code
            return self._fault_in(error) or Fault("unread" if present else "absent", _message(error))

    def _open(self, file: SlideFile, slide_mpp: float | None) -> Slide:
        from histovault.slides.opening import open_slide

        if self.crashed:
            raise InputError(CRASHED)
        with self.watchdog.reading():
            slide = open_slide(file, slide_mpp)
        slide.decoder = self.watchdog.watched(slide.decoder)
        return slide

    def _fault_in(self, error: BaseException | None) -> Fault | None:
        """The machine's fault behind an error, which a decoder may have put into words of its own."""
        if isinstance(error, MemoryError):
            return Fault("unread", "Its worker ran out of memory. Give the worker more.")
        while error:
            if isinstance(error, OSError) and error.errno in MACHINE_ERRNOS:
                return Fault(
                    "mount",
                    f"The system could not read {self.file.path}: {error.strerror}. "
                    "Check its disk or mount, then run the command again.",
                )
            error = error.__cause__ or error.__context__
        return None

    def _fault_of_disk(self) -> Fault | None:
        """OpenSlide tells no failing disk from a corrupt file. Reading the plain bytes does."""
        source = self._source(None)
        return source if isinstance(source, Fault) else None

    def _is_cancelled(self) -> bool:
        return self.task.state == "cancelled" or self.worker.status.name.startswith("clos")

    def _report(self, share: float) -> None:
        """Tell the client how far the slide has come, or stop if it has lost interest."""
        if self._is_cancelled():
            raise CancelledError
        if time.monotonic() - self.reported_s > REPORT_INTERVAL_S:
            self.reported_s = time.monotonic()
            self.worker.log_event(self.job.token, (self.file.id, share))


def _message(error: Exception) -> str:
    if isinstance(error, USER_ERRORS):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the file and its permissions, then run the command again."
    return f"{type(error).__name__}: {error}"


def release(token: str) -> None:
    """Give a worker its memory back."""
    if extractor := _extractors.pop(token, None):
        extractor.threads.shutdown()


def _extractor(job: Job) -> Extractor:
    with _loading:
        if job.token not in _extractors:
            import torch

            from histovault.embedding.engine import Engine
            from histovault.embedding.extraction import Extractor
            from histovault.embedding.watchdog import DaemonPool

            # A client that was killed never released its encoder.
            for token in list(_extractors)[: 1 - MOST_LOADED_ENCODERS]:
                del _extractors[token]
            method = job.method
            if method.weights and not method.weights.exists():
                raise MachineError(
                    f"There is no file {method.weights}. Every worker must see the same weights."
                )
            engine = Engine(
                method.encoder, method.weights, device=job.device, precision=job.precision, batch=job.batch
            )
            count = int(os.environ.get(THREADS_VARIABLE) or get_worker().state.nthreads)
            # A thread for each core, with a batch of its own, beats all cores sharing one batch.
            threads = DaemonPool(count, lambda: torch.set_num_threads(1))
            _extractors[job.token] = extractor = Extractor(engine, threads, count)
            weakref.finalize(extractor, threads.shutdown)
        return _extractors[job.token]
