"""EdgeConv as it is usually written: the linear layer runs on every edge."""

import torch
from torch import nn


class PerEdgeConv(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, nodes, neighbours, starts):
        own = torch.repeat_interleave(starts.diff(append=torch.tensor([len(neighbours)])))
        here, there = nodes.index_select(0, own), nodes.index_select(0, neighbours)
        messages = self.linear(torch.cat([here, there - here], 1)).relu()
        result = messages.new_zeros(len(nodes), messages.shape[1])
        return result.scatter_reduce(
            0, own[:, None].expand_as(messages), messages, "amax", include_self=False
        )
