"""Self-attention in time and memory linear in the length (Xiong et al. 2021)."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, scaled_dot_product_attention

INVERSE_STEPS = 6
EXACT_TOKENS_PER_LANDMARK = 8
"""Up to here, exact attention costs less than inverting the landmarks' kernel."""


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, landmarks: int) -> Tensor:
    """Attention over (bags, heads, tokens, width), where `mask` marks each bag's leading real tokens.

    A short bag gets the exact attention that the others approximate.
    """
    lengths, most_exact = mask.sum(1), EXACT_TOKENS_PER_LANDMARK * landmarks
    if mask.shape[1] <= most_exact:
        return scaled_dot_product_attention(query, key, value, mask[:, None, None])
    result = torch.zeros_like(value)
    short = lengths <= most_exact
    if short.any():
        place = short, slice(None), slice(most_exact)
        result[place] = attend(query[place], key[place], value[place], mask[short, :most_exact], landmarks)
    # Landmarks are means over a bag's own tokens, so only bags of one length go together.
    for length in lengths[~short].unique().tolist():
        rows = lengths == length if len(lengths) > 1 else slice(None)
        result[rows, :, :length] = _approximate(
            query[rows, :, :length], key[rows, :, :length], value[rows, :, :length], landmarks
        )
    return result


def _approximate(query: Tensor, key: Tensor, value: Tensor, landmarks: int) -> Tensor:
    width = query.shape[-1]
    query_marks, key_marks = (adaptive_avg_pool2d(part, (landmarks, width)) for part in (query, key))
    summaries = scaled_dot_product_attention(query_marks, key, value)
    with torch.autocast(query.device.type, enabled=False):
        kernel = (query_marks.float() @ key_marks.float().mT / width**0.5).softmax(-1)
        summaries = _pseudo_inverse(kernel) @ summaries.float()
    return scaled_dot_product_attention(query, key_marks, summaries.to(query.dtype))


def _pseudo_inverse(kernel: Tensor) -> Tensor:
    """The paper's iteration. The scale is each matrix's own, or bags would depend on their batch."""
    identity = torch.eye(kernel.shape[-1], device=kernel.device)
    inverse = kernel.mT / kernel.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(INVERSE_STEPS):
        product = kernel @ inverse
        inverse = (
            inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
        )
    return inverse
