"""Each task's loss. It takes several models' logits at once, for grids of penalties and scales."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histovault.training import adjusting
from histovault.training.settings import TrainerSettings
from histovault.training.targets import Target, known, outcome

PATIENT_FIELDS = ("labels", "times", "weights", "groups", "levels", "contrasts")


@dataclass(frozen=True, eq=False)
class Head:
    """One target's labels, for some patients.

    Attributes:
        task: As in `Target`.
        columns: Its place among the model's outputs.
        labels: Class numbers or events; 0 where not known.
        times: For survival.
        weights: 0 where the label is not known.
        groups: Labels as `adjusting.label_groups` gives them.
        levels: (patients, confounders): of those to adjust for, or -1.
        contrasts: From `adjusting.level_contrasts`.
        ranking: Whether the loss is pairwise.
        dependence_penalty: The weight of `adjusting.dependence`.
    """

    task: str
    columns: slice
    labels: Tensor
    times: Tensor
    weights: Tensor
    groups: Tensor
    levels: Tensor
    contrasts: Tensor
    ranking: bool = False
    dependence_penalty: float = 0.0

    @classmethod
    def of(
        cls, target: Target, start: int, codes: np.ndarray, levels: np.ndarray, settings: TrainerSettings
    ) -> Head:
        """The head of the training patients, whose first output is `start`."""
        groups = adjusting.label_groups(codes)
        weights = known(codes).astype(float)
        for column in levels.T if settings.reweight else ():
            weights *= adjusting.balancing_weights(groups, column)
        contrasts = [adjusting.level_contrasts(groups, column) for column in levels.T]
        return cls(
            target.task,
            slice(start, start + len(target.score_columns)),
            torch.tensor(np.nan_to_num(outcome(codes))).long(),
            torch.tensor(np.nan_to_num(codes[:, 0]) if codes.ndim == 2 else np.zeros(len(codes))),
            torch.tensor(weights).float(),
            torch.tensor(groups),
            torch.tensor(levels),
            torch.tensor(np.hstack([np.empty((len(codes), 0)), *contrasts])).float(),
            settings.loss == "ranking",
            settings.dependence_penalty,
        )

    def take(self, rows: np.ndarray) -> Head:
        """These patients."""
        index = torch.from_numpy(rows)
        return replace(self, **{name: getattr(self, name)[index] for name in PATIENT_FIELDS})

    @property
    def outputs(self) -> int:
        """How many outputs it has."""
        return self.columns.stop - self.columns.start

    def indicators(self) -> Tensor:
        """(patients, outputs) of 1 and 0, with NaN where there is no class."""
        if self.task == "multiclass":
            values = functional.one_hot(self.labels, self.outputs).float()
        else:
            values = self.labels[:, None].float()
        return values.masked_fill((self.weights[:, None] == 0) | (self.task == "survival"), torch.nan)

    def intercept(self, logits: Tensor) -> Tensor:
        """What to add to (patients, outputs) logits so that they predict each class as often as it occurs."""
        if self.task == "survival":
            return -logits.mean(0)

        def log_shares(probabilities: Tensor) -> Tensor:
            shares = (self.weights @ probabilities + 0.5) / (self.weights.sum() + 1)
            return shares.logit() if self.task == "binary" else shares.log()

        observed = log_shares(self.indicators().nan_to_num())
        offset = observed - logits.mean(0)
        for _ in range(50):
            offset = offset + observed - log_shares(link(self.task, logits + offset))
        return offset

    def loss(self, logits: Tensor, counted: Tensor | None = None) -> Tensor:
        """Each model's mean loss, from (patients, models, outputs) logits and whom each model counts."""
        weights = self.weights[:, None].expand(logits.shape[:2])
        if counted is not None:
            weights = weights * counted
        if self.ranking:
            return self._ranking(logits, weights)
        return (weights * self._likelihood(logits, weights)).sum(0) / weights.sum(0).clamp(min=1e-6)

    def training_loss(self, logits: Tensor, counted: Tensor | None = None) -> Tensor:
        """The loss with the dependence penalty."""
        loss = self.loss(logits, counted)
        if not self.dependence_penalty or not self.contrasts.shape[1]:
            return loss
        present = (self.weights > 0).float()[:, None].expand(logits.shape[:2])
        present = present if counted is None else present * counted
        return loss + self.dependence_penalty * adjusting.dependence(
            logits, self.groups, self.contrasts, present
        )

    def _likelihood(self, logits: Tensor, weights: Tensor) -> Tensor:
        if self.task == "multiclass":
            return -logits.log_softmax(2)[torch.arange(len(logits)), :, self.labels]
        scores = logits[..., 0]
        if self.task == "binary":
            return functional.softplus(scores * (1 - 2 * self.labels[:, None]))
        # Cox's partial likelihood. Tied times share their risk set (Breslow).
        descending, order = (-self.times).sort(stable=True)
        at_risk = (scores + weights.clamp(min=1e-12).log())[order].logcumsumexp(0)
        last_tied = torch.searchsorted(descending, -self.times, right=True) - 1
        return self.labels[:, None] * (at_risk[last_tied] - scores)

    def _ranking(self, logits: Tensor, weights: Tensor) -> Tensor:
        """Logistic loss on pairs that should be in order, and only within a level of the confounder."""
        alike = (self.levels[:, None] == self.levels).all(2)
        if self.task == "survival":
            first, second = (
                (alike & (self.times[:, None] < self.times) & (self.labels[:, None] == 1)).nonzero().T
            )
        elif self.task == "binary":
            first, second = (alike & (self.labels[:, None] > self.labels)).nonzero().T
        else:
            first, second = (alike & (self.labels[:, None] != self.labels)).nonzero().T
        output = self.labels[first] * (self.task == "multiclass")
        margins = logits[first, :, output] - logits[second, :, output]
        pairs = weights[first] * weights[second]
        return (pairs * functional.softplus(-margins)).sum(0) / pairs.sum(0).clamp(min=1e-6)


def link(task: str, logits: Tensor) -> Tensor:
    """One target's logits as its scores."""
    if task == "survival":
        return logits
    return logits.sigmoid() if task == "binary" else logits.softmax(-1)
