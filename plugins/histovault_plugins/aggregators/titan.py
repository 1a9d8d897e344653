"""The call to TITAN (Ding et al. 2025), a published slide encoder on CONCH v1.5 tiles."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from histovault.plugin import Bags, InputError, ModelShape

WIDTH = 768
GRID_PX = 512
"""TITAN reads positions only in steps between tiles, so any length will do for one step."""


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
        self.model = _load(settings["source"], settings["revision"])

    def forward(self, bags: Bags) -> Tensor:
        assert bags.coords_um is not None
        if bags.features.shape[1] > self.most_tiles:
            raise InputError(
                f"The slide has {bags.features.shape[1]:,} tiles; TITAN's memory grows with their square. "
                f"If the machine can hold that, raise the setting most_tiles from {self.most_tiles:,}."
            )
        cells = grid_cells(bags.coords_um[0])[None]
        return self.model.encode_slide_from_patch_features(bags.features, cells * GRID_PX, GRID_PX)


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


def _load(source: str, revision: str) -> Any:
    try:
        from transformers import AutoModel

        return AutoModel.from_pretrained(source, revision=revision, trust_remote_code=True)
    except ImportError as error:
        raise InputError(
            f"TITAN lacks a library ({error}). pip install 'histovault[transformers]'."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"TITAN did not load from {source} ({str(error).splitlines()[0]}). Its weights are gated: accept "
            "the terms on its Hugging Face page and run `hf auth login`, or add --set source=FOLDER."
        ) from None
