"""Logistic, multinomial or Cox regression, averaged over ridge penalties by inner cross-validation."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from histovault.training.calibration import best_gains
from histovault.training.losses import Head
from histovault.training.scaling import feature_scales, principal_axes

DECADES = np.arange(1, -3.1, -0.5).tolist()
"""The penalties that are tried, in powers of ten from the usual one."""
DECADES_SPREAD = 0.35
HOPELESS_COST = 3.0
INNER_FOLDS = 5
ENOUGH_HELD_OUT = 1000
CURVATURE = 0.15
"""About the second derivative of the losses. It only preconditions the solver."""


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """A linear model, and for the validation patients the logits of one that did not see them."""

    weight: Tensor
    bias: Tensor
    held_out_logits: Tensor


def fit_ridge(vectors: Tensor, head: Head, inner_parts: np.ndarray, stiffness: float = 1) -> RidgeFit:
    """Walk from strong penalties to weak ones, fitting all inner folds and the final model as one problem."""
    head = replace(head, ranking=False)
    centre, scales = vectors.mean(0), feature_scales(vectors)
    axes, variances = principal_axes((vectors - centre) * scales)
    scores = (vectors - centre) * scales @ axes
    inner = torch.from_numpy(inner_parts % INNER_FOLDS)
    folds = min(INNER_FOLDS, -(-INNER_FOLDS * ENOUGH_HELD_OUT // len(vectors)))
    held_out = (inner[:, None] == torch.arange(folds)).float()
    counted = torch.cat([1 - held_out, torch.ones(len(vectors), 1)], dim=1)

    base = head.intercept(torch.zeros(len(vectors), head.outputs))
    weights, biases = torch.zeros(len(variances), folds + 1, head.outputs), base.repeat(folds + 1, 1)
    tested = np.flatnonzero(inner < folds)
    validation, labelled = torch.from_numpy(inner_parts[tested] == 0), int((head.weights[tested] > 0).sum())
    path: list[tuple[Tensor, Tensor, Tensor]] = []
    costs: list[float] = []
    for decades in DECADES:
        penalty = stiffness * usual_penalty(*vectors.shape) * 10**decades
        steps = (CURVATURE * variances + penalty).rsqrt()[:, None, None]
        weights, biases = _solve(scores, head, counted, (weights, biases), steps, penalty)
        logits = (torch.tensordot(scores, weights, 1) + biases - base)[tested, inner[tested]]
        # Judged at its best gain, or a weak signal would get the penalty that merely makes it modest.
        (gain,), loss = best_gains(head.take(tested), base, [logits])
        path.append((gain * weights[:, -1], gain * (biases[-1] - base), gain * logits[validation]))
        costs.append(labelled * loss + (decades / DECADES_SPREAD) ** 2 / 2)
        if costs[-1] > min(costs) + HOPELESS_COST:
            break
    shares = (-torch.tensor(costs)).softmax(0)
    mixed, bias, logits = (torch.tensordot(shares, torch.stack(part), 1) for part in zip(*path, strict=True))
    weight = scales[:, None] * (axes @ mixed)
    return RidgeFit(weight, base + bias - centre @ weight, base + logits)


def usual_penalty(patients: int, width: int) -> float:
    """The centre of the prior. Few positives cannot tell penalties apart, and then it decides."""
    return 0.12 * width / patients


def _solve(
    scores: Tensor, head: Head, counted: Tensor, start: tuple[Tensor, Tensor], steps: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    scaled, biases = (start[0] / steps).requires_grad_(), start[1].clone().requires_grad_()
    solver = torch.optim.LBFGS(
        [scaled, biases], max_iter=40, history_size=8, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        scaled.grad = biases.grad = None
        weights = scaled * steps
        loss = head.training_loss(torch.tensordot(scores, weights, 1) + biases, counted).sum()
        loss = loss + penalty / 2 * weights.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(objective)
    return scaled.detach() * steps, biases.detach()
