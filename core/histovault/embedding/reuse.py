"""Decides whether a stored result still stands, so that nothing is done twice."""

from histovault.embedding.method import Method
from histovault.errors import InputError
from histovault.slides.sources import SlideFile
from histovault_stores.bag import SlideRecord


def is_current(stored: SlideRecord, file: SlideFile, method: Method, slide_mpp: float | None) -> bool:
    """Whether the same pixels would give the stored result: same pixel size, same mask files."""
    if file.mpp is not None:
        same_mpp = file.mpp == stored.mpp
    else:
        same_mpp = stored.mpp_source != "option" or slide_mpp in (None, stored.mpp)
    return same_mpp and stored.tissue_inputs == method.tissue_inputs(file.id)


def is_untouched(stored: SlideRecord, file: SlideFile, method: Method, slide_mpp: float | None) -> bool:
    """Whether the result stands, as far as can be told without reading the slide."""
    try:
        return stored.stamp == file.stamp() and is_current(stored, file, method, slide_mpp)
    except (OSError, InputError):
        return False
