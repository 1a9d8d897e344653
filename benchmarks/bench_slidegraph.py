"""SlideGraph against the same network with EdgeConv's linear layer run on every edge."""

import copy
import sys
from pathlib import Path

import torch

from harness import QUICK, Row, best_seconds, main
from histovault.plugin import Bags, ModelShape
from histovault.plugin.catalogue import Catalogue

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.edgeconv import PerEdgeConv

TILES = 500 if QUICK else 8000
TILE_UM = 128.0


def slide(width):
    place = torch.arange(TILES)[None]
    coords_um = torch.stack([place % 100, place // 100], -1) * TILE_UM
    return Bags(torch.randn(1, TILES, width), place >= 0, coords_um, torch.zeros_like(place))


def step(network, bags):
    network.zero_grad()
    network(bags).logits.sum().backward()


def run(scratch):
    torch.manual_seed(0)
    spec = Catalogue().aggregator("slidegraph")
    for width in (192, 768, 1024):
        ours = spec.build(ModelShape(width, 1), spec.settings).eval()
        usual = copy.deepcopy(ours)
        usual.layers = torch.nn.ModuleList(PerEdgeConv(layer.linear) for layer in usual.layers)
        # Both sides share one graph, which this first call builds.
        bags = slide(width)
        torch.testing.assert_close(ours(bags).tile_logits, usual(bags).tile_logits, atol=1e-4, rtol=1e-4)
        ours_s, usual_s = (best_seconds(lambda: step(each, bags), 7) for each in (ours, usual))  # noqa: B023
        yield Row(
            f"`slidegraph`, a training step on {TILES:,} × {width:,}, same outputs",
            f"{ours_s * 1000:.1f} ms",
            f"per-edge EdgeConv {usual_s * 1000:.1f} ms",
            usual_s / ours_s,
        )


if __name__ == "__main__":
    main(run)
