"""Gated attention pooling (Ilse et al. 2018), and the parts that attention models share."""

import torch
from torch import Tensor, nn


class GatedAttention(nn.Module):
    """Scores tiles: (bags, tiles, width) to (bags, tiles, heads), before the softmax."""

    def __init__(self, width: int, hidden: int, heads: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        # The tanh branch and then the sigmoid branch, as one matrix product.
        self.gates = nn.Linear(width, 2 * hidden)
        self.dropout = nn.Dropout(dropout)
        self.score = nn.Linear(hidden, heads)

    def forward(self, tiles: Tensor) -> Tensor:
        content, gate = self.gates(tiles).chunk(2, dim=-1)
        # tanh(x) = 2·sigmoid(2x) − 1, and torch's sigmoid is several times faster on a CPU.
        return self.score(self.dropout((2 * (2 * content).sigmoid() - 1) * gate.sigmoid()))


def projection(width: int, hidden: int, dropout: float) -> nn.Sequential:
    """The layer that every tile goes through first."""
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Dropout(dropout))


def quiet_head(width: int, outputs: int) -> nn.Linear:
    """A last layer that starts near zero, so that a short training has no random scores to unlearn."""
    head = nn.Linear(width, outputs)
    nn.init.normal_(head.weight, std=0.05 / width**0.5)
    return head


def attention_pool(tiles: Tensor, scores: Tensor, mask: Tensor, tile_weights: Tensor | None = None) -> Tensor:
    """The mean of the real tiles under the softmax of each head's scores: (bags, heads, width)."""
    scores = scores.float().transpose(1, 2)
    if tile_weights is not None:
        scores = scores + tile_weights.log()[:, None]
    return scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1).to(tiles.dtype) @ tiles


def masked_mean(tiles: Tensor, mask: Tensor) -> Tensor:
    """The mean of the real tiles: (bags, width)."""
    shares = mask / mask.sum(1, keepdim=True)
    return (shares[:, None].to(tiles.dtype) @ tiles)[:, 0]


def extreme_tiles(tiles: Tensor, scores: Tensor, mask: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The highest and lowest tiles by (bags, tiles) scores, and which of those places count.

    Each is (bags, count, ...). A bag with fewer than twice `count` tiles fills half as many places
    as it has tiles, so that no tile is on both sides.
    """
    count = min(count, mask.shape[1])
    scores, bags = scores.detach(), torch.arange(len(mask), device=mask.device)[:, None]
    highest = scores.masked_fill(~mask, -torch.inf).topk(count).indices
    lowest = scores.masked_fill(~mask, torch.inf).topk(count, largest=False).indices
    filled = torch.arange(count, device=mask.device) < mask.sum(1, keepdim=True) // 2
    chosen = tiles[bags, torch.cat([highest, lowest], dim=1)]
    return chosen[:, :count], chosen[:, count:], filled
