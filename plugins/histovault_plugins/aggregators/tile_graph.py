"""The Delaunay graph on tile positions."""

import threading
from collections import OrderedDict

import numpy as np
import torch
import xxhash
from scipy.spatial import Delaunay
from torch import Tensor

from histovault.plugin import Bags

REMEMBERED_EDGES = 16_000_000
"""Every epoch meets the same slides, so the latest graphs are kept, up to 128 MB."""

SHEAR = np.array([[1, 0], [1 / 512, 1]])
"""A square of tiles has two equally good diagonals. This picks one, whatever the order of the tiles."""


def delaunay_edges(points_um: np.ndarray, longest_um: float) -> np.ndarray:
    """Pairs (tile, neighbour), sorted by tile. Each tile is its own neighbour too, so none has none."""
    count = len(points_um)
    points = points_um.astype(np.float64) - points_um.min(0)
    # Three distant corners let one tile, or a single row of them, be triangulated like any slide.
    corners = 10 * (points.max() + 1) * np.array([[-1, -1], [2, -1], [-1, 2]])
    starts, neighbours = Delaunay(np.vstack([points @ SHEAR, corners])).vertex_neighbor_vertices
    pairs = np.stack([np.repeat(np.arange(count + 3), np.diff(starts)), neighbours], 1)
    pairs = pairs[pairs.max(1) < count]
    pairs = pairs[np.hypot(*(points[pairs[:, 0]] - points[pairs[:, 1]]).T) <= longest_um]
    pairs = np.vstack([np.arange(count).repeat(2).reshape(-1, 2), pairs])
    return pairs[pairs[:, 0].argsort(kind="stable")].astype(np.int32)


class _Graphs:
    def __init__(self) -> None:
        self.graphs: OrderedDict[tuple[int, float], np.ndarray] = OrderedDict()
        self.edges = 0
        self.lock = threading.Lock()

    def of(self, points_um: np.ndarray, longest_um: float) -> np.ndarray:
        key = (xxhash.xxh3_128_intdigest(points_um.tobytes()), longest_um)
        with self.lock:
            if key not in self.graphs:
                self.graphs[key] = delaunay_edges(points_um, longest_um)
                self.edges += len(self.graphs[key])
            self.graphs.move_to_end(key)
            pairs = self.graphs[key]
            while self.edges > REMEMBERED_EDGES:
                self.edges -= len(self.graphs.popitem(last=False)[1])
        return pairs


_GRAPHS = _Graphs()


def batch_graph(bags: Bags, longest_um: float) -> tuple[Tensor, Tensor]:
    """The neighbours of all real tiles in one list, and where each tile's start. No edge joins two slides."""
    assert bags.coords_um is not None and bags.slide_index is not None
    points = bags.coords_um[bags.mask].float().cpu().numpy()
    slides = bags.slide_index[bags.mask].long()
    components = (bags.mask.nonzero()[:, 0] * (slides.max() + 1) + slides).cpu().numpy()
    order = components.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(components[order])) + 1)
    pairs = np.vstack([tiles[_GRAPHS.of(points[tiles], longest_um)] for tiles in members])
    pairs = pairs[pairs[:, 0].argsort(kind="stable")]
    starts = np.searchsorted(pairs[:, 0], np.arange(len(points)))
    device = bags.mask.device
    return torch.tensor(pairs[:, 1], device=device), torch.tensor(starts, device=device)
