"""Every format that OpenSlide reads."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from histovault.errors import InputError
from histovault.slides.pixels import Box, DamagedPixels, Header, Read, levels_of, positive_number


class OpenSlideDecoder:
    """Keeps a handle for each thread, because one bad tile breaks a handle for all who share it."""

    name = "openslide"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._handles: dict[int, openslide.OpenSlide] = {}
        handle = self._handle()
        facts = handle.properties
        self.levels = levels_of(handle.level_dimensions)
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

    def plan(self, level: int, boxes: Sequence[Box]) -> Read:
        return partial(self._read, level)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def _handle(self) -> openslide.OpenSlide:
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self._path)
        return self._handles[thread]

    def _read(self, level: int, box: Box) -> np.ndarray:
        downsample = self.levels[level].downsample
        corner = (round(box.x * downsample), round(box.y * downsample))
        try:
            region = self._handle().read_region(corner, level, (box.width, box.height))
        except openslide.OpenSlideError as error:
            self._handles.pop(threading.get_ident(), None)
            raise DamagedPixels(str(error)) from None
        canvas = Image.new("RGB", region.size, self._background)
        canvas.paste(region, mask=region)
        return np.array(canvas)


def dicom_entry(files: Sequence[Path]) -> Path:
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
