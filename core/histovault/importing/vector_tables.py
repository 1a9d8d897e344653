"""Tables with one row, and so one vector, for each slide; or for each tile of one slide."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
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

_FRACTION = re.compile(r"[-+]?\d*[.,]\d{3,}(e[-+]?\d+)?", re.IGNORECASE)
_ROW_NAMES = ("index", "row", "level0")
_TILE_NAMES = re.compile(r"(tile|patch)(id|name|index|path|file|filename)?")
_AXES = (("x", "y"), ("coordx", "coordy"), ("xcoord", "ycoord"), ("tilex", "tiley"))
logger = logging.getLogger(__name__)


def table_slides(path: Path) -> Sequence[tuple[str | None, Callable[[], ForeignSlide]]]:
    """Each slide's id, and what gives its vector. A blank or a word in a vector fails that slide only.

    A table without ids holds the tiles of one slide, whose id is `None`.
    """
    table = read_table(path)
    if numbers := [name for name in table.columns if _FRACTION.fullmatch(name)]:
        raise InputError(
            f"The first row of {path} holds numbers, such as {numbers[0]}. Add a header: slide, f0, f1, …"
        )
    usual = columns.SLIDE_NAMES + columns.SAMPLE_NAMES + columns.PATIENT_NAMES
    if (id_column := columns.usual_column(table.columns, usual)) is None:
        table = _without_row_numbers(table, path)
        id_column = table.columns[0]
        if _is_measured(table[id_column]):
            return [(None, _tiles(table, path))]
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


def _without_row_numbers(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The table without a first column that only counts rows or names tiles, and so holds no slide's id."""
    first, rest = table.iloc[:, 0], table.iloc[:, 1:]
    heading = columns.bare(first.name)
    if rest.empty:
        return table
    if _TILE_NAMES.fullmatch(heading):
        return rest
    is_index = heading in _ROW_NAMES or str(first.name).startswith(UNNAMED)
    if not is_index or not first.str.fullmatch(r"(0|[1-9]\d{0,8})(\.0)?").all():
        return table
    numbers = _floats(first)
    if not _is_measured(rest.iloc[:, 0]) or np.array_equal(numbers, np.arange(len(table))):
        return _without_row_numbers(rest, path)
    if numbers.min() <= 1 or numbers.max() < 2 * len(table):
        raise InputError(
            f"The first column of {path} may number its rows or name its slides. If each row is a slide, "
            "give that column the heading 'slide'. If each row is a tile of one slide, remove the column."
        )
    return table


def _tiles(table: pd.DataFrame, path: Path) -> Callable[[], ForeignSlide]:
    """Numbered columns, and perhaps coordinates. Any other column may be the ids, under an unusual name."""
    by_name = {columns.bare(name): name for name in table.columns}
    axes = next(([by_name[x], by_name[y]] for x, y in _AXES if x in by_name and y in by_name), [])
    others = [name for name in table.columns if name not in axes]
    if len(names := _numbered_family(others)) < len(others) or not names:
        raise InputError(
            f"{path} has no column of slide ids. Add one named 'slide'. If each row is a tile of one slide, "
            "keep only numbered columns (f0, f1, …), and x and y."
        )
    features = np.column_stack([_floats(table[name]) for name in names])
    coords = np.column_stack([_floats(table[name]) for name in axes]) if axes else None
    return partial(foreign_slide, "table", features, coords)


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
    if str(cells.name).startswith(UNNAMED):  # numbers without a heading may be ids, such as 1001 or 007.1
        return bool(cells.str.fullmatch(_FRACTION.pattern, case=False).mean() > 0.5)
    return _mostly_numbers(cells)
