import torch
from torch import nn

from histovault.plugin import BagOutput


class NoisyOr(nn.Module):
    def __init__(self, shape, settings):
        super().__init__()
        self.project = nn.Sequential(nn.Linear(shape.width, settings["hidden"]), nn.ReLU())
        self.head = nn.Linear(settings["hidden"], shape.outputs)

    def forward(self, bags):
        tile_logits = self.head(self.project(bags.features)).float()
        # Where tiles are rarely positive, the odds that any is are the sum of their odds.
        logits = tile_logits.masked_fill(~bags.mask[..., None], -torch.inf).logsumexp(1)
        return BagOutput(logits, tile_scores=tile_logits, tile_logits=tile_logits)
