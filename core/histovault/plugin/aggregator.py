"""The contract for aggregators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from histovault.plugin.spec import Spec

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Bags:
    """A batch of patients, padded to one length.

    Attributes:
        features: (bags, tiles, width).
        mask: (bags, tiles), true for real tiles, which come first. Padding must change no output.
        coords_um: (bags, tiles, 2) as x and y, if the spec asks for coordinates.
        slide_index: (bags, tiles): which of the patient's slides a tile is on. Comes with `coords_um`.
        covariates: (bags,) for each declared covariate that the cohort has: an index into its levels
            in `ModelShape.covariates`, or -1 where it is missing.
        tile_weights: (bags, tiles): how many of the bag's tiles each sampled one stands for. It is there
            only in training, and only if the spec sets `remembered_tiles`.
    """

    features: Tensor
    mask: Tensor
    coords_um: Tensor | None = None
    slide_index: Tensor | None = None
    covariates: Mapping[str, Tensor] = field(default_factory=dict)
    tile_weights: Tensor | None = None


@dataclass(frozen=True)
class BagOutput:
    """What an aggregator makes of a batch.

    Attributes:
        logits: (bags, outputs).
        tile_scores: (bags, tiles) or (bags, tiles, outputs): attention, on any rising scale.
        tile_logits: (bags, tiles, outputs), where the model judges single tiles.
        embedding: (bags, any width): one vector for each bag.
        extras: Whatever the module's own `auxiliary_loss` needs.
    """

    logits: Tensor
    tile_scores: Tensor | None = None
    tile_logits: Tensor | None = None
    embedding: Tensor | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelShape:
    """What a model has to fit.

    Attributes:
        width: The length of the input vectors.
        outputs: One for each binary or survival target, and one for each class of a multi-class one.
        heads: The outputs of each target, in order. They sum to `outputs`.
        covariates: The levels of each declared covariate that the cohort has.
        tile_um: The side of a tile, where it is known.
    """

    width: int
    outputs: int
    heads: tuple[int, ...] = ()
    covariates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tile_um: float | None = None


@dataclass(frozen=True, kw_only=True)
class AggregatorSpec(Spec):
    """An aggregator: give `build` or `estimator`. With neither, it is the trainer's own linear model.

    Attributes:
        build: Makes a module from `Bags` to `BagOutput`. It may have a method
            `auxiliary_loss(bags, output, labels)` that returns a scalar; `labels` is (bags, outputs)
            of 1, 0 and NaN for missing (one-hot for classes, all NaN for survival).
        estimator: Makes a scikit-learn estimator, which is fitted on one mean vector for each patient.
        trusted_types: Full names of the classes in a fitted estimator that skops does not trust by itself.
        training: Trainer settings whose defaults differ for this aggregator.
        pooled: Whether a patient's mean vector is all that it needs. It then gets bags of that one vector.
        spatial: Whether the arrangement of tiles matters. It gets coordinates where the set has them, and
            a sample of a long bag is one neighbourhood.
        needs_coordinates: Whether `Bags.coords_um` must be there.
        covariates: Cohort columns that it takes as inputs, where the cohort has them.
        read_checkpoint: Turns the tensors of a published checkpoint into the module's own state dict.
            Fine-tuning copies every tensor but those under `head.`, where the task's own layers belong.
        slide_encoder: Makes a frozen, published module from the `Bags` of one slide to a (1, width) tensor.
            Its vectors are stored as a feature set, and the linear model is trained on them.
        remote_code: Whether `slide_encoder` runs its publisher's code, to which the user must agree.
        gated: Whether its weights need an account that has accepted their terms.
    """

    build: Callable[[ModelShape, Mapping[str, Any]], nn.Module] | None = None
    estimator: Callable[[Mapping[str, Any]], Any] | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    pooled: bool = False
    trusted_types: tuple[str, ...] = ()
    spatial: bool = False
    needs_coordinates: bool = False
    covariates: tuple[str, ...] = ()
    read_checkpoint: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] | None = None
    slide_encoder: Callable[[ModelShape, Mapping[str, Any]], nn.Module] | None = None
    remote_code: bool = False
    gated: bool = False
