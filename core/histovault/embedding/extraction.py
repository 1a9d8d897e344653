"""Embeds one slide: mask, grid, pixels, vectors."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from histovault.embedding.blur import focus_refusal
from histovault.embedding.engine import Engine
from histovault.embedding.method import Method
from histovault.embedding.watchdog import DaemonPool
from histovault.errors import InputError
from histovault.plugin.tissue import TissueMask
from histovault.slides.brightfield import check_brightfield
from histovault.slides.focus import FOCUS, blurred_share, focus_of
from histovault.slides.grid import Grid, lay_grid
from histovault.slides.pixels import DamagedPixels
from histovault.slides.slide import Slide
from histovault_stores.bag import Bag, SlideRecord

MOST_DROPPED_SHARE = 0.05
# One bad stored tile can lie under this many tiles, which in a biopsy is more than the share above.
ALWAYS_BEARABLE_DROPS = 4
PREVIEW_PX = 256
FOCUS_SAMPLE_TILES = 64
# A sample is trusted only far above the limit. Nearer to it, every tile counts.
SURELY_BLURRED_SHARE = 0.8
FLOAT16_MOST = float(np.finfo(np.float16).max)
FLOAT16_LEAST_NORMAL = float(np.finfo(np.float16).smallest_normal)

Batch = tuple[list[int], np.ndarray, np.ndarray]
"""The rows that could be read, their vectors, and what `focus_of` gave for each."""


@dataclass(frozen=True)
class Extractor:
    """Each thread reads a batch and then embeds it, so reading overlaps inference and no core waits."""

    engine: Engine
    threads: DaemonPool
    thread_count: int

    def extract(
        self, slide: Slide, method: Method, report: Callable[[float], None], keep_blurred: bool = False
    ) -> tuple[Bag, SlideRecord]:
        """Embed a slide. `report` hears the share that is done, and may raise to stop the work."""
        mask = find_tissue(slide, method)
        grid = lay_grid(slide, mask, method.tiling)
        count = len(grid.boxes)
        features = np.empty((count, len(self.engine.identity.probe)), np.float16)
        whole, focus = np.zeros(count, bool), np.zeros(count, FOCUS)
        may_stop = not keep_blurred and count > 2 * FOCUS_SAMPLE_TILES
        with closing(self.batches(slide, grid, method.tiling.tile_px)) as batches:
            for rows, vectors, measured in batches:
                if not rows:
                    continue
                features[rows] = _as_float16(vectors, method.encoder.name)
                whole[rows], focus[rows] = True, measured
                report(rows[-1] / count)
                # Only a slide that starts blurred pays for a look at the rest.
                if may_stop and rows[-1] >= FOCUS_SAMPLE_TILES / 2:
                    may_stop = False
                    if focus_refusal(blurred_share(focus[whole], grid.tissue_fraction[whole])) and (
                        (sampled := sample_blurred_share(slide, grid)) >= SURELY_BLURRED_SHARE
                    ):
                        raise InputError(focus_refusal(sampled))
        dropped = count - int(whole.sum())
        if dropped > max(MOST_DROPPED_SHARE * count, min(ALWAYS_BEARABLE_DROPS, count // 4)):
            raise InputError(
                f"{dropped} of its {count} tiles cannot be decoded. Copy the file again, or rescan it."
            )

        kept = whole if dropped else slice(None)
        blurred = blurred_share(focus[kept], grid.tissue_fraction[kept])
        if not keep_blurred and (refusal := focus_refusal(blurred)):
            raise InputError(refusal)

        shrink = -(-max(mask.pixels.shape) // PREVIEW_PX)
        preview = np.asarray(Image.fromarray(mask.pixels).convert("L").reduce(shrink))
        record = SlideRecord(
            mpp=slide.mpp,
            mpp_source=slide.mpp_source,
            width_px=slide.width_px,
            height_px=slide.height_px,
            origin_px=slide.origin_px,
            tile_level0_px=grid.tile_level0_px,
            mask_downsample=mask.downsample * shrink,
            tissue_note=mask.note or None,
            dropped_tiles=dropped,
            blurred_share=round(blurred, 4),
            precision=self.engine.precision,
            device=self.engine.device.type,
            decoder=slide.decoder.name,
            reason=None if count else _why_empty(mask, method),
        )
        places = grid.x[kept], grid.y[kept], grid.tissue_fraction[kept]
        return Bag(features[kept], *places, preview, focus["sharpness"][kept]), record

    def batches(self, slide: Slide, grid: Grid, tile_px: int) -> Generator[Batch, None, None]:
        """Read and embed the grid's tiles, in order."""
        read = slide.decoder.plan(grid.level, grid.boxes)
        size, mpp = self.engine.batch, _tile_mpp(slide, grid)

        def embed(first: int) -> Batch:
            rows, tiles, focus = [], [], []
            for row, box in enumerate(grid.boxes[first : first + size], first):
                try:
                    pixels = read(box)
                except DamagedPixels:
                    continue
                rows.append(row)
                tiles.append(self.engine.prepare(pixels, tile_px))
                focus.append(focus_of(pixels, mpp, slide.mpp))
            return rows, self.engine.run(tiles) if tiles else np.empty(0), np.array(focus, FOCUS)

        # A short queue keeps the threads near one another, which keeps few decoded tiles alive.
        queue: deque[Future[Batch]] = deque()
        try:
            for first in range(0, len(grid.boxes), size):
                queue.append(self.threads.submit(embed, first))
                if len(queue) > 3 * self.thread_count:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()
        finally:
            for running in [future for future in queue if not future.cancel()]:
                running.exception()


