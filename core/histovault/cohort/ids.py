"""Patient ids, slide names and TCGA barcodes: which ids are one patient, and which slides a name finds."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from histovault.cohort.columns import PATIENT_NAMES, bare
from histovault.errors import InputError, listing
from histovault.slides.sources import SLIDE_EXTENSIONS

if TYPE_CHECKING:
    import pandas as pd

_EXTENSION = re.compile(
    rf"(\.ome)?({'|'.join(map(re.escape, SLIDE_EXTENSIONS))}|\.(h5|hdf5|pt|pth|npy|npz|zarr))$", re.IGNORECASE
)
_BARCODE = re.compile(
    r"TCGA[-.]\w\w[-.][A-Z0-9]{4}(?![A-Z0-9])([-.]\d\d[A-Z]?(?![A-Z0-9])(-\d\d\w?-\w{3})?)?", re.I
)
PATIENT_LETTERS, SAMPLE_LETTERS, SLIDE_LETTERS = 12, 15, 23
_GAP = r"[\s_.,:/#'’-]+"
_GAPS, _GAPS_BETWEEN_DIGITS = re.compile(_GAP), re.compile(rf"(?<=\d){_GAP}(?=\d)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0*|,00?)?")
# Cyrillic and Greek letters whose capitals look like Latin ones.
_LOOKALIKES = str.maketrans("авекмнорстхαβεζηικμνορτυχ−", "abekmhopctxabezhikmnoptyx-")
MIN_DIGITS_TO_DOUBT = 4
MAX_CASES_PER_PATIENT = 20


def without_extension(name: str) -> str:
    """A name without the extension of a slide or of a feature file."""
    return _EXTENSION.sub("", name)


def slide_stem(name: str) -> str:
    """A slide's name without its folders and its format's extension."""
    return without_extension(name.replace("\\", "/").rstrip("/").rpartition("/")[2]) or name


def barcode(name: str) -> str | None:
    """The TCGA patient, sample or slide barcode that a name starts with. R writes its dashes as dots."""
    match = _BARCODE.match(name)
    return match and match[0].upper().replace(".", "-")


def patient_id(name: str) -> str:
    """The patient of a TCGA barcode, and any other id as it is."""
    return (barcode(name) or "")[:PATIENT_LETTERS] or name


def patient_key(name: str) -> str:
    """What two ids have in common if they are one patient's. Compare ids by this, and show them as they are.

    Case, Unicode forms, invisible characters, separators and the `.0` of a whole number do not count.
    Leading zeros do, and so does the place of a gap between digits: `1-11` is not `11-1`.
    """
    text = name
    if not (text.isascii() and text.isprintable()):
        text = "".join(map(_plain, unicodedata.normalize("NFKC", text).casefold())).translate(_LOOKALIKES)
    text = patient_id(text.strip()).lower()
    if number := _WHOLE_NUMBER.fullmatch(text):
        return number[1]
    return "-".join([_GAPS.sub("", part) for part in _GAPS_BETWEEN_DIGITS.split(text)]) or name


def _plain(character: str) -> str:
    kind = unicodedata.category(character)
    if kind == "Cf" or (kind == "Cc" and not character.isspace()) or "\ufe00" <= character <= "\ufe0f":
        return ""
    return "-" if kind == "Pd" else str(unicodedata.decimal(character, character))


def respellings(names: Iterable[str], fixed: Collection[str], source: str) -> dict[str, str]:
    """For each id that spells another's patient, that other id. The `fixed` ids stay as they are."""
    keys = {name: patient_key(name) for name in dict.fromkeys(names)}
    chosen, others = {key: name for name, key in keys.items()}, {}
    if len(chosen) < len(keys):
        ranked = sorted(keys, key=lambda name: (name not in fixed, not name.isascii(), name))
        chosen = {keys[name]: name for name in reversed(ranked)}
        others = {
            name: first for name in ranked if (first := chosen[keys[name]]) != name and name not in fixed
        }
    # Short ids such as 1-1 and 11 meet by chance, and S19-1234 and S191234 hardly do.
    doubtful = [
        f"'{name}' and '{twin}'"
        for key, name in chosen.items()
        if "-" in key[1:] and (twin := chosen.get(key.replace("-", "")))
        if sum(map(str.isdecimal, key)) >= MIN_DIGITS_TO_DOUBT and not (name in fixed and twin in fixed)
    ]
    if doubtful:
        raise InputError(
            f"In {source}, these ids may be one patient or two: {listing(doubtful, 5)}. "
            "Write one patient's ids alike, and let two patients' ids differ in a letter or digit."
        )
    return others


def grouping_column(cells: pd.DataFrame, patients: pd.Series) -> pd.Series | None:
    """A column of patient ids in which several of these `patients` are one, as cases share a number."""
    for name in (name for name in cells if bare(name) in PATIENT_NAMES):
        known = cells[name].notna() & patients.notna()
        groups, count = cells[name][known], patients[known].nunique()
        # A `subject` or `donor` of a few values is a label.
        is_ids = max(count / MAX_CASES_PER_PATIENT, 5) < groups.nunique() < count
        if is_ids and groups.groupby(patients[known]).nunique().max() == 1:
            return cells[name]
    return None


def is_normal_tissue(name: str) -> bool:
    """Whether a TCGA barcode has one of the sample types 10 to 19."""
    return (barcode(name) or "")[PATIENT_LETTERS : SAMPLE_LETTERS - 1] == "-1"


class SlideIndex:
    """Finds slides by the names that tables give them."""

    def __init__(self, slides: Iterable[str]) -> None:
        self.slides = set(slides)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_patient: dict[str, list[str]] = defaultdict(list)
        for slide in sorted(self.slides):
            self._by_stem[slide_stem(slide).casefold()].append(slide)
            if code := barcode(slide):
                self._by_patient[code[:PATIENT_LETTERS]].append(slide)

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        slides = defaultdict(list)
        for slide in sorted(self.slides):
            if not barcode(slide):
                slides[patient_key(slide_stem(slide))].append(slide)
        return slides

    def named_after(self, patient: str) -> list[str]:
        """The slides that have a patient's or sample's id for their name, however it is spelt."""
        return self.find(patient) or self._by_key.get(patient_key(patient), [])

    def find(self, name: str) -> list[str]:
        """The slide of this name, or the slides of this TCGA patient, sample or slide barcode."""
        stem = slide_stem(name)
        for exact in (name, without_extension(name), stem):
            if exact in self.slides:
                return [exact]
        alike = self._by_stem.get(stem.casefold(), [])
        if len(alike) > 1:
            raise InputError(f"The slide '{name}' could be any of {listing(alike)}. Write its id exactly.")
        code = barcode(stem)
        if alike or not code:
            return alike
        own = self._by_patient.get(code[:PATIENT_LETTERS], [])
        if len(code) == PATIENT_LETTERS:
            # A patient's label describes the tumour.
            return [slide for slide in own if not is_normal_tissue(slide)]
        if len(stem) > len(code) >= SLIDE_LETTERS:
            # Two scans of one slide differ in what follows the barcode, so that must not be ignored.
            return [slide for slide in own if slide_stem(slide).upper() == code]
        return [slide for slide in own if (barcode(slide) or "").startswith(code)]
