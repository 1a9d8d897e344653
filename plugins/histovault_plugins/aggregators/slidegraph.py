"""SlideGraph (Lu et al. 2022): EdgeConv layers on the Delaunay graph of a slide's tiles."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from histovault.plugin import BagOutput, Bags, ModelShape
from histovault_plugins.aggregators.tile_graph import batch_graph


class EdgeConv(nn.Module):
    """The maximum over neighbours j of ReLU(W (xᵢ, xⱼ − xᵢ) + b), with nothing stored for an edge.

    The linear layer splits into a product for i and one for j, and the maximum commutes with ReLU.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * width, hidden)

    def forward(self, nodes: Tensor, neighbours: Tensor, starts: Tensor) -> Tensor:
        own, difference = self.linear.weight.chunk(2, 1)
        strongest = _strongest(nodes @ difference.T, neighbours, starts)
        return functional.relu(functional.linear(nodes, own - difference, self.linear.bias) + strongest)


def _strongest(values: Tensor, neighbours: Tensor, starts: Tensor) -> Tensor:
    """For each tile and column, the largest value among its neighbours."""
    if values.is_cuda:
        # Its backward kernel lacks bfloat16, and autocast does not widen it.
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        return functional.embedding_bag(neighbours, wide, starts, mode="max").to(values.dtype)
    # On a processor the sparse product is vectorised, and several times faster. GPUs lack it.
    rows = functional.pad(starts, (0, 1), value=len(neighbours))
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse layout a beta
        edges = torch.sparse_csr_tensor(
            rows,
            neighbours.long(),
            values.new_ones(len(neighbours)),
            (len(starts),) * 2,
            check_invariants=False,
        )
    return torch.sparse.mm(edges, values, "amax")


class SlideGraph(nn.Module):
    """Every layer adds to each tile's score, and the patient's is their mean."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        hidden, layers = settings["hidden"], settings["layers"]
        self.edge_um = settings["edge_um"]
        self.project = nn.Sequential(nn.Linear(shape.width, hidden), nn.LayerNorm(hidden), nn.ReLU())
        self.layers = nn.ModuleList(EdgeConv(hidden, hidden) for _ in range(layers))
        self.dropout = nn.Dropout(settings["dropout"])
        self.head = nn.ModuleList(nn.Linear(hidden, shape.outputs) for _ in range(layers + 1))

    def forward(self, bags: Bags) -> BagOutput:
        graph = batch_graph(bags, self.edge_um)
        nodes = self.project(bags.features.flatten(0, 1) if bags.mask.all() else bags.features[bags.mask])
        scores = self.head[0](self.dropout(nodes)).float()
        for number, layer in enumerate(self.layers, start=1):
            nodes = layer(nodes, *graph)
            scores = scores + self.head[number](self.dropout(nodes))
        tile_logits = scores.new_zeros(*bags.mask.shape, scores.shape[1]).index_put((bags.mask,), scores)
        logits = tile_logits.sum(1) / bags.mask.sum(1, keepdim=True)
        return BagOutput(logits, tile_scores=tile_logits, tile_logits=tile_logits)
