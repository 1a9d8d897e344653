"""From a file to its header and its columns of raw text, past titles, comments and empty rows."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import logging
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from histovault.cohort.columns import ID_NAMES, bare
from histovault.errors import InputError, listing, unknown_name

MAX_TEXT_MB = 1_000
MAX_WORKBOOK_MB = 300
MAX_COLUMNS = 50_000
MAX_CELLS = 100_000_000
MAX_SHEET_ROWS = 1 << 20
HEAD_ROWS = 100
DELIMITERS = "\t;|,"

_DIGITS = re.compile(r"[\d.,-]+")

Row = list[str]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RawTable:
    """Cells as the file has them. `row_numbers` count from 1, as an editor does."""

    header: Row
    columns: list[pa.Array]
    row_numbers: np.ndarray
    delimiter: str = ""


def check_size(source: object, rows: int, columns: int) -> None:
    """Refuse a table that is past the stated limits."""
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns. The limits are {MAX_COLUMNS:,} columns and "
            f"{MAX_CELLS:,} cells. Keep only the rows and columns that you need."
        )


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file, which may be any error, into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path} is no readable {kind} ({cause}). Save it again, or as CSV.") from None


def read_delimited(path: Path) -> RawTable:
    """A CSV or TSV file, which may be compressed."""
    text = _text_of(path)
    heads = {
        mark: list(itertools.islice(_rows(path, text[: 1 << 23], mark), HEAD_ROWS)) for mark in DELIMITERS
    }
    delimiter = max(DELIMITERS, key=lambda mark: _fitness([row for row, _ in heads[mark]]))
    rows, ends = zip(*heads[delimiter], strict=True)
    at = _header_position(rows)
    header, body = rows[at], text[ends[at] :]
    if not _names_ids(header) and {len(row) for row in rows[at + 1 :] if any(row[-1:])} == {len(header) + 1}:
        header = ["", *header]  # R writes no heading over its row names
    check_size(path, max(body.count("\n"), body.count("\r")), len(header))
    if columns := _even_columns(body, len(header), delimiter):
        return RawTable(header, columns, at + 2 + np.arange(len(columns[0])), delimiter)
    uneven = [row for row, _ in _rows(path, body, delimiter, rows_before=at + 1)]
    return _from_rows(path, header, uneven, at + 2, delimiter)


def read_workbook(path: Path, sheet: str | None) -> RawTable:
    """A sheet of an Excel workbook. Default: the first that has a column of ids."""
    import openpyxl

    # openpyxl warns of styles and extensions, which hold no cells.
    with parsing(path, "workbook"), warnings.catch_warnings(action="ignore", category=UserWarning):
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_MB * 1e6:
                raise InputError(f"{path} unpacks to over {MAX_WORKBOOK_MB} MB, the limit. Save it as CSV.")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            rows, width = [], 0
            for row in _sheet_rows(_chosen_sheet(path, book, sheet)):
                rows.append(row)
                width = max(width, len(row))
                if row:
                    check_size(path, len(rows), width)
                if len(rows) > MAX_SHEET_ROWS:
                    raise ValueError(f"a sheet has over {MAX_SHEET_ROWS:,} rows")
    if not any(map(any, rows)):
        raise InputError(f"{path} is empty. Name a table that has a header and rows.")
    while not rows[-1]:
        rows.pop()
    at = _header_position(rows[:HEAD_ROWS])
    return _from_rows(path, rows[at] + [""] * (width - len(rows[at])), rows[at + 1 :], at + 2)


def _text_of(path: Path) -> str:
    too_large = InputError(
        f"{path} is over {MAX_TEXT_MB:,} MB, the limit. Keep only the columns that you need."
    )
    if path.stat().st_size > MAX_TEXT_MB * 1e6:
        raise too_large
    content = bytearray()
    try:
        with pa.input_stream(path) if path.is_file() else path.open("rb") as stream:
            # Into a buffer of ours, since Arrow never frees its own after a failed read.
            block = bytearray(1 << 20)
            while count := stream.readinto(block):
                content += block[:count]
                if len(content) > MAX_TEXT_MB * 1e6:
                    raise too_large
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error}). Save it again, or check its permissions."
        ) from None
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 text (line {line}). Save it as 'CSV UTF-8' or .xlsx."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or .xlsx.")
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Name a table that has a header and rows.")
    return text


def _rows(path: Path, text: str, delimiter: str, rows_before: int | None = None) -> Iterator[tuple[Row, int]]:
    """Each row, and where it ends. With `rows_before` the text is a whole body, whose quotes must close."""
    stream, count = io.StringIO(text, newline=""), 0
    try:
        for row in csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=bool(rows_before)):
            count += 1
            yield row, stream.tell()
    except csv.Error as error:
        if rows_before:
            raise InputError(
                f"Row {rows_before + count + 1} of {path} has a stray quotation mark ({error}). Remove it."
            ) from None
        yield [], len(text)


def _names_ids(row: Row) -> bool:
    return any(bare(cell) in ID_NAMES for cell in row)


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_comment(row: Row) -> bool:
    return bool(row) and row[0].lstrip().startswith("#")


def _fitness(rows: Sequence[Row]) -> tuple[bool, int]:
    """How well a delimiter splits: it lays bare a heading for ids, and gives many rows one width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return any(len(row) > 1 and _names_ids(row) for row in rows), max(widths.values(), default=0)


