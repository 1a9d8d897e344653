"""Patients, what is known about each, and their slides."""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import xxhash

from histovault.cohort.cells import TEXT, arrow_text
from histovault.cohort.columns import ID_NAMES, SLIDE_NAMES, bare, find_column, matching_columns
from histovault.cohort.ids import SlideIndex, barcode, grouping_column, patient_key
from histovault.cohort.tables import text_frame
from histovault.errors import InputError, listing

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Cohort:
    """One row for each patient.

    Attributes:
        table: Text cells, indexed by patient id. A cell is NaN if it is not known, or if rows disagree on it.
        slides: Each patient's slides, as the tables name them or, after `match`, as the feature set does.
        samples: For patients without slides, the names by which `match` looks for some.
        conflicts: For each column on which rows disagree, the first few patients and their values, in words.
        notes: What was merged, left out or not matched on the way.
        has_ids: False if the table names nobody, so that its rows stand for patients.
        other_slides: By column, other names of each patient's slides, for `match` to try if `slides` fail.
        lone_slides: Whether slides or samples count as patients, only because no table names their patients.
    """

    table: pd.DataFrame
    slides: Mapping[str, tuple[str, ...]]
    samples: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    conflicts: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    has_ids: bool = True
    other_slides: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    lone_slides: bool = False

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        slides = sum(map(len, self.slides.values()))
        return f"Cohort({len(self):,} patients, {slides:,} slides; columns {listing(self.table.columns)})"

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=10, max_cols=20, show_dimensions=True, na_rep="")

    @property
    def source(self) -> str:
        """The tables that it was read from, for messages."""
        return self.table.attrs.get("source", "the cohort")

    @property
    def sources(self) -> tuple[str, ...]:
        """The path of each of those tables."""
        return self.table.attrs.get("sources", (self.source,))

    @cached_property
    def splits_patients(self) -> bool:
        """Whether one patient stands in it under two ids: two spellings, or two cases with one number."""
        ids = self.table.index
        return (
            len(set(map(patient_key, ids))) < len(ids)
            or grouping_column(self.table, ids.to_series()) is not None
        )

    def column(self, name: str) -> pd.Series:
        """The column that a user named. It is refused if a patient's rows disagree on it."""
        if bare(name) in ID_NAMES and not matching_columns(self.table.columns, name):
            raise InputError(
                f"'{name}' stands for ids, which cannot be a label, fold or variable; a patient's slides "
                f"stay together in any case. Choose from the other columns of {self.source}: "
                f"{listing(self.table.columns, 20)}."
            )
        name = find_column(self.table, name)
        if name in self.conflicts:
            raise InputError(
                f"In {self.source}, rows of one patient disagree on '{name}': {self.conflicts[name]}. "
                "Correct them, or take these values as not known with --skip-conflicts."
            )
        return self.table[name]

    def subset(self, patients: Iterable[str]) -> Cohort:
        """These patients only, in this order."""
        table = self.table.loc[list(patients)]
        return replace(self, table=table, slides={patient: self.slides[patient] for patient in table.index})

    def match(self, stored_slides: Iterable[str]) -> Cohort:
        """The same patients, with those of their slides that a feature set holds, under the set's ids."""
        if not self.has_ids:
            raise InputError(
                f"{self.source} has no column of slides or patients under a usual name. Name one of "
                f"{listing(self.table.columns)} with --slide-column or --patient-column."
            )
        index, owners, absent = SlideIndex(stored_slides), dict[str, str](), []
        # Where the table lists slides, a patient without any was meant to have none.
        lists_slides = any(self.slides.values())
        for patient, slides in self.slides.items():
            if lists_slides:
                found = {name: index.find(name) for name in slides}
            else:
                # A sample barcode is narrower than its patient's, and must not fall back to that.
                names = (*self.samples.get(patient, ()), *([] if barcode(patient) else [patient])) or (
                    patient,
                )
                found = {patient: [slide for name in names for slide in index.named_after(name)]}
            absent += [name for name, stored in found.items() if not stored]
            for slide in itertools.chain(*found.values()):
                if owners.setdefault(slide, patient) != patient:
                    raise InputError(
                        f"In {self.source}, the slide '{slide}' belongs to both '{owners[slide]}' and "
                        f"'{patient}'. Correct one of the rows."
                    )
        if not owners and (by_other_column := self._by_other_column(index)):
            return by_other_column.match(index.slides)
        if not owners:
            raise InputError(
                f"Nothing in {self.source} matches a slide of the feature set. The table has "
                f"{listing(absent, 3)}, and the set {listing(sorted(index.slides), 3) or 'no slides'}. "
                "Name the column of slides with --slide-column, or add a table of patients and their slides."
            )
        matched: dict[str, tuple[str, ...]] = dict.fromkeys(self.slides, ())
        for slide in sorted(owners):
            matched[owners[slide]] += (slide,)
        notes = []
        if absent:
            what = "slides" if lists_slides else "patients"
            notes.append(
                f"{len(absent):,} {what} in {self.source} match no stored slide: {listing(absent, 5)}."
            )
        if unused := sorted(index.slides - owners.keys()):
            notes.append(
                f"{len(unused):,} stored slides match no row of {self.source}: {listing(unused, 3)}."
            )
        for note in notes:
            logger.warning("%s", note)
        return replace(self, slides=matched, notes=(*self.notes, *notes), other_slides={})

    def _by_other_column(self, index: SlideIndex) -> Cohort | None:
        """The cohort with its slides named by the column that finds the most of them, if any finds some."""
        names = {
            column: {patient: own.get(patient, ()) for patient in self.slides}
            for column, own in self.other_slides.items()
        }
        found = {
            column: [slide for name in itertools.chain(*own.values()) for slide in index.find(name)]
            for column, own in names.items()
        }
        # A sample's barcode finds more slides than the files that the table lists.
        usable = [column for column in found if found[column]]
        usable = [column for column in usable if bare(column) in SLIDE_NAMES] or usable
        if not usable:
            return None
        column = max(usable, key=lambda column: len(set(found[column])))
        note = f"The slides of {self.source} are found by the column '{column}'."
        logger.info("%s", note)
        return replace(self, slides=names[column], notes=(*self.notes, note), other_slides={})

    @property
    def digest(self) -> str:
        """A hash of the patients, their cells and their slides, whatever the order of rows and columns."""
        table = self.table.sort_index()
        digest = xxhash.xxh3_128(
            json.dumps([[name, sorted(self.slides[name])] for name in table.index]).encode()
        )
        for name in sorted(table.columns):
            digest.update(json.dumps([name, arrow_text(table[name]).to_pylist()]).encode())
        return digest.hexdigest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything as one JSON document."""
        columns = {name: arrow_text(cells).to_pylist() for name, cells in self.table.items()}
        table = {
            "source": self.source,
            "sources": self.sources,
            "patients": self.table.index.tolist(),
            "columns": columns,
        }
        own = {one.name: getattr(self, one.name) for one in fields(self)}
        Path(path).write_text(json.dumps({**own, "table": table}), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Cohort:
        """The cohort that `save` wrote."""
        saved = json.loads(Path(path).read_text(encoding="utf-8"))
        columns = {
            name: pa.array(cells, pa.large_string()) for name, cells in saved["table"]["columns"].items()
        }
        patients = pd.Index(saved["table"]["patients"], TEXT, name="patient")
        return cls(
            text_frame(columns, patients, saved["table"].get("sources", [saved["table"]["source"]])),
            {patient: tuple(slides) for patient, slides in saved["slides"].items()},
            {patient: tuple(samples) for patient, samples in saved["samples"].items()},
            saved["conflicts"],
            tuple(saved["notes"]),
            saved["has_ids"],
            {
                column: {patient: tuple(names) for patient, names in own.items()}
                for column, own in saved.get("other_slides", {}).items()
            },
            # Release 0.1 kept this only in a note.
            saved.get("lone_slides", any(note.startswith("No patient is named") for note in saved["notes"])),
        )
