"""From users' tables to a cohort: joined on the patient, with repeated rows merged."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from histovault.cohort import labels
from histovault.cohort.cells import TEXT, arrow_text, as_numbers, unified
from histovault.cohort.cohort import Cohort
from histovault.cohort.columns import ID_NAMES, bare, find_column, matching_columns, spelling
from histovault.cohort.ids import without_extension
from histovault.cohort.options import TableOptions
from histovault.cohort.rows import (
    Ids,
    Rows,
    assign_patients,
    merge_cases,
    merge_spellings,
    rows_of_cohort,
    rows_of_table,
)
from histovault.cohort.tables import UNNAMED, TableSource, read_table, text_frame
from histovault.errors import InputError, listing

CohortSource: TypeAlias = TableSource | Cohort
NAMED_CONFLICTS = 5
logger = logging.getLogger(__name__)


def load_cohort(
    tables: CohortSource | Sequence[CohortSource],
    options: TableOptions | None = None,
    average: Sequence[str] = (),
) -> Cohort:
    """Read one table, or join several on the patient. Nobody is dropped for being in only one of them.

    Args:
        tables: Files, DataFrames or cohorts.
        options: What the defaults cannot know about them.
        average: Columns of scores. A patient with several rows gets their mean.
    """
    options = options or TableOptions()
    parts = _read(list(tables) if isinstance(tables, list | tuple) else [tables], options)
    sources = tuple(dict.fromkeys(name for rows in parts for name in rows.sources))
    source = " and ".join(sources)
    has_ids = all(rows.has_ids for rows in parts)
    notes = (
        assign_patients(parts) + merge_cases(parts) + merge_spellings(parts, source)
        if has_ids
        else _number_rows(parts)
    )
    notes += _unmatched(parts)
    patients = pd.Index(
        sorted({name for rows in parts for name in rows.patients if name}), TEXT, name="patient"
    )

    columns, conflicts, disputed = {}, {}, list[str]()
    for name, pieces in _pieces(parts, patients).items():
        cells = unified(pa.concat_arrays([cells for cells, _ in pieces]), options.missing)
        owners = np.concatenate([owners for _, owners in pieces])
        is_score = any(spelling(name) == spelling(score) for score in average)
        merge = _averaged if is_score else _agreed
        columns[name], conflict = merge(name, cells, owners, patients)
        # Each row is expected to have its own number and file name.
        if conflict and bare(name) not in ID_NAMES and not name.startswith(UNNAMED):
            disputed.append(f"'{name}' ({conflict})" if len(disputed) < 2 else f"'{name}'")
        earlier = [rows.conflicts[name] for rows in parts if name in rows.conflicts]
        if (conflict or earlier) and not options.skip_conflicts:
            conflicts[name] = conflict or earlier[0]
    if disputed:
        notes.append(f"Rows of one patient disagree, so the value is not known, in {listing(disputed)}.")
    for note in notes:
        logger.warning("%s", note)
    slides = _grouped([(rows.patients, rows.slides) for rows in parts])
    _check_owners(slides, source)
    samples = _grouped([(rows.patients, rows.samples) for rows in parts])
    return Cohort(
        text_frame(columns, patients, sources),
        {patient: slides.get(patient, ()) for patient in patients.tolist()},
        {patient: names for patient, names in samples.items() if names != (patient,) and not slides},
        conflicts,
        tuple(notes),
        has_ids,
        {
            name: _grouped([(rows.patients, rows.other_slides.get(name, [])) for rows in parts])
            for name in dict.fromkeys(name for rows in parts for name in rows.other_slides)
        },
        any(rows.lone_slides for rows in parts),
    )


def _read(sources: Sequence[CohortSource], options: TableOptions) -> list[Rows]:
    if not sources:
        raise InputError("No table was given. Name a CSV, TSV or xlsx file.")
    tables = [source if isinstance(source, Cohort) else read_table(source) for source in sources]
    frames = [table for table in tables if not isinstance(table, Cohort)]
    for name in filter(None, (options.patient_column, options.slide_column)):
        if frames and not any(matching_columns(frame.columns, name) for frame in frames):
            find_column(frames[0], name)
    return [rows_of_cohort(one) if isinstance(one, Cohort) else rows_of_table(one, options) for one in tables]


def _number_rows(parts: Sequence[Rows]) -> list[str]:
    rows = next(rows for rows in parts if not rows.has_ids)
    if len(parts) > 1:
        raise InputError(
            f"{rows.source} cannot be joined: it has no column of patients or slides under a usual name. "
            f"Name one of {listing(rows.cells.columns)} with --patient-column or --slide-column."
        )
    digits = len(str(rows.cells.index[-1]))
    rows.patients = [f"row {number:0{digits}}" for number in rows.cells.index]
    return [f"Each row of {rows.source} counts as a patient. If it has ids, name them with --patient-column."]


def _unmatched(parts: Sequence[Rows]) -> list[str]:
    """Notes on the patients that some of the tables lack."""
    everyone = [set(filter(None, rows.patients)) for rows in parts]
    notes = []
    for at, rows in enumerate(parts if len(parts) > 1 else ()):
        others = set().union(*everyone[:at], *everyone[at + 1 :])
        if not others & everyone[at]:
            raise InputError(
                f"{rows.source} shares no patient with the other tables. It has "
                f"{listing(sorted(everyone[at]), 3)}, and they have {listing(sorted(others), 3)}. "
                "Name the right column with --patient-column."
            )
        if lacking := sorted(others - everyone[at]):
            notes.append(f"{rows.source} lacks {len(lacking):,} of the patients: {listing(lacking, 5)}.")
    return notes


def _pieces(parts: Sequence[Rows], patients: pd.Index) -> dict[str, list[tuple[pa.Array, np.ndarray]]]:
    """Each column's cells in every table, with the position of the patient that each belongs to."""
    pieces: dict[str, list[tuple[pa.Array, np.ndarray]]] = defaultdict(list)
    for rows in parts:
        owners = patients.get_indexer(pd.Index(rows.patients, TEXT))
        earlier = {spelling(name): name for name in pieces}
        for name, cells in rows.cells.items():
            name = name if name in pieces else earlier.get(spelling(name), name)
            pieces[name].append((arrow_text(cells), owners))
    return pieces


