"""Patients' tiles. What fits the cache is read once; the rest streams from the store."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from histovault_stores.bag import Bag
from histovault_stores.feature_set import FeatureSet


@dataclass(frozen=True, eq=False)
class Tiles:
    """The tiles of one slide, or of all a patient's slides.

    Attributes:
        features: (tiles, width), as stored.
        places: (tiles, 3): x and y in µm and the slide's number, where they are needed and known.
        weights: How many of the bag's tiles each stands for, if these are a sample.
    """

    features: np.ndarray
    places: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.features)

    @classmethod
    def of(cls, bag: Bag, um_per_coordinate: float | None) -> Tiles:
        """A stored bag's tiles."""
        if bag.x is None or bag.y is None or um_per_coordinate is None:
            return cls(bag.features)
        places = np.stack([bag.x, bag.y, np.zeros(len(bag.x))], axis=1) * um_per_coordinate
        return cls(bag.features, places.astype(np.float32))

    @classmethod
    def joined(cls, slides: Sequence[Tiles]) -> Tiles:
        """Several slides as one bag."""
        if len(slides) == 1:
            return slides[0]
        places = [
            slide.places + np.array([0, 0, number], np.float32)
            for number, slide in enumerate(slides)
            if slide.places is not None
        ]
        features = np.concatenate([slide.features for slide in slides])
        return cls(features, np.concatenate(places) if len(places) == len(slides) else None)

    def take(self, rows: np.ndarray, weights: np.ndarray | None = None) -> Tiles:
        """These rows."""
        return Tiles(self.features[rows], None if self.places is None else self.places[rows], weights)

    def mean(self) -> np.ndarray:
        """The mean vector, summed in float32 a block at a time."""
        blocks = torch.from_numpy(self.features).split(1024)
        return (torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(self)).numpy()


class BagSource:
    """A feature set behind a cache that all folds and models of a process share."""

    def __init__(
        self, feature_set: FeatureSet, units_um: Mapping[str, float | None], cache_bytes: int
    ) -> None:
        self.feature_set, self.units_um, self.free_bytes = feature_set, units_um, cache_bytes
        self.means: dict[str, np.ndarray] = {}
        self._cache: dict[str, Tiles] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def tiles(self, slide: str) -> Tiles:
        """One slide. The first ones stay for good: every epoch reads all, so eviction would only lose."""
        if (tiles := self._cache.get(slide)) is not None:
            return tiles
        tiles = Tiles.of(self.feature_set.read(slide), self.units_um[slide])
        with self._lock:
            if slide not in self._cache and tiles.features.nbytes <= self.free_bytes:
                self.free_bytes -= tiles.features.nbytes
                self._cache[slide] = tiles
        return tiles

    def mean(self, slide: str) -> np.ndarray:
        """One slide's mean vector."""
        if slide not in self.means:
            self.means[slide] = self.tiles(slide).mean()
        return self.means[slide]


@dataclass(frozen=True, eq=False)
class Patients:
    """The inputs of a model's patients, by row.

    Attributes:
        source: Where their tiles come from.
        slides: Each one's slides, with the number of tiles on each.
        covariates: Each one's level of each covariate, or -1.
        pooled: Whether the mean vector stands for the bag.
    """

    source: BagSource
    slides: Sequence[Mapping[str, int]]
    covariates: Mapping[str, np.ndarray] = field(default_factory=dict)
    pooled: bool = False

    def lengths(self) -> np.ndarray:
        """The number of tiles in each bag."""
        return np.array([1 if self.pooled else sum(slides.values()) for slides in self.slides])

    def tiles(self, row: int) -> Tiles:
        """A patient's bag."""
        if self.pooled:
            return Tiles(self.mean(row)[None])
        return Tiles.joined([self.source.tiles(slide) for slide in self.slides[row]])

    def mean(self, row: int) -> np.ndarray:
        """The mean over all a patient's tiles."""
        slides = self.slides[row]
        means = [self.source.mean(slide) for slide in slides]
        if len(means) == 1:
            return means[0]
        return np.average(means, axis=0, weights=list(slides.values())).astype(np.float32)
