"""Finding a column by a name that was typed, or by the names that such columns usually have."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from histovault.errors import InputError, listing, unknown_name

if TYPE_CHECKING:
    import pandas as pd


def _named(things: str, endings: str) -> tuple[str, ...]:
    return tuple(thing + ending for thing in things.split() for ending in endings.split(","))


_ID_ENDINGS = "id,,barcode,identifier,ids,number,no,nr,code,name"
# In order of preference. GDC's `case_id` is a UUID, and its `submitter_id` the barcode.
PATIENT_NAMES = (
    "bcrpatientbarcode",
    *_named("patient", _ID_ENDINGS),
    "casesubmitterid",
    "casessubmitterid",
    "submitterid",
    *_named("case subject participant donor", _ID_ENDINGS),
    "patients",
    "patid",
    "ptid",
    "pid",
    "mrn",
)
SLIDE_NAMES = (
    *_named("slide", _ID_ENDINGS),
    "slidesubmitterid",
    "slides",
    *_named("slide wsi image svs", "filename,file,path"),
    *_named("wsi image file", "id,name,"),
    "filepath",
    "path",
)
SAMPLE_NAMES = (*_named("sample specimen", _ID_ENDINGS), "tumorsamplebarcode", "barcode", "id")
ID_NAMES = frozenset(PATIENT_NAMES + SLIDE_NAMES + SAMPLE_NAMES)


def bare(name: object) -> str:
    """A name's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def usual_column(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """The column that has the earliest of these usual names."""
    by_name = {bare(column): column for column in reversed(list(columns))}
    return next((by_name[name] for name in names if name in by_name), None)


def spelling(name: object) -> str:
    """What is left of a name when case, and the kind and number of gaps, do not count."""
    return re.sub(r"[\s_]+", " ", str(name).casefold()).strip()


def matching_columns(columns: Iterable[str], name: str) -> list[str]:
    """The column of exactly this name, or else all that differ from it in case and spaces only."""
    names, wanted = list(columns), spelling(name)
    return [name] if name in names else [column for column in names if spelling(column) == wanted]


def find_column(table: pd.DataFrame, name: str) -> str:
    """The column that a user means by a name."""
    if name in table.columns:
        return name
    matches = matching_columns(table.columns, name)
    if len(matches) > 1:
        raise InputError(
            f"'{name}' could be any of the columns {listing(matches)}. Write it as the table does."
        )
    if not matches:
        source = table.attrs.get("source", "the table")
        raise InputError(f"In {source}: {unknown_name('column', name, table.columns)}")
    return matches[0]
