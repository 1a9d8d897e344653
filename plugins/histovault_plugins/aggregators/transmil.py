"""TransMIL (Shao et al. 2021): two attention layers with a convolutional position code between."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from histovault.plugin import BagOutput, Bags, InputError, ModelShape
from histovault_plugins.aggregators.nystrom import attend


class TransMil(nn.Module):
    """Tiles attend to one another, learn their neighbours, and are read by a class token."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden = settings["hidden"]
        if min(hidden, settings["heads"], settings["landmarks"]) < 1 or hidden % settings["heads"]:
            raise InputError("Give 'transmil' sizes of 1 or more, with 'hidden' a multiple of 'heads'.")
        self.landmarks = settings["landmarks"]
        self.project = nn.Sequential(nn.Linear(shape.width, hidden), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, 1, hidden) * 0.02)
        self.first, self.second = (_Attention(hidden, settings["heads"], settings["dropout"]) for _ in "12")
        self.position = _PositionCode(hidden)
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Linear(hidden, shape.outputs)

    def forward(self, bags: Bags) -> BagOutput:
        tokens = torch.cat([self.class_token.expand(len(bags.mask), -1, -1), self.project(bags.features)], 1)
        mask = functional.pad(bags.mask, (1, 0), value=True)
        order = _reading_order(bags)
        if order is not None:
            tokens = tokens.take_along_dim(functional.pad(order + 1, (1, 0))[..., None], 1)
        tokens = tokens + self.first.merge(attend(*self.first.split(tokens), mask, self.landmarks))
        tokens = torch.cat([tokens[:, :1], self.position(tokens[:, 1:], bags.mask)], 1)

        # Only the class token is read after the second layer, and its exact row costs less than Nyström's.
        query, key, value = self.second.split(tokens, queries=1)
        scores = (query @ key.mT).float() / key.shape[-1] ** 0.5
        attention = scores.masked_fill(~mask[:, None, None], -torch.inf).softmax(-1)
        embedding = self.norm(tokens[:, 0] + self.second.merge(attention @ value)[:, 0])
        tile_scores = attention[:, :, 0, 1:].mean(1)
        if order is not None:
            tile_scores = tile_scores.scatter(1, order, tile_scores)
        return BagOutput(self.head(embedding), tile_scores=tile_scores, embedding=embedding)


def _reading_order(bags: Bags) -> Tensor | None:
    """Tiles by slide, row and column, with the padding last. Without coordinates they stay as stored."""
    if bags.coords_um is None or bags.slide_index is None:
        return None
    order = bags.coords_um[..., 0].argsort(dim=1, stable=True)
    for key in (bags.coords_um[..., 1], bags.slide_index, (~bags.mask).byte()):
        order = order.gather(1, key.gather(1, order).argsort(dim=1, stable=True))
    return order


class _Attention(nn.Module):
    """The layers before and after multi-head attention."""

    def __init__(self, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(hidden)
        self.query, self.key, self.value = (nn.Linear(hidden, hidden, bias=False) for _ in "qkv")
        self.out = nn.Sequential(nn.Linear(hidden, hidden), nn.Dropout(dropout))

    def split(self, tokens: Tensor, queries: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.norm(tokens)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(tokens[:, :queries]), self.key(tokens), self.value(tokens))
        )
        return query, key, value

    def merge(self, attended: Tensor) -> Tensor:
        return self.out(attended.transpose(1, 2).flatten(2))


class _PositionCode(nn.Module):
    """Folds each bag into its own square, and adds depthwise convolutions of 7, 5 and 3 tiles."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.kernels = nn.ParameterList(
            torch.empty(hidden, 1, side, side).uniform_(-1 / side, 1 / side) for side in (7, 5, 3)
        )

    def forward(self, tiles: Tensor, mask: Tensor) -> Tensor:
        count, length, hidden = tiles.shape
        sides = mask.sum(1, keepdim=True).double().sqrt().ceil().long()
        side = int(sides.max())
        place = torch.arange(length, device=tiles.device)
        cells = ((place // sides * side + place % sides) * mask)[..., None].expand_as(tiles)
        grid = tiles.new_zeros(count, side * side, hidden).scatter_add_(1, cells, tiles * mask[..., None])
        # Convolution is linear, so the three kernels run as their sum.
        kernel = torch.stack([functional.pad(part, [(7 - part.shape[-1]) // 2] * 4) for part in self.kernels])
        grid = functional.conv2d(
            grid.unflatten(1, (side, side)).permute(0, 3, 1, 2), kernel.sum(0), padding=3, groups=hidden
        )
        return tiles + grid.flatten(2).mT.gather(1, cells)
