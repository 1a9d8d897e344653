"""Progress and time left: a bar in a terminal, one changing line in a notebook, plain lines in a log."""

import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Protocol

LOG_INTERVAL_S = 15.0
NOTEBOOK_INTERVAL_S = 0.5


class Advance(Protocol):
    """Reports finished work. It may be called from any thread, and with fractions of a unit."""

    def __call__(self, done: float = 1, note: str = "") -> None: ...


@contextmanager
def progress(task: str, total: float, unit: str) -> Iterator[Advance]:
    """Show on stderr how far a task has come."""
    if sys.stderr.isatty():
        with _bar(task, total, unit) as advance:
            yield advance
    elif "ipykernel" in sys.modules:
        with _in_notebook(task, total, unit) as advance:
            yield advance
    else:
        yield _Lines(task, total, unit, LOG_INTERVAL_S, lambda line: print(line, file=sys.stderr, flush=True))


@contextmanager
def _in_notebook(task: str, total: float, unit: str) -> Iterator[Advance]:
    """Rich's bar shows nothing in a kernel without ipywidgets."""
    display, key = import_module("IPython.display").display, uuid.uuid4().hex

    def show(line: str, update: bool = True) -> None:
        display({"text/plain": line}, raw=True, display_id=key, update=update)

    lines = _Lines(task, total, unit, NOTEBOOK_INTERVAL_S, show)
    show(lines.count(), update=False)
    try:
        yield lines
    finally:
        show(lines.count())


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
    def __init__(
        self, task: str, total: float, unit: str, interval_s: float, show: Callable[[str], None]
    ) -> None:
        self.task, self.total, self.unit = task, total, unit
        self.interval_s, self.show = interval_s, show
        self.done = 0.0
        self.started_s = self.printed_s = time.monotonic()
        self.lock = threading.Lock()

    def __call__(self, done: float = 1, note: str = "") -> None:
        with self.lock:
            self.done += done
            now_s = time.monotonic()
            if now_s - self.printed_s < self.interval_s or self.done <= 0:
                return
            self.printed_s = now_s
            left = timedelta(seconds=round((now_s - self.started_s) * max(self.total / self.done - 1, 0)))
            line = f"{self.count()}, {left} left"
            self.show(f"{line}, {note}" if note else line)

    def count(self) -> str:
        # Rounded down, so that "14 of 14" means finished; the fractions may add up to a hair less.
        return f"{self.task}: {int(self.done + 1e-6)} of {self.total:.0f} {self.unit}"
