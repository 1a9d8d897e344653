"""Chooses the decoder for a slide file."""

from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openslide
import tifffile
from PIL import Image

from histovault.errors import InputError
from histovault.slides.brightfield import check_picture, check_stated_light
from histovault.slides.openslide_decoder import OpenSlideDecoder, several_planes
from histovault.slides.picture_decoder import PictureDecoder
from histovault.slides.pixel_size import choose_pixel_size
from histovault.slides.pixels import Decoder, positive_number
from histovault.slides.slide import Slide
from histovault.slides.sources import PICTURE_EXTENSIONS, UNREADABLE_EXTENSIONS, SlideFile, find_slides
from histovault.slides.tiff_decoder import TiffDecoder, all_pages

MAX_SIDE_PX = 2_000_000
OPENSLIDE_ONLY = (".czi", ".mrxs", ".svslide", ".vms", ".vmu")
NDPI_FOCAL_OFFSET, NDPI_FILTER_SET = 65424, 65434


def open_slide(slide: SlideFile | Path | str, mpp: float | None = None) -> Slide:
    """Open a slide, for a `with` block. `mpp` serves only if the slide has no plausible pixel size."""
    file = slide if isinstance(slide, SlideFile) else find_slides(slide)[0]
    file.check_present()
    try:
        decoder = _decoder(file)
    except InputError:
        raise
    except Exception as error:  # on a damaged header, the libraries raise errors of every kind
        raise InputError(
            f"The file cannot be read as a slide ({error}). Copy it again, or convert it to a tiled TIFF."
        ) from None
    try:
        if max(decoder.levels[0].width_px, decoder.levels[0].height_px) > MAX_SIDE_PX:
            raise InputError(f"A slide's side may have {MAX_SIDE_PX:,} pixels. Check the file, or split it.")
        return Slide(file.id, decoder, choose_pixel_size(decoder.header, file.mpp, mpp))
    except InputError:
        decoder.close()
        raise


def _decoder(file: SlideFile) -> Decoder:
    path = file.path
    if ending := next(filter(path.name.lower().endswith, UNREADABLE_EXTENSIONS), None):
        if ending == ".vsi":
            _check_preview(path)
        raise InputError(
            f"The {ending} format is not readable. Convert the slide to OME-TIFF or DICOM, "
            "with the scanner's software or with Bio-Formats."
        )
    if path.is_dir():
        return OpenSlideDecoder(path, file.parts())
    if not path.stat().st_size:
        raise InputError("The file is empty. Copy or download it again.")
    if path.suffix.lower() in PICTURE_EXTENSIONS:
        return PictureDecoder(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and path.suffix.lower() in OPENSLIDE_ONLY:
        raise ValueError("OpenSlide does not recognise it, or a part of it is missing")
    # The other vendors' TIFF files have overlaps and offsets that only OpenSlide knows.
    if vendor in (None, "aperio", "generic-tiff"):
        return TiffDecoder(path)
    if (
        vendor in ("argos", "hamamatsu", "leica")
        and path.suffix.lower() not in OPENSLIDE_ONLY
        and _is_stack(path)
    ):
        stack = TiffDecoder(path)
        # OpenSlide reads the plane that the scanner focused on, and has more levels for it.
        if stack.page.tags.valueof(NDPI_FOCAL_OFFSET) != 0:
            return stack
        stack.close()
    return OpenSlideDecoder(path)


def _is_stack(path: Path) -> bool:
    """Looks in a vendor's TIFF for what OpenSlide does not tell: focal planes, and fluorescence."""
    with tifffile.TiffFile(path) as tiff:
        pages = all_pages(tiff)
        if not tiff.is_scn:
            check_stated_light([pages[0].tags.valueof(NDPI_FILTER_SET, "")])
            return sum(page.shape == pages[0].shape for page in pages) > 1
        scan = ElementTree.fromstring(pages[0].description)
    images = scan.findall(".//{*}image")
    # The overview of a fluorescence slide is brightfield.
    finest = max(images, key=lambda image: positive_number(image.findtext(".//{*}objective")) or 0)
    check_stated_light([finest.findtext(".//{*}illuminationSource", "")])
    if any(level.get("z", "0") != "0" for level in scan.iterfind(".//{*}dimension")):
        raise several_planes()
    return False


def _check_preview(path: Path) -> None:
    """A VSI file is a TIFF with a preview, from which a user learns whether converting it is worth while."""
    with suppress(OSError), Image.open(path) as preview:
        check_picture(np.asarray(preview.convert("RGB")))
