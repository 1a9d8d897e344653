"""The spread of (rows, width) vectors."""

import torch
from torch import Tensor


def feature_scales(vectors: Tensor) -> Tensor:
    """What brings each feature to about unit variance, without blowing up those that hardly vary."""
    variances = vectors.var(0, correction=0)
    return (variances + 0.05 * variances.mean()).clamp(min=1e-30).rsqrt() * (variances > 0)


def principal_axes(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Of centred vectors: (width, axes), and the variance along each."""
    if len(vectors) < vectors.shape[1]:
        _, sizes, axes = torch.linalg.svd(vectors.double(), full_matrices=False)
        return axes.T.float(), (sizes.square() / len(vectors)).float()
    variances, axes = torch.linalg.eigh((vectors.T @ vectors / len(vectors)).double())
    return axes.float(), variances.clamp(min=0).float()
