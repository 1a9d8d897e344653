"""The one reader of users' tables, and a writer whose text stays text."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from histovault.cohort.cells import NUMBER, TEXT, arrow_text, cleaned, decimal_mark
from histovault.cohort.columns import ID_NAMES, bare
from histovault.cohort.layout import RawTable, check_size, parsing, read_delimited, read_workbook
from histovault.errors import InputError

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame
WORKBOOKS = (".xlsx", ".xlsm")
UNNAMED = "column "
_SUMMARY = r"(?i)^(grand |sub)?(totals?|sum|mean|average|median)\s*:?$"
logger = logging.getLogger(__name__)


def read_table(source: TableSource) -> pd.DataFrame:
    """Read a table as people save it.

    Args:
        source: A CSV, TSV, Parquet or xlsx file (`book.xlsx#Sheet2` names a sheet), or a DataFrame.

    Returns:
        Cells as trimmed text, with NaN where the value is not known. The index is the row's number in the
        file, and `attrs["source"]` names the table for messages.
    """
    name = "the table" if isinstance(source, pd.DataFrame) else os.fspath(source)
    raw = _from_frame(source) if isinstance(source, pd.DataFrame) else _from_file(name)
    header = [" ".join(cell.replace("\ufeff", "").split()) for cell in raw.header]
    if header and header[0].startswith("#") and bare(header[0]) in ID_NAMES:
        header[0] = header[0].lstrip("# ")
    # What pandas writes over an index, and what `write_table` puts before a formula.
    header = [re.sub(r"^Unnamed: \d+$|^'(?=[=+\-@])", "", heading) for heading in header]
    data, mark = pa.array(_data_rows(raw, name)), decimal_mark(raw.columns, raw.delimiter)
    columns: dict[str, pa.Array] = {}
    for position, (heading, cells) in enumerate(zip(header, raw.columns, strict=True), 1):
        cells = cleaned(heading, cells.filter(data) if data.false_count else cells, mark)
        if heading in columns and not cells.equals(columns[heading]):
            raise InputError(f"{name} has two different columns named '{heading}'. Rename or remove one.")
        if heading or cells.null_count < len(cells):
            columns[heading or f"{UNNAMED}{position}"] = cells
    if not columns or not data.true_count:
        raise InputError(f"{name} has no rows under its header. Name a table that has some.")
    rows = pd.Index(raw.row_numbers[data.to_numpy(zero_copy_only=False)], name="row")
    return text_frame(columns, rows, [name])


def text_frame(columns: dict[str, pa.Array], index: pd.Index, sources: Sequence[str]) -> pd.DataFrame:
    """A DataFrame of text that knows where it came from."""
    table = pd.DataFrame({name: pd.array(cells, TEXT) for name, cells in columns.items()}, index, copy=False)
    table.attrs.update(source=" and ".join(sources), sources=tuple(sources))
    return table


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write the columns as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guarded(values: pd.Series) -> pd.Series:
        if values.dtype.kind in "biufmM":
            return values
        text = values.astype(TEXT)
        return text.mask(text.str.match(r"[=+\-@\t\r]") & ~text.str.match(NUMBER), "'" + text)

    safe = pd.DataFrame({at: guarded(values) for at, (_, values) in enumerate(table.items())})
    header = guarded(pd.Series(list(map(str, table.columns)), dtype=TEXT)).tolist()
    content = safe.to_csv(index=False, header=header, lineterminator="\r\n")
    # Excel reads UTF-8 only after a byte-order mark.
    Path(path).write_bytes(content.encode("utf-8" if content.isascii() else "utf-8-sig"))


def _from_file(name: str) -> RawTable:
    path, sheet = Path(name).expanduser(), None
    book, mark, rest = name.partition("#")
    if mark and not path.exists() and book.lower().endswith(WORKBOOKS):
        path, sheet = Path(book).expanduser(), rest
    if not path.exists() or path.is_dir():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The table {path} {problem}. Name a CSV, TSV or xlsx file.")
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        return read_workbook(path, sheet)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is in a format that is not read. Save it as .xlsx or 'CSV UTF-8'.")
    if suffix != ".parquet":
        return read_delimited(path)
    import pyarrow.parquet

    with parsing(path, "Parquet file"):
        shape = pyarrow.parquet.read_metadata(path)
        check_size(path, shape.num_rows, shape.num_columns)
        raw = _from_frame(pd.read_parquet(path))
        for cells in raw.columns:
            cells.validate(full=True)  # the reader does not check that text is UTF-8
        return raw


def _from_frame(frame: pd.DataFrame) -> RawTable:
    check_size("The table", *frame.shape)
    columns = [(str(name), values) for name, values in frame.items()]
    # An index of plain numbers only counts rows, and any other may hold the ids.
    for level, name in reversed(list(enumerate(frame.index.names))):
        values = pd.Series(frame.index.get_level_values(level))
        if name not in frame.columns and (values.dtype.kind not in "iu" or name not in (None, "row")):
            columns.insert(0, ("" if name is None else str(name), values))
    cells = [arrow_text(values) for _, values in columns]
    return RawTable([name for name, _ in columns], cells, np.arange(1, len(frame) + 1))


def _data_rows(raw: RawTable, source: str) -> np.ndarray:
    """Which rows are data: not empty, a comment, a repeated header, a total, or a note under the table."""
    if not raw.columns or not len(raw.row_numbers):
        return np.zeros(len(raw.row_numbers), bool)
    first = pc.utf8_trim(raw.columns[0].fill_null(""), " \t\ufeff\xa0")

    def matches(pattern: str) -> np.ndarray:
        return pc.match_substring_regex(first, pattern).to_numpy(zero_copy_only=False)

    filled = np.zeros(len(first), np.int32)
    for cells in raw.columns:
        filled += pc.binary_length(pc.ascii_trim_whitespace(cells)).fill_null(0).to_numpy() > 0
        if filled.min() > 1:
            break
    lone = (filled == 1) & (len(raw.columns) > 1)
    data = (filled > 0) & ~matches(r"^#\s|^##|^```") & ~(lone & matches("^#"))
    repeated = np.ones(len(first), bool)
    for heading, cells in zip(raw.header[:3], raw.columns, strict=False):
        same = pc.equal(pc.utf8_trim(cells.fill_null(""), " \ufeff"), heading.strip())
        repeated &= same.to_numpy(zero_copy_only=False)
    data &= ~repeated
    # GDC's biotab files have a second header, and then a row of element ids.
    for last_heading in np.flatnonzero(matches("^CDE_ID:")[:3]):
        data[: last_heading + 1] = False
    sentence = matches(r"\S\s+\S+\s+\S|: ") & ~matches(r"\.[a-zA-Z]\w{1,6}$")
    body = np.flatnonzero(data & ~(lone & sentence) & ~matches(_SUMMARY))
    if len(body) and data[body[-1] + 1 :].any():
        logger.warning(
            "What follows row %d of %s is taken for notes or totals.", raw.row_numbers[body[-1]], source
        )
        data[body[-1] + 1 :] = False
    return data
