"""From a loss for each token to the loss that was asked for."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.precision import narrow
from paddle_fusion.core.tensors import UNKNOWN


def reduce_losses(
    losses: Tensor, hidden: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    """`losses` is flat, in float32 or better, and 0 where a label is ignored."""
    if reduction == "none":
        return narrow(
            losses.reshape(paddle.shape(labels) if UNKNOWN in labels.shape else labels.shape), hidden
        )
    total = losses.sum()
    if reduction == "mean":
        total = total / (labels != ignore_index).astype(total.dtype).sum().clip(min=1)
    return narrow(total, hidden)
