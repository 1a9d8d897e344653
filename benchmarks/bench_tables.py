"""Long and wide tables to a cohort, against pandas doing only the reading and the grouping."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from harness import QUICK, Row, best_seconds, main
from histovault.cohort.loading import load_cohort

SHAPES = [(300, 12)] if QUICK else [(200_000, 20), (10_000, 500)]


def cohort_table(rows: int, columns: int) -> pd.DataFrame:
    """Two slides a patient, and columns of words, of 0 and 1, and of scores."""
    rng, patients = np.random.default_rng(0), np.arange(rows) // 2
    kinds = (
        lambda: rng.choice(["Positive", "Negative", "[Not Available]"], rows),
        lambda: rng.integers(0, 2, rows),
        lambda: rng.random(rows),
    )
    cells = {f"c{number}": kinds[number % 3]()[patients] for number in range(columns)}
    return pd.DataFrame(
        {"slide": [f"S{n}.svs" for n in range(rows)], "patient": [f"P{n}" for n in patients], **cells}
    )


def with_pandas(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str).groupby("patient").first()


def run(scratch: Path) -> Iterator[Row]:
    for rows, columns in SHAPES:
        path = scratch / "cohort.csv"
        cohort_table(rows, columns).to_csv(path, index=False)
        ours_s, pandas_s = (best_seconds(partial(load, path), 2) for load in (load_cohort, with_pandas))
        yield Row(
            f"A cohort from {rows:,} rows × {columns} columns",
            f"{ours_s:.2f} s",
            f"pandas, unchecked: {pandas_s:.2f} s",
            pandas_s / ours_s,
        )


if __name__ == "__main__":
    main(run)
