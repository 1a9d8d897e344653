"""Puts each fold's network on the scale of log odds, so that the folds' scores can be pooled."""

import torch
from torch import Tensor

from histovault.training.losses import Head

GAINS = 2.0 ** torch.arange(-3, 1.6, 0.5)
LOG_GAIN_SPREAD = 0.5
"""Of the prior around no change, which keeps a handful of validation patients from deciding much."""


def best_gains(head: Head, base: Tensor, parts: list[Tensor]) -> tuple[Tensor, float]:
    """The factor for each (patients, outputs) part of the logits that suits these patients, and its loss."""
    gains = torch.cartesian_prod(*[GAINS] * len(parts)).reshape(-1, len(parts))
    prior = (gains.log() / LOG_GAIN_SPREAD).square().sum(1) / 2 / (head.weights > 0).sum().clamp(min=1)
    logits = base + torch.einsum("gk,kpo->pgo", gains, torch.stack(parts))
    losses = torch.cat([head.loss(block) for block in logits.split(len(GAINS), dim=1)]) + prior
    return gains[losses.argmin()], float(losses.min())