def _header_position(rows: Sequence[Row]) -> int:
    widest = max((_filled(row) for row in rows if not _is_comment(row)), default=0)
    full = [
        at for at, row in enumerate(rows) if 2 * _filled(row) >= widest and _filled(row) >= min(2, widest)
    ]
    plain = [at for at in full if not _is_comment(rows[at])]
    for at in plain:
        # `case` and `donor` are values too, so a later row must stand out to be the header.
        above = [_filled(rows[earlier]) for earlier in plain if earlier < at]
        apart = not above or max(above) < _filled(rows[at]) or not _filled(rows[at - 1])
        if _names_ids(rows[at]) and apart and not (above and any(map(_DIGITS.fullmatch, rows[at]))):
            return at
    if commented := [at for at in full if at not in plain and _names_ids(rows[at])]:
        return commented[-1]
    # A table of two columns may have no heading over its ids.
    start = plain[0] if plain else 0
    before = rows[start - 1] if start else []
    return start - 1 if widest == len(before) == 2 and not before[0] and before[1] else start


def _fitted(path: Path, row: Row, width: int, number: int) -> Row:
    if _filled(row[width:]):
        if _is_comment(row):
            return [""] * width
        raise InputError(
            f"Row {number} of {path} has {len(row)} cells, and the header {width}: {listing(row)}. "
            "Put quotation marks around values that hold the separator."
        )
    return row[:width] + [""] * (width - len(row))


def _from_rows(path: Path, header: Row, rows: Sequence[Row], first: int, delimiter: str = "") -> RawTable:
    fitted = [_fitted(path, row, len(header), number) for number, row in enumerate(rows, first)]
    columns = [pa.array([row[at] for row in fitted], pa.large_string()) for at in range(len(header))]
    return RawTable(header, columns, np.arange(first, first + len(rows)), delimiter)


def _even_columns(body: str, width: int, delimiter: str) -> list[pa.Array] | None:
    """The columns by Arrow's fast parser, or `None` where the rows are uneven or oddly quoted."""
    # Arrow would take all that follows an unclosed quote for one cell, and a quote after a space for text.
    if not width or body.count('"') % 2 or f'{delimiter} "' in body:
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 25),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]


def _chosen_sheet(path: Path, book: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise InputError(f"In {path}: {unknown_name('sheet', name, sheets)}")
        return sheets[name]
    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"] or list(sheets.values())
    heads = {sheet: list(itertools.islice(_sheet_rows(sheet), HEAD_ROWS)) for sheet in visible}
    used = [sheet for sheet in visible if any(map(any, heads[sheet]))] or visible
    named = [
        sheet for sheet in used if heads[sheet] and _names_ids(heads[sheet][_header_position(heads[sheet])])
    ]
    chosen = (named or used)[0]
    if len(used) > 1:
        logger.warning(
            "Reading the sheet '%s' of %s. Name another as %s#SHEET.", chosen.title, path, path.name
        )
    return chosen


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state them wrongly
    for cells in sheet.iter_rows():
        row = [_cell_text(cell) for cell in cells]
        while row and not row[-1]:
            row.pop()
        yield row


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # an id shown as 007
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)
