"""The call to TITAN (Ding et al. 2025), a published slide encoder on CONCH v1.5 tiles."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from histovault.plugin import Bags, InputError, ModelShape
from histovault_plugins.encoders.titan_code import load_titan

WIDTH = 768
GRID_PX = 512
"""TITAN reads positions only in steps between tiles, so any length will do for one step."""
BYTES_PER_PAIR = 124
"""For each pair of tiles TITAN holds offsets, distances and two copies of twelve heads' bias, on the host."""
BYTES_PER_CELL = 6 * WIDTH * 4
"""It also embeds every cell of the rectangle around the tiles, glass included."""


class Titan(nn.Module):
    """One slide's tiles to its vector. Building it runs the publisher's code."""

    def __init__(self, shape: ModelShape, settings: Mapping[str, Any]) -> None:
        super().__init__()
        if shape.width != WIDTH:
            raise InputError(
                f"TITAN takes CONCH v1.5 features, which are {WIDTH} wide, and these are {shape.width}. "
                "Embed the slides with --encoder conch-v1.5."
            )
        self.most_tiles = settings["most_tiles"]
        self.model: Any = load_titan(settings["source"], settings["revision"])

    def forward(self, bags: Bags) -> Tensor:
        assert bags.coords_um is not None
        if bags.features.shape[1] > self.most_tiles:
            raise InputError(
                f"The slide has {bags.features.shape[1]:,} tiles; TITAN's memory grows with their square. "
                f"If the machine can hold that, raise the setting most_tiles from {self.most_tiles:,}."
            )
        cells = grid_cells(bags.coords_um[0])
        # Past the memory, the kernel would end the whole run and raise nothing.
        columns, rows = (cells.amax(0) + 1).tolist()
        needed = BYTES_PER_PAIR * len(cells) ** 2 + BYTES_PER_CELL * columns * rows
        if needed > (free := free_bytes()):
            raise InputError(
                f"TITAN needs {needed / 1e9:,.1f} GB for the slide's {len(cells):,} tiles, and "
                f"{free / 1e9:,.1f} GB are free. Run the same command on a machine with more memory."
            )
        return self.model.encode_slide_from_patch_features(bags.features, cells[None] * GRID_PX, GRID_PX)


def grid_cells(points_um: Tensor) -> Tensor:
    """Each tile's column and row. The step is the usual distance to the nearest tile, overlap or not."""
    from scipy.spatial import KDTree

    points = points_um.double() - points_um.amin(0)
    distinct = points.unique(dim=0).cpu().numpy()
    if len(distinct) == 1:
        return points.long()
    nearest = torch.tensor(KDTree(distinct).query(distinct, k=2)[0][:, 1])
    # Flooring is TITAN's own rule. The allowance keeps rounded µm from falling into the cell before.
    return (points / nearest.quantile(0.5, interpolation="lower").item() + 0.05).floor().long()


def free_bytes() -> int:
    """The memory that this process can still take, which a container or a scheduler may limit."""
    from distributed.system import memory_limit

    return min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)
