"""Slide names and TCGA barcodes, and which stored slides a name stands for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from histovault.errors import InputError, listing

_EXTENSION = re.compile(
    r"(\.ome)?\.(svs|tiff?|btf|tf8|qptiff|ndpi|vms|vmu|scn|mrxs|svslide|bif|czi|vsi|isyntax|dcm|png|jpe?g"
    r"|h5|hdf5|pt|pth|npy|npz|zarr)$",
    re.IGNORECASE,
)
_BARCODE = re.compile(
    r"TCGA[-.]\w\w[-.][A-Z0-9]{4}(?![A-Z0-9])([-.]\d\d[A-Z]?(?![A-Z0-9])(-\d\d\w?-\w{3})?)?", re.I
)
PATIENT_LETTERS, SAMPLE_LETTERS, SLIDE_LETTERS = 12, 15, 23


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
