"""What a model is, apart from its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from histovault.errors import InputError
from histovault.plugin.aggregator import AggregatorSpec, ModelShape
from histovault.training.settings import TrainerSettings
from histovault.training.targets import Target

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Design:
    """An aggregator with its settings, the trainer's, and what goes in and comes out."""

    spec: AggregatorSpec
    settings: Mapping[str, Any]
    trainer: TrainerSettings
    shape: ModelShape
    targets: tuple[Target, ...]

    @property
    def linear_share(self) -> float:
        """The weight of the trainer's linear model."""
        if self.spec.estimator:
            return 0.0
        return self.trainer.linear_share if self.spec.build else 1.0

    @property
    def has_network(self) -> bool:
        """Whether a module is trained."""
        return self.spec.build is not None and self.linear_share < 1

    @property
    def device(self) -> str:
        """The device to train on. Only a network has use for a GPU."""
        return self.trainer.device if self.has_network else "cpu"

    @property
    def pooled(self) -> bool:
        """Whether each patient's mean vector is all that it needs."""
        return self.spec.pooled or not self.has_network

    @property
    def spatial(self) -> bool:
        """Whether the arrangement of the tiles matters to it."""
        return self.spec.spatial or self.spec.needs_coordinates

    def build_network(self) -> nn.Module:
        """A new module."""
        assert self.spec.build is not None
        try:
            return self.spec.build(self.shape, self.settings)
        except InputError:
            raise
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            changed = {
                name: value for name, value in self.settings.items() if value != self.spec.settings[name]
            }
            if not changed:
                raise
            raise InputError(
                f"'{self.spec.name}' cannot be built with {changed}: {error}. Change these settings."
            ) from None