def _agreed(name: str, cells: pa.Array, owners: np.ndarray, patients: pd.Index) -> tuple[pa.Array, str]:
    """Each patient's one value, and in words the patients who have several."""
    rows = np.flatnonzero(cells.is_valid().to_numpy(zero_copy_only=False) & (owners >= 0))
    chosen = np.full(len(patients), -1)
    chosen[owners[rows]] = rows
    others = rows[chosen[owners[rows]] != rows]
    first, second = cells.take(others), cells.take(chosen[owners[others]])
    differ = pc.not_equal(first, second).to_numpy(zero_copy_only=False)
    # 0.5 is 0.50, but site 05 is not site 5.
    if differ.any() and (numbers := as_numbers(cells)) is not None:
        decimal = pc.or_(pc.match_substring(first, "."), pc.match_substring(second, "."))
        differ = differ & ~(np.asarray(decimal) & (numbers[others] == numbers[chosen[owners[others]]]))
    disputed = np.unique(owners[others[differ]])
    chosen[disputed] = -1
    examples = [
        f"{patients[at]} has {listing(sorted(set(cells.take(rows[owners[rows] == at]).to_pylist())), 3)}"
        for at in disputed[:NAMED_CONFLICTS]
    ]
    if len(disputed) > NAMED_CONFLICTS:
        examples.append(f"and {len(disputed) - NAMED_CONFLICTS:,} more patients")
    return cells.take(pa.array(chosen, mask=chosen < 0)), "; ".join(examples)


def _averaged(name: str, cells: pa.Array, owners: np.ndarray, patients: pd.Index) -> tuple[pa.Array, str]:
    known = owners >= 0
    scores = labels.numbers(
        pd.Series(pd.array(cells.filter(known), TEXT), patients[owners[known]], name=name)
    )
    # Sorted, so that the last digit does not depend on the order of the rows.
    by_patient = pd.Series(scores.to_numpy(), owners[known]).sort_values().groupby(level=0)
    means = by_patient.mean().where(by_patient.min() != by_patient.max(), by_patient.min())
    if several := int((by_patient.min() < by_patient.max()).sum()):
        logger.info("%s patients have several values of '%s', and get their mean.", f"{several:,}", name)
    return arrow_text(means.reindex(range(len(patients)))), ""


def _grouped(pairs: Sequence[tuple[Ids, Ids]]) -> dict[str, tuple[str, ...]]:
    """Each patient's names. One that comes with and without its extension counts once."""
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for patients, ids in pairs:
        for patient, name in zip(patients, ids, strict=False):
            if patient and name:
                key = without_extension(name)
                names[patient][key] = min(name, names[patient].get(key, name))
    return {patient: tuple(sorted(own.values())) for patient, own in names.items()}


def _check_owners(slides: dict[str, tuple[str, ...]], source: str) -> None:
    owners: dict[str, str] = {}
    for patient, names in slides.items():
        for name in names:
            if owners.setdefault(name, patient) != patient:
                raise InputError(
                    f"In {source}, the slide '{name}' belongs to both '{owners[name]}' and '{patient}'. "
                    "Correct one of the rows."
                )
