"""The trainer's settings, and how they are told from an aggregator's own."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import inf
from typing import Any

from histovault.errors import InputError
from histovault.hardware import DEVICES
from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.spec import merge_settings

CHOICES = {
    "schedule": ("constant", "cosine"),
    "loss": ("likelihood", "ranking"),
    "precision": ("auto", "float32", "bfloat16"),
    "device": DEVICES,
}
RANGES = {
    "learning_rate": (1e-9, 10),
    "weight_decay": (0, 100),
    "epochs": (1, 100_000),
    "patience": (1, inf),
    "batch_size": (1, inf),
    "max_tiles": (0, inf),
    "remembered_tiles": (0, inf),
    "averaging": (0, 0.9999),
    "linear_share": (0, 1),
    "dependence_penalty": (0, 1000),
    "decorrelation": (0, 10_000),
}


@dataclass(frozen=True)
class TrainerSettings:
    """How a model is fitted. An aggregator may have other defaults.

    Attributes:
        learning_rate: Of AdamW.
        weight_decay: Of AdamW.
        schedule: `constant` or `cosine`.
        epochs: The most epochs. A small cohort is gone through several times in each.
        patience: Stop after this many epochs without a better loss on the validation patients.
        batch_size: Patients in a step. It is lowered for small cohorts and long bags.
        loss: `likelihood` (cross-entropy or Cox), or pairwise `ranking`.
        max_tiles: Tiles drawn from a bag for one step, or 0 for all. Scoring always sees whole bags.
        remembered_tiles: How many of those are the most attended tiles of the bag's last step.
        averaging: The decay of the running average of the weights, which is what is validated and kept.
        standardise: Centre and scale each feature, by the training patients.
        linear_share: The weight of a ridge model on the mean vector, beside the network.
        reweight: With `adjust_for`, weigh patients so that label and confounder are unrelated.
        decorrelation: With `adjust_for`, how hard a linear term cancels the scores' link to the confounder.
        dependence_penalty: With `adjust_for`, the weight of the scores' dependence on the confounder.
        precision: Of training steps: `auto`, `float32` or `bfloat16`. Scoring is in float32.
        device: `auto`, `cpu` or `cuda`.
    """

    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    schedule: str = "constant"
    epochs: int = 50
    patience: int = 10
    batch_size: int = 32
    loss: str = "likelihood"
    max_tiles: int = 2048
    remembered_tiles: int = 0
    averaging: float = 0.95
    standardise: bool = True
    linear_share: float = 0.0
    reweight: bool = False
    decorrelation: float = 25.0
    dependence_penalty: float = 0.0
    precision: str = "auto"
    device: str = "auto"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"The setting '{name}' cannot be '{value}'. Give {' or '.join(choices)}.")
        for name, (low, high) in RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                span = f"at least {low:g}" if high == inf else f"from {low:g} to {high:g}"
                raise InputError(f"The setting '{name}' cannot be {value}. Give a number {span}.")


def split_settings(spec: AggregatorSpec, given: Mapping[str, Any]) -> tuple[dict[str, Any], TrainerSettings]:
    """The aggregator's own settings and the trainer's. A name that both have is the aggregator's."""
    trainer = merge_settings(spec.name, asdict(TrainerSettings()), spec.training)
    merged = merge_settings(spec.name, {**trainer, **spec.settings}, given)
    own = {name: merged.pop(name) for name in spec.settings}
    for name, value in own.items():
        # Sizes, weights and rates: no aggregator can use one below zero where its default is above.
        default = spec.settings[name]
        if type(default) in (int, float) and default > 0 and not 0 <= value < inf:
            raise InputError(
                f"The setting '{name}' of '{spec.name}' cannot be {value}. Give a value like {default}."
            )
    return own, TrainerSettings(**{**trainer, **merged})
