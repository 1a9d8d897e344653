"""What the benchmarks share. Each `bench_*.py` has a `run(scratch)` that yields `Row`s."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

DATA = Path(os.environ.get("HISTOVAULT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
QUICK = "--quick" in sys.argv
"""Tiny inputs, to see that a benchmark runs. Its figures mean nothing."""


@dataclass(frozen=True)
class Row:
    """One measurement. `ratio` is above 1 where histovault is ahead."""

    work: str
    ours: str
    baseline: str = ""
    ratio: float | None = None

    def __str__(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:,.1f}×"
        return f"| {self.work} | {self.ours} | {self.baseline} | {ratio} |"


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of several runs."""
    times_s = []
    for _ in range(repeats):
        started_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def main(run: Callable[[Path], Iterable[Row]]) -> None:
    """Run one benchmark in a scratch folder and print its rows."""
    with tempfile.TemporaryDirectory(prefix="histovault-bench-") as scratch:
        for row in run(Path(scratch)):
            print(row, flush=True)
