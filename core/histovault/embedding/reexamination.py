"""Checks a slide that an earlier reading version stored, against the way slides are read now."""

from dataclasses import replace
from math import isclose

import numpy as np
from scipy.spatial import KDTree

from histovault.embedding.blur import DOUBTFUL_BLURRED_SHARE, focus_refusal
from histovault.embedding.extraction import SURELY_BLURRED_SHARE, Extractor, find_tissue, sample_blurred_share
from histovault.embedding.method import Method
from histovault.errors import InputError
from histovault.slides.grid import lay_grid
from histovault.slides.slide import Slide
from histovault_stores.bag import Bag, SlideRecord

# As shares of a tile's side. Within this, sizes and places are equal but for rounding.
MAX_SHIFT = 0.02
# A tile at the tissue's edge with no more than this over `min_tissue` may come or go with any change of mask.
BORDERLINE_TISSUE = 0.25
MAX_CHANGED_SHARE, MAX_BORDERLINE_SHARE, MAX_BORDERLINE_TILES = 0.02, 0.25, 2
EVEN_SAMPLE_TILES, OUTLIER_SAMPLE_TILES = 16, 16
# Distances between vectors, as shares of their length: from float16 storage, and from any allowed precision.
STORAGE_ERROR, ANY_PRECISION_ERROR = 0.004, 0.045


class Reexamination:
    """Knows no fault by name: whatever changes the tiles or their vectors is found."""

    def __init__(
        self, extractor: Extractor, method: Method, slide: Slide, bag: Bag, record: SlideRecord
    ) -> None:
        self.extractor, self.tiling, self.slide = extractor, method.tiling, slide
        self.bag, self.record = bag, record
        self.grid = lay_grid(slide, find_tissue(slide, method), method.tiling)

    def blurred_share(self, keep_blurred: bool) -> float:
        """The share of the tissue that is out of focus. It raises if a new slide would fail for that."""
        share = sample_blurred_share(self.slide, self.grid)
        if DOUBTFUL_BLURRED_SHARE <= share < SURELY_BLURRED_SHARE:
            share = sample_blurred_share(self.slide, self.grid, len(self.grid.boxes))
        if not keep_blurred and (refusal := focus_refusal(share)):
            raise InputError(refusal)
        return round(share, 4)

    def difference(self) -> str | None:
        """How the stored result differs from what the slide gives now, if it does."""
        bag, grid, mpp = self.bag, self.grid, self.record.mpp or 0
        if not len(bag) or not grid.boxes:
            return self._counts() if len(bag) != len(grid.boxes) else None
        if not isclose(mpp, self.slide.mpp, rel_tol=MAX_SHIFT):
            return f"its pixels are {self.slide.mpp:.4g} µm, not {mpp:.4g}"
        assert bag.x is not None and bag.y is not None and bag.tissue_fraction is not None
        old, new = np.column_stack([bag.x, bag.y]), np.column_stack([grid.x, grid.y])
        distances, twins = KDTree(new).query(old, p=np.inf)
        kept = distances <= MAX_SHIFT * grid.tile_level0_px
        gained = np.setdiff1d(np.arange(len(new)), twins[kept])
        if 0 < len(gained) <= 10 * self.record.dropped_tiles:
            gained = gained[self._embed(gained)[0]]  # what still cannot be decoded is no gain
        lost = np.flatnonzero(~kept)
        changed = self._clear_count(old, bag.tissue_fraction, lost)
        changed += self._clear_count(new, grid.tissue_fraction, gained)
        if (
            not kept.any()
            or changed > MAX_CHANGED_SHARE * len(old)
            or len(lost) + len(gained) > max(MAX_BORDERLINE_SHARE * len(old), MAX_BORDERLINE_TILES)
        ):
            return f"{self._counts()}, with {kept.sum():,} in common"
        return self._vector_difference(bag.features[kept], bag.tissue_fraction[kept], twins[kept])

    def _counts(self) -> str:
        return f"it has {len(self.grid.boxes):,} tiles where {len(self.bag):,} were stored"

    def _clear_count(self, corners: np.ndarray, tissue: np.ndarray, rows: np.ndarray) -> int:
        """How many of these tiles are no borderline cases at the edge of the tissue."""
        reach_px = 1.1 * self.tiling.stride_um / self.slide.mpp
        surrounded = KDTree(corners).query_ball_point(corners[rows], reach_px, return_length=True) > 4
        return int((surrounded | (tissue[rows] > self.tiling.min_tissue + BORDERLINE_TISSUE)).sum())

    def _vector_difference(self, stored: np.ndarray, tissue: np.ndarray, grid_rows: np.ndarray) -> str | None:
        # An even sample shows what is wrong everywhere. A few blank tiles amid tissue stand out.
        mean = stored.mean(axis=0, dtype=np.float32)
        blocks = np.array_split(stored, -(-len(stored) // 4096))
        oddness = tissue * np.concatenate([np.linalg.norm(block - mean, axis=1) for block in blocks])
        even = np.linspace(0, len(stored) - 1, EVEN_SAMPLE_TILES).round().astype(int)
        rows = np.union1d(even, np.argsort(oddness)[-OUTLIER_SAMPLE_TILES:])
        whole, vectors = self._embed(grid_rows[rows])
        if len(whole) < len(rows):
            return "some of the stored tiles cannot be decoded"
        lengths = np.linalg.norm(vectors, axis=1)
        errors = np.linalg.norm(vectors - stored[rows], axis=1) / np.maximum(lengths, np.median(lengths))
        engine = self.extractor.engine
        known_rounding = self.record.precision in ("float32", engine.precision)
        # Real tiles round up to three times as badly as the probe, and the worst of them more.
        allowed = STORAGE_ERROR + (3 * engine.rounding_error if known_rounding else ANY_PRECISION_ERROR)
        if np.median(errors) > allowed or errors.max() > 3 * allowed:
            return f"its tiles' vectors differ by up to {errors.max():.0%}"
        return None

    def _embed(self, rows: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Which of these tiles of the grid can be decoded, and their vectors."""
        part = replace(self.grid, boxes=[self.grid.boxes[row] for row in rows])
        batches = list(self.extractor.batches(self.slide, part, self.tiling.tile_px))
        vectors = [vector for _, some, _ in batches for vector in some]
        return [row for some, _, _ in batches for row in some], np.array(vectors)
