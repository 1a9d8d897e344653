"""One slide's way: mask, grid, pixels, vectors."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
from PIL import Image

from histovault.embedding.engine import Engine
from histovault.embedding.method import Method
from histovault.errors import InputError
from histovault.plugin.tissue import TissueMask
from histovault.slides.grid import Grid, lay_grid
from histovault.slides.pixels import DamagedPixels
from histovault.slides.slide import Slide
from histovault_stores.bag import Bag, SlideRecord

MOST_DROPPED_SHARE = 0.05
# One bad stored tile can lie under this many tiles, which in a biopsy is more than the share above.
ALWAYS_BEARABLE_DROPS = 4
PREVIEW_PX = 256
FLOAT16_MOST = float(np.finfo(np.float16).max)
FLOAT16_LEAST_NORMAL = float(np.finfo(np.float16).smallest_normal)


@dataclass(frozen=True)
class Extractor:
    """Each thread reads a batch and then embeds it, so reading overlaps inference and no core waits."""

    engine: Engine
    threads: Executor
    thread_count: int

    def extract(
        self, slide: Slide, method: Method, report: Callable[[float], None]
    ) -> tuple[Bag, SlideRecord]:
        """Embed a slide. `report` hears the share that is done, and may raise to stop the work."""
        mask = _find_tissue(slide, method)
        grid = lay_grid(slide, mask, method.tiling)
        count = len(grid.boxes)
        features = np.empty((count, len(self.engine.identity.probe)), np.float16)
        whole = np.zeros(count, bool)
        for rows, vectors in self._batches(slide, grid, method.tiling.tile_px):
            if rows:
                features[rows], whole[rows] = _as_float16(vectors, method.encoder.name), True
                report(rows[-1] / count)
        dropped = count - int(whole.sum())
        if dropped > max(MOST_DROPPED_SHARE * count, min(ALWAYS_BEARABLE_DROPS, count // 4)):
            raise InputError(
                f"{dropped} of its {count} tiles cannot be decoded. Copy the file again, or rescan it."
            )

        shrink = -(-max(mask.pixels.shape) // PREVIEW_PX)
        preview = np.asarray(Image.fromarray(mask.pixels).convert("L").reduce(shrink))
        kept = whole if dropped else slice(None)
        record = SlideRecord(
            mpp=slide.mpp,
            mpp_source=slide.mpp_source,
            width_px=slide.width_px,
            height_px=slide.height_px,
            origin_px=slide.origin_px,
            tile_level0_px=grid.tile_level0_px,
            mask_downsample=mask.downsample * shrink,
            dropped_tiles=dropped,
            precision=self.engine.precision,
            device=self.engine.device.type,
            decoder=slide.decoder.name,
            reason=None if count else _why_empty(mask, method),
        )
        return Bag(features[kept], grid.x[kept], grid.y[kept], grid.tissue_fraction[kept], preview), record

    def _batches(self, slide: Slide, grid: Grid, tile_px: int) -> Iterator[tuple[list[int], np.ndarray]]:
        read = slide.decoder.plan(grid.level, grid.boxes)
        size = self.engine.batch

        def embed(first: int) -> tuple[list[int], np.ndarray]:
            rows, tiles = [], []
            for row, box in enumerate(grid.boxes[first : first + size], first):
                try:
                    tiles.append(self.engine.prepare(read(box), tile_px))
                except DamagedPixels:
                    continue
                rows.append(row)
            return rows, self.engine.run(tiles) if tiles else np.empty(0)

        # A short queue keeps the threads near one another, which keeps few decoded tiles alive.
        queue: deque[Future[tuple[list[int], np.ndarray]]] = deque()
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


def _find_tissue(slide: Slide, method: Method) -> TissueMask:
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
    return TissueMask(pixels, mask.downsample)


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
