"""What a cell's text means: not known, a number, or one of a few spellings of a class."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from histovault.cohort.columns import ID_NAMES, bare, spelling

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
MUTATED = "mutated"
MOST_CLASSES = 2_000

_REASONS = ("available", "applicable", "evaluated", "reported", "performed", "assessed", "done", "known")
_NO_ID = ("", "nan", "<na>", "n/a", "#n/a", "null", "--", "[unknown]", *(f"[not {why}]" for why in _REASONS))
_NO_VALUE = (
    *_NO_ID,
    *(f"not {why}" for why in (*_REASONS, "tested", "profiled", "specified", "recorded")),
    *("n.a.", "n.a", "n.d.", "n/d", "nat", "\\n", "?", ".", "---", "—", "unknown", "unk", "missing"),
    *(
        "[discrepancy]",
        "[pending]",
        "[completed]",
        "#value!",
        "#div/0!",
        "#ref!",
        "#num!",
        "#name?",
        "#null!",
    ),
)
_PLACE = re.compile(
    r"(\b|source)(site|cent(er|re)|hospital|institution|clinic|tss|lab|country|region)(id|code|\b)"
)
_NUMBER_LIKE = r"^[+−–-]?[\p{Nd}.,\x{FF0E}][\p{Nd}.,\x{FF0E} '’]*([eE][+-]?\d+)? ?%?$"
_DECIMAL_COMMA = r"^[+-]?(\d*|[1-9]\d{0,2}([. '’]\d{3})+)(,\d+)?([eE][+-]?\d+)? ?%?$"
_DECIMAL_POINT = r"^[+-]?(\d*|[1-9]\d{0,2}([, '’]\d{3})+)(\.\d+)?([eE][+-]?\d+)? ?%?$"
_PROTEIN_CHANGE = re.compile(r"(p\.)?\(?([A-Z*]|[A-Z][a-z]{2})-?\d+\S+|\S+-\S+ [Ff]usion|MUTATED")
_WILD_TYPE = ("wt", "wildtype")


def all_match(cells: pa.Array, pattern: str) -> bool:
    """Whether every cell that is present matches. Most columns are told by their first few."""
    parts = (cells[:32], cells)
    return all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in parts)


def as_numbers(cells: pa.Array) -> np.ndarray | None:
    """The cells as floats, with NaN for missing ones. `None` if any is not a finite number."""
    try:
        pc.cast(cells[:32], pa.float64())  # failing on a whole column is slow
        numbers = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        return None
    return (
        numbers.to_numpy(zero_copy_only=False) if pc.all(pc.is_finite(numbers), min_count=0).as_py() else None
    )


def arrow_text(column: pd.Series) -> pa.Array:
    """Any column as text, with floats in the shortest form that reads back exactly."""
    if column.dtype.kind in "fiu":
        cells = pc.cast(pa.array(column, from_pandas=True), pa.large_string())
    else:
        cells = pa.array(column.astype(TEXT), pa.large_string(), from_pandas=True)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def decimal_mark(columns: Sequence[pa.Array], delimiter: str) -> str:
    """The comma or the point, if a table's first numbers show one. Else a hint: `;` or nothing."""
    if not (delimiter and columns):
        return ""  # no locale wrote out the numbers of a workbook or a DataFrame
    cells = pa.concat_arrays([cells[:200] for cells in columns[:2000]])
    comma, point = (pc.match_substring_regex(cells, style) for style in (_DECIMAL_COMMA, _DECIMAL_POINT))
    marks = [
        mark
        for mark, only in ((",", pc.and_not(comma, point)), (".", pc.and_not(point, comma)))
        if only.true_count
    ]
    return marks[0] if len(marks) == 1 else ";" if delimiter == ";" else ""


