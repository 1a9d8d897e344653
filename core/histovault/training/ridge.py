"""Logistic, multinomial or Cox regression, with the ridge penalty chosen by inner cross-validation."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from histovault.training.losses import Head
from histovault.training.scaling import feature_scales, principal_axes

PENALTIES = 10.0 ** np.arange(1.5, -4.1, -0.5)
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


def fit_ridge(vectors: Tensor, head: Head, inner_parts: np.ndarray) -> RidgeFit:
    """Walk from strong penalties to weak ones, fitting all inner folds and the final model as one problem."""
    head = replace(head, ranking=False)
    centre, scales = vectors.mean(0), feature_scales(vectors)
    axes, variances = principal_axes((vectors - centre) * scales)
    scores = (vectors - centre) * scales @ axes
    inner = torch.from_numpy(inner_parts % INNER_FOLDS)
    folds = min(INNER_FOLDS, -(-INNER_FOLDS * ENOUGH_HELD_OUT // len(vectors)))
    held_out = (inner[:, None] == torch.arange(folds)).float()
    counted = torch.cat([1 - held_out, torch.ones(len(vectors), 1)], dim=1)

    weights = torch.zeros(len(variances), folds + 1, head.outputs)
    biases = head.intercept(torch.zeros(len(vectors), head.outputs)).repeat(folds + 1, 1)
    path: list[tuple[float, Tensor, Tensor, Tensor]] = []
    for penalty in PENALTIES:
        steps = (CURVATURE * variances + penalty).rsqrt()[:, None, None]
        weights, biases = _solve(scores, head, counted, (weights, biases), steps, penalty)
        logits = torch.tensordot(scores, weights, 1) + biases
        loss = float(head.loss(logits[:, :-1], held_out) @ held_out.sum(0) / held_out.sum())
        path.append((loss, weights[:, -1], biases[-1], logits[:, 0]))
        if len(path) > 2 and loss > path[-2][0] > path[-3][0]:
            break
    _, best, bias, logits = min(path, key=lambda fit: fit[0])
    weight = scales[:, None] * (axes @ best)
    return RidgeFit(weight, bias - centre @ weight, logits[inner_parts == 0])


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
