"""Tables with one row, and so one vector, for each slide."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xxhash

from histovault.cohort import columns
from histovault.cohort.cells import arrow_text, as_numbers
from histovault.cohort.ids import slide_stem
from histovault.cohort.tables import UNNAMED, read_table
from histovault.errors import InputError, listing
from histovault_stores.foreign.parts import ForeignSlide, foreign_slide

logger = logging.getLogger(__name__)


def table_slides(path: Path) -> list[tuple[str, Callable[[], ForeignSlide]]]:
    """Each slide's id, and what gives its vector. A blank or a word in a vector fails that slide only."""
    table = read_table(path)
    usual = columns.SLIDE_NAMES + columns.SAMPLE_NAMES + columns.PATIENT_NAMES
    id_column = columns.usual_column(table.columns, usual) or table.columns[0]
    if columns.bare(id_column) not in usual and _is_measured(table[id_column]):
        raise InputError(f"{path} has no column of slide ids. Add one named 'slide'.")
    if len(nameless := table.index[table[id_column].isna()]):
        raise InputError(
            f"Rows {listing(nameless)} of {path} have no '{id_column}'. Fill it in, or remove them."
        )
    others = [name for name in table.columns if name != id_column]
    numbered = _numbered_family(others)
    names = numbered or sorted(
        name
        for name in others
        if columns.bare(name) not in usual and not name.startswith(UNNAMED) and _mostly_numbers(table[name])
    )
    if not names:
        raise InputError(f"{path} has no columns of numbers. Name a table with one vector in each row.")
    if not numbered:
        logger.warning(
            "The features of %s are the columns %s. No label may be among them.", path, listing(names)
        )
    if left_out := sorted(set(others) - set(names)):
        logger.warning("These columns of %s are not taken as features: %s.", path, listing(left_out))
    vectors = np.column_stack([_floats(table[name]) for name in names])
    # Named columns mean the same in two tables only if the names are the same.
    named = None if numbered else {"columns": xxhash.xxh3_64_hexdigest("\n".join(names).encode())}
    rows = {
        (slide_stem(slide), row.tobytes()): row for slide, row in zip(table[id_column], vectors, strict=True)
    }
    return [(slide, partial(_slide, row, named)) for (slide, _), row in rows.items()]


def _slide(vector: np.ndarray, preprocessing: dict[str, str] | None) -> ForeignSlide:
    return foreign_slide("table", vector).stating(preprocessing=preprocessing)


def _numbered_family(names: list[str]) -> list[str]:
    """Columns such as `f0`, `f1`, … in order, if most are named so. A label beside them stays out."""
    families = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(.*?)(\d{1,9})", name):
            families[match[1].casefold()].append((int(match[2]), name))
    largest = max(families.values(), key=len, default=[])
    return (
        [name for _, name in sorted(largest)] if len(largest) > 1 and 2 * len(largest) >= len(names) else []
    )


def _floats(cells: pd.Series) -> np.ndarray:
    values = as_numbers(arrow_text(cells))
    return pd.to_numeric(cells, errors="coerce").to_numpy(float) if values is None else values


def _mostly_numbers(cells: pd.Series) -> bool:
    return 2 * np.isfinite(_floats(cells)).sum() > cells.count()


def _is_measured(cells: pd.Series) -> bool:
    return _mostly_numbers(cells) and not str(cells.name).startswith(UNNAMED)
