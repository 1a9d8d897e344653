"""Chooses the decoder for a slide file."""

import struct
from pathlib import Path

import openslide

from histovault.errors import InputError
from histovault.slides.openslide_decoder import OpenSlideDecoder, dicom_entry
from histovault.slides.picture_decoder import PictureDecoder
from histovault.slides.pixel_size import choose_pixel_size
from histovault.slides.pixels import Decoder
from histovault.slides.slide import Slide
from histovault.slides.sources import PICTURE_EXTENSIONS, SlideFile, find_slides
from histovault.slides.tiff_decoder import TiffDecoder

MOST_SIDE_PX = 2_000_000


def open_slide(slide: SlideFile | Path | str, mpp: float | None = None) -> Slide:
    """Open a slide, for a `with` block. `mpp` serves only if the slide has no plausible pixel size."""
    file = slide if isinstance(slide, SlideFile) else find_slides(slide)[0]
    file.check_present()
    try:
        decoder = _decoder(file)
    except InputError:
        raise
    except (openslide.OpenSlideError, OSError, ValueError, LookupError, struct.error) as error:
        raise InputError(
            f"The file cannot be read as a slide ({error}). Copy it again, or convert it to a tiled TIFF."
        ) from None
    try:
        if max(decoder.levels[0].width_px, decoder.levels[0].height_px) > MOST_SIDE_PX:
            raise InputError(f"A slide's side may have {MOST_SIDE_PX:,} pixels. Check the file, or split it.")
        return Slide(file.id, decoder, choose_pixel_size(decoder.header, file.mpp, mpp))
    except InputError:
        decoder.close()
        raise


def _decoder(file: SlideFile) -> Decoder:
    if file.path.is_dir():
        return OpenSlideDecoder(dicom_entry(file.parts()))
    if not file.path.stat().st_size:
        raise InputError("The file is empty. Copy or download it again.")
    if file.path.suffix.lower() in PICTURE_EXTENSIONS:
        return PictureDecoder(file.path)
    # The other vendors' TIFF files have overlaps and offsets that only OpenSlide knows.
    if openslide.OpenSlide.detect_format(file.path) in (None, "aperio", "generic-tiff"):
        return TiffDecoder(file.path)
    return OpenSlideDecoder(file.path)
