"""Decides whether a stored result still stands, so that nothing is done twice."""

from histovault.embedding.method import Method
from histovault.errors import InputError
from histovault.slides.sources import SlideFile
from histovault_stores.bag import SlideRecord

READING_VERSION = 1
"""Raise it when a mended reader or tissue finder gives some slides other tiles. Each stored slide is then
examined once, and embedded again if it is one of them."""


def is_examined(stored: SlideRecord) -> bool:
    """Whether the result was made, or checked, by the way slides are read now."""
    return (stored.reading_version or 0) >= READING_VERSION


def is_current(
    stored: SlideRecord, file: SlideFile, tissue_inputs: str | None, slide_mpp: float | None
) -> bool:
    """Whether the same pixels would give the stored result: same pixel size, same mask files."""
    if file.mpp is not None:
        same_mpp = file.mpp == stored.mpp
    else:
        same_mpp = stored.mpp_source != "option" or slide_mpp in (None, stored.mpp)
    return same_mpp and stored.tissue_inputs == tissue_inputs


def is_untouched(stored: SlideRecord, file: SlideFile, method: Method, slide_mpp: float | None) -> bool:
    """Whether the result stands, as far as can be told without reading the slide."""
    if stored.problem or not is_examined(stored):
        return False
    try:
        return stored.stamp == file.stamp() and is_current(
            stored, file, method.tissue_inputs(file.id), slide_mpp
        )
    except (OSError, InputError):
        return False
