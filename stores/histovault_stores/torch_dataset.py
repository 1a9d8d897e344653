"""A feature set as a PyTorch dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Dataset

from histovault_stores.bag import SlideRecord

if TYPE_CHECKING:
    from histovault_stores.feature_set import FeatureSet


class BagDataset(Dataset[dict[str, Any]]):
    """Items of `slide` (the id), `features` (float32, tiles × width) and `coords` (tiles × 2, x then y)."""

    def __init__(self, feature_set: FeatureSet, slides: Sequence[tuple[str, SlideRecord]]) -> None:
        self.feature_set = feature_set
        self.slides = [slide for slide, _ in slides]
        self.has_coordinates = all(record.has_coordinates for _, record in slides)

    def __len__(self) -> int:
        return len(self.slides)

    def __getitem__(self, index: int) -> dict[str, Any]:
        bag = self.feature_set.read(self.slides[index])
        item = {"slide": self.slides[index], "features": torch.from_numpy(bag.features).float()}
        if self.has_coordinates and bag.x is not None and bag.y is not None:
            item["coords"] = torch.from_numpy(np.column_stack([bag.x, bag.y]))
        return item
