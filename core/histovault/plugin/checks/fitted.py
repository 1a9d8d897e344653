"""The checks of aggregators that the trainer does not step through: estimators and slide encoders."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from histovault.plugin.aggregator import ModelShape
from histovault.plugin.checks.aggregator import TILE_UM, WIDTH, AggregatorTrial, made_up_bags
from histovault.plugin.checks.trial import alike, check, require
from histovault.training import estimators
from histovault.training.design import Design
from histovault.training.losses import Head
from histovault.training.settings import TrainerSettings
from histovault.training.targets import Target

SLIDE_ENCODER_WIDTH = 768
VECTORS = np.random.default_rng(0).standard_normal((120, WIDTH), np.float32)
CLASSES = Target("two", "binary", ("0", "1"), "1"), Target("three", "multiclass", ("a", "b", "c"))
SURVIVAL = (Target("survival", "survival"),)
LABELS = {
    "binary": VECTORS[:, 0] > 0,
    "multiclass": VECTORS[:, :3].argmax(1),
    "survival": np.stack([np.exp(VECTORS[:, 0]), VECTORS[:, 1] < 0.5], 1),
}


class LinearTrial(AggregatorTrial):
    """A record with neither a module nor an estimator stands for the trainer's own linear model."""

    def answer(self) -> dict[str, Any]:
        return {}


class EstimatorTrial(AggregatorTrial):
    """Fits an estimator as the trainer does, to targets of two and three classes, or else to survival."""

    @cached_property
    def design(self) -> Design:
        from sklearn.base import is_classifier

        assert self.spec.estimator
        targets = CLASSES if is_classifier(self.spec.estimator(self.settings)) else SURVIVAL
        heads = tuple(len(target.score_columns) for target in targets)
        return Design(
            self.spec, self.settings, TrainerSettings(), ModelShape(WIDTH, sum(heads), heads), targets
        )

    def answer(self) -> dict[str, Any]:
        return self._logits(self._fit())

    @check("shapes", "`estimator(settings)` returns an unfitted scikit-learn classifier or survival model.")
    def gives_scores(self) -> None:
        require(np.isfinite(self.answer()["logits"]).all(), "Make `predict_proba` give finite probabilities.")

    @check("determinism", "It must be fitted twice in one process.")
    def repeats(self) -> None:
        require(alike(self.answer(), self.answer()), "Two fits differ. Take a `random_state` parameter.")

    @check("independence of batch", "It must predict for a single patient.")
    def ignores_the_batch(self) -> None:
        fitted = self._fit()
        alone = np.vstack([estimators.logits(fitted, self.design, vector[None]) for vector in VECTORS[:5]])
        require(
            alike({"logits": alone}, {"logits": self._logits(fitted)["logits"][:5]}),
            "A score depends on the other patients. Learn all statistics in `fit`, none in `predict_proba`.",
        )

    @check(
        "saving and loading",
        "skops must be able to store it: define its classes in a module, and no lambdas.",
    )
    def comes_back(self) -> None:
        fitted = self._fit()
        loaded = estimators.load(estimators.dump(fitted, self.design), self.design)
        require(
            alike(self._logits(fitted), self._logits(loaded)), "Keep all that `fit` learns in attributes."
        )

    def _fit(self) -> list[Any]:
        unadjusted = np.empty((len(VECTORS), 0), int)
        heads = [
            Head.of(target, 0, LABELS[target.task].astype(float), unadjusted, self.design.trainer)
            for target in self.design.targets
        ]
        return [estimators.fit(self.design, VECTORS, head, seed=0) for head in heads]

    def _logits(self, fitted: list[Any]) -> dict[str, Any]:
        return {"logits": estimators.logits(fitted, self.design, VECTORS)}


class SlideEncoderTrial(AggregatorTrial):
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
