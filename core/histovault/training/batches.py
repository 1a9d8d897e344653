"""Bags into padded batches, and long bags into samples of their tiles."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from histovault.plugin.aggregator import Bags
from histovault.training.bags import Tiles
from histovault.training.settings import TrainerSettings

BATCHES_SORTED_TOGETHER = 6
SCORING_VALUES = 1 << 20
"""Features in a scoring batch. A CPU is fastest while they stay in its cache."""


def pad(
    bags: Sequence[Tiles],
    covariates: Mapping[str, np.ndarray] | None = None,
    spatial: bool = False,
    device: torch.device | str = "cpu",
) -> Bags:
    """A float32 batch."""

    def stacked(arrays: list, fill: float = 0) -> Tensor:
        batch = torch.empty((len(arrays), longest, *arrays[0].shape[1:]), device=device)
        for row, array in zip(batch, arrays, strict=True):
            row[: len(array)] = torch.from_numpy(array).to(device)
        if min(lengths) < longest:
            batch[~mask] = fill
        return batch

    lengths = [len(bag) for bag in bags]
    longest = max(lengths)
    mask = torch.from_numpy(np.arange(longest) < np.array(lengths)[:, None]).to(device)
    places = weights = None
    if spatial and any(bag.places is not None for bag in bags):
        places = stacked([_places(bag) for bag in bags])
    if any(bag.weights is not None for bag in bags):
        weights = stacked([np.ones(len(bag)) if bag.weights is None else bag.weights for bag in bags], 1)
    return Bags(
        stacked([bag.features for bag in bags]),
        mask,
        coords_um=None if places is None else places[..., :2],
        slide_index=None if places is None else places[..., 2].long(),
        covariates={name: torch.tensor(codes, device=device) for name, codes in (covariates or {}).items()},
        tile_weights=weights,
    )


def _places(bag: Tiles) -> np.ndarray:
    """Tiles without coordinates stand in a row, in stored order."""
    return np.outer(np.arange(len(bag)), [1.0, 0, 0]) if bag.places is None else bag.places


def training_batches(
    rows: np.ndarray, lengths: np.ndarray, count: int, random: np.random.Generator
) -> list[np.ndarray]:
    """One pass in `count` random batches. Bags of like length go together, so that little is padding."""
    shuffled = np.array_split(random.permutation(rows), count)
    batches = []
    for start in range(0, count, BATCHES_SORTED_TOGETHER):
        group = shuffled[start : start + BATCHES_SORTED_TOGETHER]
        together = np.concatenate(group)
        # The jitter keeps a small cohort from meeting in the same batches on every pass.
        order = np.argsort(lengths[together] * random.uniform(1, 1.3, len(together)))
        batches += np.array_split(together[order], len(group))
    return [batches[number] for number in random.permutation(count)]


def scoring_batches(lengths: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Positions in `lengths`, in batches of whole bags of like length."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        longest = lengths[order[start]]
        batch = order[start : start + max(1, SCORING_VALUES // (longest * width))]
        batch = batch[2 * lengths[batch] >= longest]
        yield batch
        start += len(batch)


class TileSampler:
    """Draws the tiles of one step.

    A blind sample often misses the few tiles that carry a label. So the most attended tiles of a bag's
    last step stay in its next sample, and weights let the others stand for the rest of the bag.
    """

    def __init__(self, settings: TrainerSettings, spatial: bool, random: np.random.Generator) -> None:
        self.most, self.spatial, self.random = settings.max_tiles, spatial, random
        self.remembered = 0 if spatial else min(settings.remembered_tiles, self.most // 2)
        self.drawn: dict[int, np.ndarray] = {}
        self.best: dict[int, np.ndarray] = {}

    def draw(self, row: int, bag: Tiles) -> Tiles:
        """The whole bag, or a sample of it."""
        if not 0 < self.most < len(bag):
            return bag
        if self.spatial:
            return bag.take(self._neighbourhood(bag))
        best = self.best.get(row, np.empty(0, int))
        rest = np.delete(np.arange(len(bag)), best)
        fresh = self.random.choice(rest, self.most - len(best), replace=False, shuffle=False)
        tiles = np.concatenate([best, fresh])
        if not self.remembered:
            return bag.take(tiles)
        self.drawn[row] = tiles
        return bag.take(tiles, np.repeat([1, len(rest) / len(fresh)], [len(best), len(fresh)]))

    def remember(self, rows: np.ndarray, tile_scores: Tensor | None) -> None:
        """Note which of the drawn tiles drew the most attention."""
        if self.drawn and tile_scores is not None:
            scores = tile_scores.detach().float().reshape(*tile_scores.shape[:2], -1)
            highest = (scores - scores.mean(1, keepdim=True)).amax(2).topk(self.remembered).indices
            for row, places in zip(rows, highest.cpu().numpy(), strict=True):
                if row in self.drawn:
                    self.best[row] = self.drawn[row][places]
        self.drawn.clear()

    def _neighbourhood(self, bag: Tiles) -> np.ndarray:
        """The tiles nearest to a random one, in stored order, which keeps their arrangement."""
        centre = self.random.integers(len(bag))
        offsets = np.abs(_places(bag) - _places(bag)[centre])
        distances = offsets[:, :2].max(axis=1) + 1e6 * offsets[:, 2]
        return np.sort(np.argpartition(distances, self.most)[: self.most])
