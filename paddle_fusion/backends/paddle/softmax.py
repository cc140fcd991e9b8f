from __future__ import annotations

import math

import paddle
from paddle import Tensor

from paddle_fusion.core.precision import connected_zeros, narrow, overwrite, widen
from paddle_fusion.core.tensors import dtype_name, is_empty


def hide(scores: Tensor, hidden: Tensor) -> Tensor:
    return scores.masked_fill(hidden, -math.inf)


def apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """scores + mask, in which a hidden score is -inf even if it was NaN."""
    if dtype_name(mask) == "bool":
        return hide(scores, paddle.logical_not(mask))
    bias = widen(mask, scores)
    return hide(scores + bias, bias == -math.inf)


def softmax_and_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and log-sum-exp over the last axis; zeros and -inf for a row that is all -inf.

    Paddle's own softmax floors scores at -64, hides NaN at some widths and has no answer for such a row.
    """
    peak = scores.detach().max(-1, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0.0)
    shifted = scores - peak
    # Paddle's exp is not 0 at -inf, and is slow where its result is subnormal.
    negligible = shifted < (-700 if dtype_name(scores) == "float64" else -80)
    weights = paddle.exp(shifted.masked_fill(negligible, 0.0)).masked_fill(negligible, 0.0)
    total = weights.sum(-1, keepdim=True)
    blind = total == 0  # not read from the peak, which is finite under Paddle Inference's oneDNN
    total = total + blind.astype(scores.dtype)
    return weights / total, (peak + paddle.log(total)).masked_fill(blind, -math.inf).squeeze(-1)


def masked_softmax(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if is_empty(x):
        return connected_zeros(x.shape, x, mask)
    scores = widen(x) * float(scale)
    return narrow(softmax_and_lse(scores if mask is None else apply_mask(scores, mask))[0], x)


def masked_softmax_(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return overwrite(x, masked_softmax(x, mask, scale))
