"""Working through slides in threads, and the table of what happened to each."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import pandas as pd

from histovault.hardware import core_count
from histovault.progress import progress

# More than the cores of a small machine, since a thread mostly waits for the disk to confirm a write.
DEFAULT_THREADS = min(8, 2 * core_count())
Item = TypeVar("Item")


class Outcome(NamedTuple):
    """What happened to one slide."""

    slide: str
    status: str
    tiles: int = 0
    reason: str | None = None


def outcomes_of(
    task: str, work: Callable[[Item], Outcome], items: Sequence[Item], threads: int | None
) -> list[Outcome]:
    """Do the work on every item, showing progress. An interruption lets only the running ones finish."""
    outcomes = []
    with (
        progress(task, len(items), "slides") as advance,
        ThreadPoolExecutor(threads or DEFAULT_THREADS) as pool,
    ):
        try:
            for outcome in pool.map(work, items):
                outcomes.append(outcome)
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
    return outcomes


def outcome_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """The columns `slide`, `status`, `tiles` and `reason`, sorted by slide."""
    return pd.DataFrame(sorted(outcomes), columns=Outcome._fields)
