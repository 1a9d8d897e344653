"""All that one model's folds need, small enough to send to a worker."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from histovault.cohort.folds import Splits
from histovault.training.design import Design

if TYPE_CHECKING:
    from histovault.training.pretrained import Start


@dataclass(frozen=True, eq=False)
class Job:
    """One model to train. Every sequence and array has a row for each patient.

    Attributes:
        design: The model.
        slides: Each patient's slides, with their numbers of tiles.
        labels: For each target, as `Target.encode` gives them.
        strata: What folds are balanced by.
        twins: Equal for patients who share a slide.
        levels: (patients, confounders): of those to adjust for, or -1.
        covariates: The levels of the aggregator's covariates, or -1.
        splits: The folds.
        seed: Of all randomness.
        start: Pretrained weights.
    """

    design: Design
    slides: Sequence[Mapping[str, int]]
    labels: Sequence[np.ndarray]
    strata: np.ndarray
    twins: np.ndarray
    levels: np.ndarray
    covariates: Mapping[str, np.ndarray]
    splits: Splits
    seed: int = 0
    start: Start | None = None

    def digest(self, context: object) -> str:
        """A hash of all that decides the result, given what else does."""
        design = self.design
        described = [
            design.spec.name,
            design.settings,
            asdict(design.trainer),
            self.slides,
            self.seed,
            context,
        ]
        digest = xxhash.xxh3_128(
            json.dumps([*described, self.start and self.start.digest], default=str).encode()
        )
        for array in (*self.labels, self.levels, self.splits.roles, *self.covariates.values()):
            digest.update(array.tobytes())
        return digest.hexdigest()