def find_tissue(slide: Slide, method: Method) -> TissueMask:
    """The finder's mask, checked."""
    check_brightfield(slide)
    mask = method.finder.find(slide, method.finder_settings)
    if not isinstance(mask, TissueMask) or np.ndim(mask.pixels) != 2 or not mask.downsample > 0:
        raise InputError(
            f"The tissue finder '{method.finder.name}' must give a TissueMask of two dimensions."
        )
    pixels = np.array(mask.pixels, bool)
    # What could not be seen may be tissue. Its tiles are tried, and counted when they fail.
    for spot in slide.blind_spots:
        x, y, width, height = (round(value / mask.downsample) for value in spot)
        pixels[y : y + height, x : x + width] = True
    return TissueMask(pixels, mask.downsample, str(mask.note))


def sample_blurred_share(slide: Slide, grid: Grid, count: int = FOCUS_SAMPLE_TILES) -> float:
    """The share of the tissue that is out of focus, from a random sample of the tiles."""
    rows = np.sort(np.random.default_rng(0).permutation(len(grid.boxes))[:count])
    read = slide.decoder.plan(grid.level, [grid.boxes[row] for row in rows])
    focus = np.zeros(len(rows), FOCUS)
    for number, row in enumerate(rows):
        with suppress(DamagedPixels):
            focus[number] = focus_of(read(grid.boxes[row]), _tile_mpp(slide, grid), slide.mpp)
    return blurred_share(focus, grid.tissue_fraction[rows])


def _tile_mpp(slide: Slide, grid: Grid) -> float:
    return slide.mpp * slide.decoder.levels[grid.level].downsample


def _as_float16(vectors: np.ndarray, encoder: str) -> np.ndarray:
    largest = float(np.abs(vectors).max())
    if not np.isfinite(largest):
        raise InputError(
            f"The encoder '{encoder}' gave NaN or infinity. Try --precision float32, or check its weights."
        )
    if largest > FLOAT16_MOST or 0 < largest < FLOAT16_LEAST_NORMAL:
        problem = "overflow" if largest > 1 else "underflow"
        raise InputError(
            f"Values of '{encoder}' such as {largest:.3g} {problem} float16. Scale the encoder's output."
        )
    return vectors.astype(np.float16)


def _why_empty(mask: TissueMask, method: Method) -> str:
    if not mask.pixels.any():
        return "No tissue was found."
    return f"Too little tissue: less than one tile, or under {method.tiling.min_tissue:.0%} of every tile."
