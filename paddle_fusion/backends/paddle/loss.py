"""Cross entropy over chunks of the vocabulary. Backward forms each chunk's logits again."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.backends.paddle.reduction import reduce_losses
from paddle_fusion.backends.paddle.softmax import softmax_and_lse
from paddle_fusion.core.indices import check_ids
from paddle_fusion.core.precision import connected_zeros, nan_where, widen, without_amp
from paddle_fusion.core.tensors import count_up, is_empty, size_of

_CHUNK_LOGITS = 2**21  # 8 MiB of float32
_MIN_CHUNK_WORDS = 256


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    if is_empty(hidden):
        return connected_zeros(labels.shape if reduction == "none" else [], hidden, weight)
    ids = labels.flatten().astype("int64")
    ignored = ids == ignore_index
    ids = ids.masked_fill(ignored, 0)
    check_ids("labels", ids, weight.shape[1])
    rows, head = widen(hidden).reshape([-1, size_of(weight, 0)]), widen(weight, hidden)
    if paddle.in_dynamic_mode():
        losses = _Chunked.apply(rows, head, ids)
    else:  # a saved graph cannot hold a Python backward, so here the logits are whole
        logits = paddle.matmul(rows, head)
        losses = softmax_and_lse(logits)[1] - _at_labels(logits, ids, 0)
    # On an accelerator the labels were not read, so a bad one shows as NaN.
    losses = nan_where((ids < 0) | (ids >= weight.shape[1]), losses)
    return reduce_losses(losses.masked_fill(ignored, 0.0), hidden, labels, ignore_index, reduction)


def _is_label(logits: Tensor, ids: Tensor, first: int) -> Tensor:
    return count_up(logits.shape[1], ids) == (ids - first).unsqueeze(1)


def _at_labels(logits: Tensor, ids: Tensor, first: int) -> Tensor:
    """Each row's logit for its label, or 0 if that is not among the words from `first` on."""
    return logits.masked_fill(~_is_label(logits, ids, first), 0.0).sum(1)


def _chunks(rows: Tensor, head: Tensor) -> Iterator[tuple[int, Tensor]]:
    step = max(_MIN_CHUNK_WORDS, _CHUNK_LOGITS // rows.shape[0])
    for first in range(0, head.shape[1], step):
        yield first, head[:, first : first + step].contiguous()


class _Chunked(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        lses, picked = [], []
        for first, words in _chunks(rows, head):
            logits = paddle.matmul(rows, words)
            lses.append(softmax_and_lse(logits)[1])
            picked.append(_at_labels(logits, ids, first))
        ctx.save_for_backward(rows, head, ids)
        ctx.trains = (not rows.stop_gradient, not head.stop_gradient)
        ctx.lse = softmax_and_lse(paddle.stack(lses, axis=1))[1]
        return ctx.lse - functools.reduce(paddle.add, picked)

    @staticmethod
    @without_amp
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        rows, head, ids = ctx.saved_tensor()
        lse, (rows_train, head_trains) = ctx.lse, ctx.trains
        if paddle.is_grad_enabled():  # a second-order gradient also flows through the normaliser
            lse = softmax_and_lse(paddle.matmul(rows, head))[1]
        rows_grad, head_grads = paddle.zeros_like(rows), []
        for first, words in _chunks(rows, head):
            logits = paddle.matmul(rows, words)
            softmax = paddle.exp(logits - lse.unsqueeze(1))
            logits_grad = (softmax - _is_label(logits, ids, first).astype(rows.dtype)) * incoming.unsqueeze(1)
            if rows_train:
                rows_grad = rows_grad + paddle.matmul(logits_grad, words, transpose_y=True)
            if head_trains:
                head_grads.append(paddle.matmul(rows, logits_grad, transpose_x=True))
        return rows_grad if rows_train else None, paddle.concat(head_grads, 1) if head_trains else None, None
