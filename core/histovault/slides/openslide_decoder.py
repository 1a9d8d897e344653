"""Every format that OpenSlide reads."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import openslide
from PIL import Image

from histovault.errors import InputError
from histovault.slides.brightfield import check_stated_light
from histovault.slides.geometry import StoredLevel, levels_of, several_scans
from histovault.slides.pixels import Box, DamagedPixels, Header, Read, positive_number

# For these, OpenSlide reckons downsamples from the sizes of the levels. For the others it knows them.
BY_SIZE_ALONE = ("dicom", "aperio", "generic-tiff", "argos", "huron")
LIGHT_PROPERTY = re.compile(
    r"mirax\.GENERAL\.SLIDE_TYPE|dicom\..*IlluminationTypeCode.*CodeMeaning"
    r"|zeiss\.Information\.Image\..*\.(ContrastMethod|IlluminationType|Fluor)"
)
PLANE_COUNT_PROPERTIES = ("dicom.NumberOfOpticalPaths", "hamamatsu.NoLayers", "zeiss.Information.Image.SizeZ")


class Source(NamedTuple):
    """A file, and the number that OpenSlide gives a level of it."""

    path: Path
    level: int


class OpenSlideDecoder:
    """Keeps handles for each thread, because one bad tile breaks a handle for all who share it."""

    name = "openslide"

    def __init__(self, path: Path, dicom_files: Sequence[Path] = ()) -> None:
        self._handles: dict[tuple[int, Path], openslide.OpenSlide] = {}
        self._cleanup = ExitStack()
        try:
            alone = self._levels_alone(dicom_files)
            self._open(_dicom_entry(dicom_files) if path.is_dir() else path, alone)
        except BaseException as error:
            self.close()
            if isinstance(error, openslide.OpenSlideError) and "TotalPixelMatrixFocalPlanes" in str(error):
                raise several_planes() from None
            raise

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        return self._plan(self._sources[level], boxes)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()
        self._cleanup.close()

    def _open(self, path: Path, alone: Mapping[tuple[int, int], Path]) -> None:
        handle = self._handle(path)
        facts = handle.properties
        check_stated_light(facts[key] for key in facts if LIGHT_PROPERTY.fullmatch(key))
        if any((positive_number(facts.get(key)) or 1) > 1 for key in PLANE_COUNT_PROPERTIES):
            raise several_planes()
        self.header = Header(
            positive_number(facts.get(openslide.PROPERTY_NAME_MPP_X)),
            positive_number(facts.get(openslide.PROPERTY_NAME_MPP_Y)),
            positive_number(facts.get(openslide.PROPERTY_NAME_OBJECTIVE_POWER)),
            (
                int(facts.get(openslide.PROPERTY_NAME_BOUNDS_X, 0)),
                int(facts.get(openslide.PROPERTY_NAME_BOUNDS_Y, 0)),
            ),
        )
        self._background = "#" + facts.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")

        sources, images = [], []
        for level, size in enumerate(handle.level_dimensions):
            source = Source(alone[size], 0) if size in alone else Source(path, level)
            width, height = (
                int(facts.get(f"openslide.level[{level}].tile-{side}", 1)) for side in ("width", "height")
            )
            spacing = self._handle(source.path).properties.get(openslide.PROPERTY_NAME_MPP_X)
            own = (
                None
                if facts[openslide.PROPERTY_NAME_VENDOR] in BY_SIZE_ALONE
                else handle.level_downsamples[level]
            )
            sources.append(source)
            images.append(
                StoredLevel(
                    *size,
                    tile_px=(width, height),
                    plan=partial(self._plan, source),
                    spacing=None if source.level else positive_number(spacing),
                    downsample=own,
                )
            )
        images[1:] = (
            each._replace(may_be_scene=each.spacing == (images[0].spacing or 0)) for each in images[1:]
        )
        levels = levels_of(images)
        if any(image.may_be_scene and number not in levels for number, image in enumerate(images)):
            raise several_scans()
        self._sources, self.levels = [sources[number] for number in levels], list(levels.values())

    def _levels_alone(self, dicom_files: Sequence[Path]) -> dict[tuple[int, int], Path]:
        """For each size of level, a link to its file in a folder of its own.

        There OpenSlide takes it for level 0, so it tells its spacing and reads it at whole pixels.
        """
        links: dict[tuple[int, int], Path] = {}
        instances: dict[tuple[object, ...], str | None] = {}
        for file in dicom_files:
            # A label is no slide. Where links are not allowed, the levels are read through the whole series.
            with suppress(OSError, openslide.OpenSlideError):
                link = Path(
                    self._cleanup.enter_context(TemporaryDirectory(prefix="histovault-")), "level.dcm"
                )
                link.symlink_to(file.absolute())
                handle = self._handle(link)
                facts, size = handle.properties, handle.dimensions
                if "dicom.ConcatenationUID" not in facts:
                    links[size], instance = link, facts.get("dicom.SOPInstanceUID")
                    level = (
                        size,
                        facts.get("dicom.SeriesInstanceUID"),
                        facts.get(openslide.PROPERTY_NAME_MPP_X),
                    )
                    if instances.setdefault(level, instance) != instance:
                        raise several_planes()
        return links

    def _handle(self, path: Path) -> openslide.OpenSlide:
        key = threading.get_ident(), path
        if key not in self._handles:
            self._handles[key] = openslide.OpenSlide(path)
        return self._handles[key]

    def _plan(self, source: Source, boxes: Sequence[Box]) -> Read:
        return partial(self._read, source)

    def _read(self, source: Source, box: Box) -> np.ndarray:
        try:
            handle = self._handle(source.path)
            # OpenSlide divides the corner by its own downsample, and blurs whatever fraction is left.
            downsample = handle.level_downsamples[source.level]
            corner = (round(box.x * downsample), round(box.y * downsample))
            region = handle.read_region(corner, source.level, (box.width, box.height))
        except openslide.OpenSlideError as error:
            self._handles.pop((threading.get_ident(), source.path), None)
            raise DamagedPixels(str(error)) from None
        canvas = Image.new("RGB", region.size, self._background)
        canvas.paste(region, mask=region)
        return np.array(canvas)


def _dicom_entry(files: Sequence[Path]) -> Path:
    """The file through which to open a DICOM folder, which must hold one series."""
    series = {}
    for file in files:
        if openslide.OpenSlide.detect_format(file) == "dicom":
            with openslide.OpenSlide(file) as handle:
                series[handle.properties.get("dicom.SeriesInstanceUID")] = file
    if len(series) != 1:
        raise InputError(
            f"The folder holds {len(series)} DICOM whole-slide series. Give each slide a folder of its own."
        )
    return next(iter(series.values()))


def several_planes() -> InputError:
    """The refusal of a stack of which OpenSlide would read one plane, in focus or not."""
    return InputError(
        "The slide has several focal planes or light paths, and its format lets only one be read. "
        "Export the plane in focus, or convert the slide to OME-TIFF."
    )
