"""Progress and time left: a bar in a terminal or notebook, plain lines in a log file."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

LOG_INTERVAL_S = 15.0


class Advance(Protocol):
    """Reports finished work. It may be called from any thread, and with fractions of a unit."""

    def __call__(self, done: float = 1, note: str = "") -> None: ...


@contextmanager
def progress(task: str, total: float, unit: str) -> Iterator[Advance]:
    """Show on stderr how far a task has come."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        with _bar(task, total, unit) as advance:
            yield advance
    else:
        yield _Lines(task, total, unit)


@contextmanager
def _bar(task: str, total: float, unit: str) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn(unit),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=4,
        speed_estimate_period=600,
        redirect_stdout=False,
    ) as bar:
        row = bar.add_task(task, total=total, note="")
        yield lambda done=1, note="": bar.update(row, advance=done, note=note)


class _Lines:
    def __init__(self, task: str, total: float, unit: str) -> None:
        self.task, self.total, self.unit = task, total, unit
        self.done = 0.0
        self.started_s = self.printed_s = time.monotonic()
        self.lock = threading.Lock()

    def __call__(self, done: float = 1, note: str = "") -> None:
        with self.lock:
            self.done += done
            now_s = time.monotonic()
            if now_s - self.printed_s < LOG_INTERVAL_S or self.done <= 0:
                return
            self.printed_s = now_s
            left = timedelta(seconds=round((now_s - self.started_s) * max(self.total / self.done - 1, 0)))
            line = f"{self.task}: {self.done:.0f} of {self.total:.0f} {self.unit}, {left} left"
            print(f"{line}, {note}" if note else line, file=sys.stderr, flush=True)
