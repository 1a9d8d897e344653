"""From bytes to the values that an encoder was trained on."""

import torch
from torch import Tensor, nn

from histovault.plugin.encoder import Preprocessing


def as_row(colour: Tensor, pixels: Tensor) -> Tensor:
    """Repeat three values along a row. Broadcasting them over channels-last pixels is not vectorised."""
    return colour.expand(1, 3, 1, pixels.shape[3]).contiguous(memory_format=torch.channels_last)


class Scaling(nn.Module):
    """Takes (tiles, 3, side, side) bytes, and gives `gain` × bytes + `offset` in float32."""

    gain: Tensor
    offset: Tensor

    def __init__(self, how: Preprocessing) -> None:
        super().__init__()
        mean, std = (
            torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1) for values in (how.mean, how.std)
        )
        self.register_buffer("gain", 1 / (255 * std))
        self.register_buffer("offset", -mean / std)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.float().mul_(as_row(self.gain, pixels)).add_(as_row(self.offset, pixels))

    def fold_into(self, stem: nn.Conv2d) -> Tensor:
        """Make a convolution take bytes less the returned centre: whole numbers, exact in bfloat16.

        Its zero padding then stands for that centre, at most half a grey level from the mean.
        """
        centre = (-self.offset / self.gain).round()
        rest = (stem.weight * (centre * self.gain + self.offset)).sum((1, 2, 3))
        stem.bias = nn.Parameter(rest if stem.bias is None else stem.bias + rest, requires_grad=False)
        stem.weight = nn.Parameter(stem.weight * self.gain, requires_grad=False)
        return centre