def cleaned(name: str, cells: pa.Array, mark: str) -> pa.Array:
    """A column with its cells trimmed, missing values null, and numbers written with a decimal point."""
    cells = _without(cells, [""])
    if mark != "," and as_numbers(cells) is not None:
        return cells
    encoded = cells.dictionary_encode()
    values = pc.replace_substring_regex(
        encoded.dictionary, r"^[\s\p{Z}\x{FEFF}\x{200B}]+|[\s\p{Z}\x{200B}]+$", ""
    )
    # The two ways of keeping text as text in a spreadsheet.
    values = pc.replace_substring_regex(values, r"""^'([=+\-@].*)$|^="(.*)"$""", r"\1\2")
    if bare(name) in ID_NAMES or not name:
        return _without(values, _NO_ID).take(encoded.indices)
    values = _without(pc.replace_substring_regex(values, r"[\s\p{Z}]+", " "), _NO_VALUE)
    # NA is a TCGA site and Namibia's code. A dash is a class where there is a plus.
    ambiguous = [] if _PLACE.search(spelling(name)) else ["na"]
    if not pc.any(pc.starts_with(values, "+")).as_py():
        ambiguous += ["-", "–"]
    return _with_decimal_points(_without(values, ambiguous), mark).take(encoded.indices)


def unified(cells: pa.Array, missing: Collection[str]) -> pa.Array:
    """A column with one spelling for each class: `1` for `1.0`, and the commonest of `Yes` and `yes`."""
    if as_numbers(cells) is not None and pc.count_distinct(cells[: 4 * MOST_CLASSES]).as_py() > MOST_CLASSES:
        return _without(cells, missing)
    encoded = cells.dictionary_encode()
    values = pc.replace_substring_regex(_without(encoded.dictionary, missing), r"^([+-]?\d+)\.0*$", r"\1")
    values = _without(values, missing)
    if as_numbers(values) is None:
        texts = values.to_pylist()
        counts = np.bincount(encoded.indices.drop_null(), minlength=len(texts)).tolist()
        ranked = sorted((-count, text) for count, text in zip(counts, texts, strict=True) if text)
        commonest = {_folded(text): text for _, text in reversed(ranked)}
        commonest |= _mutation_classes(commonest)
        values = pa.array([text and commonest[_folded(text)] for text in texts], pa.large_string())
    return values.take(encoded.indices)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def _mutation_classes(spellings: dict[str, str | None]) -> dict[str, str | None]:
    """cBioPortal writes `WT`, a protein change, or `NP` and `NS` where the gene was not sequenced."""
    untested = [key for key in spellings if key in ("np", "ns")]
    changes = {key: text for key, text in spellings.items() if key not in untested}
    wild = [changes.pop(key) for key in list(changes) if bare(key) in _WILD_TYPE]
    if not wild or 2 * sum(bool(_PROTEIN_CHANGE.match(text or "")) for text in changes.values()) <= len(
        changes
    ):
        return {}
    # A change has a position, or names a fusion. `Equivocal` does neither, and stays to be asked about.
    mutated = [key for key in changes if re.search(r"\d|fusion|mutated", key)]
    return dict.fromkeys(mutated, MUTATED) | dict.fromkeys(untested)


def _without(cells: pa.Array, values: Collection[str]) -> pa.Array:
    if not values:
        return cells
    unwanted = pa.array([value.strip().lower() for value in values], cells.type)
    found = pc.equal(cells, "") if list(values) == [""] else pc.is_in(pc.utf8_lower(cells), unwanted)
    return pc.if_else(found, None, cells) if pc.any(found).as_py() else cells


def _with_decimal_points(values: pa.Array, mark: str) -> pa.Array:
    """A column of numbers in the plain form, whatever their style. Any other column as it is."""
    if not all_match(values, _NUMBER_LIKE):
        return values
    numbers = pc.replace_substring_regex(pc.utf8_normalize(values, "NFKC"), "^[−–]", "-")
    with_commas = numbers.filter(pc.match_substring(numbers, ","))
    by_comma, by_point = all_match(numbers, _DECIMAL_COMMA), all_match(numbers, _DECIMAL_POINT)
    if by_comma and by_point:
        # 1,234 and 1.234 are read as the table's other numbers are. Without any, 1,234 stays text.
        by_comma = mark == "," or (mark == ";" and len(with_commas) > 0)
        by_point = mark == "." or not len(with_commas)
    if by_comma:
        return pc.replace_substring(pc.replace_substring_regex(numbers, "[. '’]", ""), ",", ".")
    if by_point:
        return pc.replace_substring_regex(numbers, "[, '’]", "")
    # Some cells were typed with a comma, and some with a point.
    pointed = pc.replace_substring(numbers, ",", ".")
    thousands = pc.any(pc.match_substring_regex(with_commas, _DECIMAL_POINT)).as_py()
    return pointed if not thousands and all_match(pointed, NUMBER) else values
