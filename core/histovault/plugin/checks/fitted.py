"""The checks of aggregators that the trainer does not step through: estimators and slide encoders."""

from functools import cached_property
from typing import Any

import torch

from histovault.plugin.aggregator import AggregatorSpec, ModelShape
from histovault.plugin.checks.aggregator import TILE_UM, made_up_bags
from histovault.plugin.checks.trial import Trial, alike, check, require

SLIDE_ENCODER_WIDTH = 768


class SlideEncoderTrial(Trial[AggregatorSpec]):
    """Runs a frozen slide encoder on made-up slides."""

    @cached_property
    def module(self) -> torch.nn.Module:
        return self._load()

    def answer(self) -> dict[str, Any]:
        return self._vector(self.module, 40)

    @check(
        "shapes", "`slide_encoder(shape, settings)` returns a module from the Bags of one slide to a tensor."
    )
    def gives_a_vector(self) -> None:
        self.answer()

    @check("determinism", "It must run twice in one process.")
    def repeats(self) -> None:
        require(
            alike(self.answer(), self.answer()), "Two vectors of one slide differ. Draw no random numbers."
        )

    @check("bags of one tile", "A slide may have one tile: cap topk, and avoid squeeze and std.")
    def takes_one_tile(self) -> None:
        self._vector(self.module, 1)

    @check("loading again", "`slide_encoder` must work twice in one process.")
    def loads_the_same_weights(self) -> None:
        require(
            alike(self.answer(), self._vector(self._load(), 40)),
            "Built twice, it gives different vectors. Load every weight from a file; none may stay random.",
        )

    def _load(self) -> torch.nn.Module:
        assert self.spec.slide_encoder
        self.require_consent()
        return self.spec.slide_encoder(
            ModelShape(SLIDE_ENCODER_WIDTH, 0, tile_um=TILE_UM), self.settings
        ).eval()

    def _vector(self, module: torch.nn.Module, tiles: int) -> dict[str, Any]:
        with torch.no_grad():
            vector = module(made_up_bags(self.spec, ModelShape(SLIDE_ENCODER_WIDTH, 0), [tiles]))
        require(torch.is_tensor(vector) and vector.shape[:-1] == (1,), "Return a tensor of (1, width).")
        require(vector.isfinite().all(), f"A slide of {tiles} tiles gives NaN or infinity. Mind divisions.")
        return {"vector": vector.float().numpy()}
