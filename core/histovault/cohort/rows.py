"""Whose row is this? Finds a table's columns of ids, and the patient and slide of each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from histovault.cohort import columns
from histovault.cohort.cells import arrow_text
from histovault.cohort.cohort import Cohort
from histovault.cohort.ids import (
    SlideIndex,
    barcode,
    grouping_column,
    patient_id,
    patient_key,
    respellings,
    slide_stem,
)
from histovault.cohort.options import TableOptions
from histovault.cohort.tables import UNNAMED
from histovault.errors import InputError, listing

Ids = list[str | None]


@dataclass
class Rows:
    """One table, with its ids apart from its other cells. A list of ids is empty if it has no such column.

    `other_slides` has the further columns that may name the slides. The patients of a `Cohort` are `settled`.
    `groups` is another column of patient ids, in which several of `patients` are one.
    """

    sources: tuple[str, ...]
    cells: pd.DataFrame
    patients: Ids
    slides: Ids = field(default_factory=list)
    samples: Ids = field(default_factory=list)
    conflicts: Mapping[str, str] = field(default_factory=dict)
    other_slides: Mapping[str, Ids] = field(default_factory=dict)
    groups: pd.Series | None = None
    settled: bool = False
    lone_slides: bool = False

    @property
    def source(self) -> str:
        return " and ".join(self.sources)

    @property
    def has_ids(self) -> bool:
        return bool(self.patients or self.slides or self.samples)


def rows_of_table(table: pd.DataFrame, options: TableOptions) -> Rows:
    """Tell the ids from the other columns."""

    def chosen(name: str | None, usual: Sequence[str]) -> str | None:
        matches = columns.matching_columns(table.columns, name) if name else []
        candidates = (column for column in table.columns if column not in named)
        return matches[0] if matches else _usual(table, list(candidates), usual)

    named = [
        column
        for name in (options.patient_column, options.slide_column)
        for column in (columns.matching_columns(table.columns, name) if name else [])
    ]
    patient = chosen(options.patient_column, columns.PATIENT_NAMES)
    slide = chosen(options.slide_column, columns.SLIDE_NAMES)
    sample = chosen(None, columns.SAMPLE_NAMES)
    if not (patient or slide or sample):
        sample = _unnamed_ids(table)
    patients, slides, samples = (_ids(table, name) for name in (patient, slide, sample))
    cells = table.drop(columns=[name for name in {patient, slide, sample} if name])
    owners = [name and patient_id(name) for name in patients]
    groups = None if not patient or options.patient_column else grouping_column(cells, table[patient])
    # A bare `id` often counts rows, and would match numbered slides by chance.
    others = {
        name: _ids(table, name)
        for name in (table.columns if slide and not options.slide_column else ())
        if name not in (patient, slide) and columns.bare(name) != "id"
        if columns.bare(name) in columns.SLIDE_NAMES + columns.SAMPLE_NAMES
    }
    return Rows(
        (table.attrs["source"],),
        cells,
        owners,
        slides,
        samples or patients,
        other_slides=others,
        groups=groups,
    )


def rows_of_cohort(cohort: Cohort) -> Rows:
    """A cohort as a table again, with one row for each slide."""
    pairs = [(patient, slide) for patient, slides in cohort.slides.items() for slide in slides or [None]]
    patients: Ids = [patient for patient, _ in pairs]
    slides = [slide for _, slide in pairs] if any(cohort.slides.values()) else []
    return Rows(
        cohort.sources, cohort.table.loc[patients], patients, slides, conflicts=cohort.conflicts, settled=True
    )


def assign_patients(tables: Sequence[Rows]) -> list[str]:
    """Give a patient to each row that names only a slide or a sample. Returns notes."""
    if all(rows.patients and all(rows.patients) for rows in tables):
        return []
    owners: dict[str, str] = {}
    for rows in tables:
        for ids in (*rows.other_slides.values(), rows.samples, rows.slides):
            owners |= {name: owner for name, owner in zip(ids, rows.patients, strict=False) if name and owner}
    index = SlideIndex(owners)
    known = {patient_key(patient) for rows in tables for patient in rows.patients if patient}
    notes = []
    for rows in tables:
        stated, alone = bool(rows.patients), 0
        rows.patients = rows.patients or [None] * len(rows.cells)
        for at in [at for at, patient in enumerate(rows.patients) if not patient]:
            names = [name for ids in (rows.slides, rows.samples) if ids and (name := ids[at])]
            found = [owners[slide] for name in names for slide in index.find(name)]
            found += [name for name in names if known and patient_key(name) in known]
            found += [patient_id(code) for name in names if (code := barcode(slide_stem(name)))]
            if names and stated and not found:
                raise InputError(
                    f"Row {rows.cells.index[at]} of {rows.source} has '{names[0]}' and no patient. "
                    "Fill it in: a slide of an unknown patient could end up on both sides of a split."
                )
            if names:
                rows.patients[at] = found[0] if found else slide_stem(names[0]) if rows.slides else names[0]
                alone += not found
        rows.lone_slides = bool(alone)
        if alone and rows.slides:
            notes.append(
                f"No patient is named for {alone:,} slides of {rows.source}, so each counts as a patient. "
                "If some share one, name its column with --patient-column."
            )
        if nameless := [row for row, name in zip(rows.cells.index, rows.patients, strict=True) if not name]:
            notes.append(f"Rows of {rows.source} that name nobody are left out: {listing(nameless)}.")
    return notes


def merge_cases(tables: Sequence[Rows]) -> list[str]:
    """Where cases or accessions were taken for patients, give the ids that group them. Returns notes."""
    notes, fixed = [], {name for rows in tables if rows.settled for name in rows.patients}
    for source in tables:
        if source.groups is not None and fixed.isdisjoint(source.patients):
            pairs = zip(source.patients, arrow_text(source.groups).to_pylist(), strict=True)
            owners = {case: patient_id(owner) for case, owner in pairs if case and owner}
            for rows in tables:
                rows.patients = [name and owners.get(name, name) for name in rows.patients]
            source.cells = source.cells.drop(columns=source.groups.name)
            notes.append(
                f"The patients of {source.source} are taken from '{source.groups.name}', which groups its "
                "other ids. If that is wrong, name the column with --patient-column."
            )
    return notes


def merge_spellings(tables: Sequence[Rows], source: str) -> list[str]:
    """Give each patient one id, however the rows spell it. Returns notes."""
    # A stored model's scores are filed under its cohort's ids.
    fixed = {name for rows in tables if rows.settled for name in rows.patients if name}
    others = respellings((name for rows in tables for name in rows.patients if name), fixed, source)
    if not others:
        return []
    for rows in tables:
        rows.patients = [name and others.get(name, name) for name in rows.patients]
    pairs = listing((f"{first!r} = {name!r}" for name, first in others.items()), 5)
    return [f"Ids that differ only in spelling are taken for one patient: {pairs}."]


def _ids(table: pd.DataFrame, column: str | None) -> Ids:
    return arrow_text(table[column]).to_pylist() if column else []


def _usual(table: pd.DataFrame, candidates: list[str], names: Sequence[str]) -> str | None:
    while column := columns.usual_column(candidates, names):
        # A `case` of 0 and 1, or a `sample` or `path` of tumour and normal, is a label.
        may_be_label = names is not columns.PATIENT_NAMES or columns.bare(column) in ("case", "donor")
        is_label = may_be_label and table[column].nunique() <= min(5, len(table) // 4)
        if not is_label and table[column].notna().any():
            return column
        candidates.remove(column)
    return None


def _unnamed_ids(table: pd.DataFrame) -> str | None:
    """A column of TCGA barcodes, or a first column without a heading that does more than count rows."""
    for name, cell in table.iloc[0].items():
        if isinstance(cell, str) and barcode(slide_stem(cell)):
            return str(name)
    first = table.columns[0]
    if first != f"{UNNAMED}1":
        return None
    counts = (list(map(str, range(start, start + len(table)))) for start in (0, 1))
    return None if table[first].tolist() in counts else first
