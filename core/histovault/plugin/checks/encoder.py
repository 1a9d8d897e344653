"""The checks of an encoder, through the engine that `embed` uses."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from histovault.embedding.engine import Engine, probe_image, resize
from histovault.plugin.checks.trial import Trial, alike, check, require
from histovault.plugin.encoder import EncoderSpec
from histovault_stores.recipe import MIN_PROBE_COSINE

IN_EVAL_MODE = "Make the module treat each tile alone: no statistics over the batch, and no squeeze()."


class EncoderTrial(Trial[EncoderSpec]):
    """Runs an encoder on drawn tiles."""

    @cached_property
    def engine(self) -> Engine:
        return self._load(seed=0)

    @cached_property
    def tiles(self) -> list[np.ndarray]:
        uncropped = replace(self.spec.preprocessing, input_px=None, resize_px=None)
        tile = resize(probe_image(), uncropped, self.spec.tile_px).numpy()
        return [np.ascontiguousarray(each) for each in (tile, tile[::-1, :, ::-1], 255 - tile.swapaxes(0, 1))]

    def answer(self) -> dict[str, Any]:
        return {"vectors": self.engine.embed(self.tiles)}

    @check(
        "shapes",
        "`build` takes a request and returns a module from (tiles, 3, side, side) to (tiles, width).",
    )
    def gives_vectors(self) -> None:
        how = self.spec.preprocessing
        require(
            len(how.mean) == len(how.std) == 3 and max(*how.mean, *how.std) <= 1 and min(how.std) > 0,
            "Give `mean` and `std` as three numbers each, for pixel values between 0 and 1.",
        )
        vectors = self.answer()["vectors"]
        require(len(vectors) == 3, f"Three tiles gave {len(vectors)} vectors. Give one for each tile.")
        require(
            np.ptp(vectors, axis=0).any(), "Different tiles get one vector. Check the weights and pooling."
        )

    @check("determinism", "It must run twice in one process.")
    def repeats(self) -> None:
        require(
            alike(self.answer(), self.answer()),
            "Two runs differ. Use random numbers only where `self.training` is true, as nn.Dropout does.",
        )

    @check("independence of batch", IN_EVAL_MODE)
    def ignores_the_batch(self) -> None:
        alone = np.concatenate([self.engine.embed([tile]) for tile in self.tiles])
        require(alike(self.answer(), {"vectors": alone}), f"A vector depends on its batch. {IN_EVAL_MODE}")

    @check("blank tiles", "A tile may be all one colour.")
    def takes_blank_tiles(self) -> None:
        blank = self.engine.embed([np.full_like(self.tiles[0], level) for level in (0, 255)])
        require(
            np.isfinite(blank).all(), "A blank tile gives NaN or infinity. Add an epsilon where you divide."
        )
        require(
            np.abs([*blank, *self.answer()["vectors"]]).max() <= np.finfo(np.float16).max,
            "Its values pass 65,504, the most that float16 stores. Scale them down.",
        )

    @check("loading again", "`build` must work twice in one process.")
    def loads_the_same_weights(self) -> None:
        require(
            self._load(seed=1).identity.weights_digest == self.engine.identity.weights_digest,
            "Built twice, it has different weights. Load every one from a file; none may stay random.",
        )

    @check("the fast path", "Use only tensors of the input's dtype and device in `forward`.")
    def agrees_when_tuned(self) -> None:
        fast = torch.tensor(self._load(seed=0, precision="auto").embed(self.tiles))
        cosine = float(torch.cosine_similarity(fast, torch.tensor(self.answer()["vectors"])).min())
        require(
            cosine >= MIN_PROBE_COSINE,
            f"In reduced precision its vectors have a cosine of {cosine:.4f} to float32. Do the sensitive "
            "steps on `x.float()`, or embed with --precision float32.",
        )

    def _load(self, seed: int, precision: str = "float32") -> Engine:
        self.require_consent()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return Engine(self.spec, self.options.weights, precision=precision)
