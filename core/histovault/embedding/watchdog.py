"""Gives up on a read that hangs. No thread can be stopped from outside, so it is left behind."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from histovault.slides.pixels import Box, Decoder, Read

TICK_S = 0.25
Result = TypeVar("Result")


class ReadHung(Exception):
    """A read made no progress in time."""


class DaemonPool(Executor):
    """A thread pool whose stuck threads, unlike the standard one's, can be replaced and let Python exit."""

    def __init__(self, count: int, initializer: Callable[[], object] = lambda: None) -> None:
        self._initializer, self._closed = initializer, False
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._members: set[threading.Thread] = set()
        self._lock = threading.Lock()
        for _ in range(count):
            self._add_thread()

    def submit(self, call: Callable[..., Result], /, *arguments: Any, **named: Any) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._closed:
                raise CancelledError
            self._queue.put((future, lambda: call(*arguments, **named)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Let the threads end once the queue is done. It never waits for them."""
        with self._lock:
            self._closed = True
            self._queue.put(None)

    def replace(self, stuck: set[threading.Thread]) -> None:
        """Start a thread for each of these that is the pool's. Should one come back, it ends."""
        with self._lock:
            for thread in stuck & self._members:
                self._members.remove(thread)
                self._add_thread()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="embed", daemon=True)
        self._members.add(thread)
        thread.start()

    def _work(self) -> None:
        self._initializer()
        while threading.current_thread() in self._members:
            if (item := self._queue.get()) is None:
                self._queue.put(None)
                return
            _fulfil(*item)
            del item  # it holds the slide


def _fulfil(future: Future[Result], call: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class Watchdog:
    """Times the reads of one slide. Computing and waiting for the encoder may take as long as they need."""

    def __init__(self, timeout_s: float, pool: DaemonPool) -> None:
        self._timeout_s, self._pool = timeout_s, pool
        # Counted in ticks, so that a job that was suspended does not wake up to find its reads late.
        self._now_s = 0.0
        self._reading_since_s: dict[threading.Thread, float] = {}
        self._given_up = False

    def run(self, work: Callable[[], Result], cancelled: Callable[[], bool]) -> Result:
        """Do the work on a thread of its own, and raise `ReadHung` if one of its reads does not end."""
        future: Future[Result] = Future()
        threading.Thread(target=_fulfil, args=(future, work), name="slide", daemon=True).start()
        while not wait([future], TICK_S).done:
            self._now_s += TICK_S
            waited_s = self._now_s - min(self._reading_since_s.copy().values(), default=self._now_s)
            if waited_s > (4 * TICK_S if cancelled() else self._timeout_s):
                self._given_up = True
                self._pool.replace(set(self._reading_since_s.copy()))
                raise ReadHung
        return future.result()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Time what is done inside."""
        try:
            self.progress()
            yield
            self.progress()
        finally:
            del self._reading_since_s[threading.current_thread()]

    def progress(self) -> None:
        """Start this thread's time afresh. Work that was given up goes no further."""
        self._reading_since_s[threading.current_thread()] = self._now_s
        if self._given_up:
            raise CancelledError

    def watched(self, decoder: Decoder) -> Decoder:
        """The decoder, with every read timed."""
        return cast(Decoder, _WatchedDecoder(decoder, self))


class _WatchedDecoder:
    def __init__(self, decoder: Decoder, watchdog: Watchdog) -> None:
        self._decoder, self._watchdog = decoder, watchdog

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        return self._watchdog.reading()(self._decoder.plan(level, boxes))
