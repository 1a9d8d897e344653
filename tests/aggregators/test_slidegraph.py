import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import Delaunay

from histovault.plugin import Bags, ModelShape
from histovault.plugin.catalogue import Catalogue
from histovault_plugins.aggregators import tile_graph
from histovault_plugins.aggregators.tile_graph import batch_graph, delaunay_edges
from support.edgeconv import PerEdgeConv


def edges(points, longest_um=1e9):
    return {(a, b) for a, b in delaunay_edges(np.asarray(points, np.float32), longest_um).tolist() if a != b}


def network(**settings):
    torch.manual_seed(0)
    spec = Catalogue().aggregator("slidegraph")
    return spec.build(ModelShape(8, 2), {**spec.settings, "hidden": 16, **settings}).double().eval()


def test_outputs_and_gradients_are_those_of_per_edge_edgeconv():
    ours = network(layers=3)
    usual = copy.deepcopy(ours)
    usual.layers = torch.nn.ModuleList(PerEdgeConv(layer.linear) for layer in usual.layers)
    mask = torch.arange(200) < torch.tensor([[200], [1], [60]])
    bags = Bags(
        torch.randn(3, 200, 8).double(), mask, torch.rand(3, 200, 2) * 9000, torch.randint(2, (3, 200))
    )
    outputs = [each(bags) for each in (ours, usual)]
    for output in outputs:
        output.logits.square().sum().backward()
    torch.testing.assert_close(outputs[0].tile_logits, outputs[1].tile_logits)
    for one, other in zip(ours.parameters(), usual.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)


def test_the_graph_is_delaunay_cut_at_a_length():
    points = np.random.default_rng(0).uniform(0, 5000, (600, 2)).astype(np.float32)
    triangles = Delaunay(points).simplices
    expected = {(a, b) for each in triangles.tolist() for a in each for b in each if a != b}
    expected = {(a, b) for a, b in expected if np.linalg.norm(points[a] - points[b]) <= 400}
    found = edges(points, 400)
    # Only near-ties, which the tie-break settles the other way, may differ.
    assert len(found ^ expected) <= 0.005 * len(expected)
    assert max(np.linalg.norm(points[a] - points[b]) for a, b in found) <= 400


@pytest.mark.parametrize("step", [(128, 0), (0, 128), (128, 128)])
@pytest.mark.parametrize("count", [1, 2, 3, 50])
def test_tiles_in_a_row_make_a_chain(count, step):
    chain = {(n, n + 1) for n in range(count - 1)}
    assert edges(np.outer(range(count), step) + 40_000) == chain | {(b, a) for a, b in chain}


@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1), st.randoms())
def test_grid_neighbours_are_joined_whatever_the_order(cells, random):
    def joined(order):
        return {(order[a], order[b]) for a, b in edges(np.array(order) * 128.0, 200)}

    ordered = sorted(cells)
    found = joined(ordered)
    assert found == joined(random.sample(ordered, len(ordered)))
    assert found >= {(a, b) for a in cells for b in cells if abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1}


def test_slides_of_one_patient_are_separate_components():
    slide_index = torch.tensor([[0, 1] * 20])
    bags = Bags(torch.zeros(1, 40, 8), slide_index >= 0, torch.rand(1, 40, 2) * 500, slide_index)
    neighbours, starts = batch_graph(bags, 1000)
    for tile, own in enumerate(neighbours.tensor_split(starts[1:])):
        assert len(own) > 2
        assert (own % 2 == tile % 2).all()


def test_remembered_graphs_stay_within_their_limit(monkeypatch):
    monkeypatch.setattr(tile_graph, "REMEMBERED_EDGES", 1000)
    graphs = tile_graph._Graphs()
    for seed in range(20):
        graphs.of(np.random.default_rng(seed).random((50, 2)), 1)
    assert 0 < sum(map(len, graphs.graphs.values())) == graphs.edges <= 1000
