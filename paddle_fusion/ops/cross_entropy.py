"""`linear_cross_entropy`: a fused LM head and cross entropy that does not store the logits."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.autograd import Function, Gradients, record
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.indices import check_ids
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.precision import connected_zeros, nan_where, narrow, widen
from paddle_fusion.core.tensors import (
    INDEX_DTYPES,
    UNKNOWN,
    count_up,
    is_empty,
    size_of,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import Inputs, NativeOp, Run, run_custom_op
from paddle_fusion.ops.softmax import softmax_and_lse

_CHUNK_LOGITS = 2**21  # 8 MiB of float32
_MIN_VOCAB_CHUNK = 256


@untraced
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """cross_entropy(hidden @ weight, labels), in chunks: neither pass holds all the logits.

    `hidden` is [..., width], `weight` [width, vocabulary] and `labels` [...]. `reduction` is "mean", "sum"
    or "none". A label equal to `ignore_index` has loss 0 and is left out of the mean, which is 0 if all are.
    """
    return LinearCrossEntropy.run(hidden, weight, labels, ignore_index, checks.lowered(reduction))


class LinearCrossEntropy(Operator, name="linear_cross_entropy"):
    hidden: Tensor
    weight: Tensor
    labels: Tensor
    ignore_index: int
    reduction: str

    native_is_direct = False

    def check(self) -> None:
        hidden, weight = self.hidden, self.weight
        checks.tensor("hidden", hidden, ranks=range(2, 7))
        checks.tensor("weight", weight, ranks=(2,))
        checks.shape("weight", weight, [hidden.shape[-1], UNKNOWN], "[hidden's width, vocabulary]")
        if 0 in weight.shape:
            raise ValueError(f"weight has shape {list(weight.shape)}; expected no empty axis")
        checks.tensor("labels", self.labels, INDEX_DTYPES)
        checks.shape("labels", self.labels, hidden.shape[:-1], "one label per row of hidden")
        checks.integer("ignore_index", self.ignore_index, -(2**31))
        if self.ignore_index >= 2**31:
            raise ValueError(f"ignore_index is {self.ignore_index}; expected one that fits int32")
        checks.choice("reduction", self.reduction, ("mean", "sum", "none"))

    def native(self, run: Run) -> Tensor:
        hidden, weight = self.hidden, self.weight
        rows, labels = hidden.reshape([-1, weight.shape[0]]), self.labels.flatten()
        options = int(self.ignore_index), not hidden.stop_gradient, not weight.stop_gradient
        if run is not run_custom_op and not weight.is_contiguous() and weight.T.is_contiguous():
            return self._reduce(run(_TRANSPOSED, (rows, weight.T, labels), options)[0])  # a tied embedding
        return self._reduce(run(_CROSS_ENTROPY, (rows, weight, labels), options)[0])

    def fallback(self) -> Tensor:
        hidden, weight = self.hidden, self.weight
        if is_empty(hidden):
            return connected_zeros(self.labels.shape if self.reduction == "none" else [], hidden, weight)
        ids = self.labels.flatten().astype("int64")
        ignored = ids == self.ignore_index
        ids = masked_fill(ids, ignored, 0)
        check_ids("labels", ids, weight.shape[1])
        rows, head = widen(hidden).reshape([-1, size_of(weight, 0)]), widen(weight, hidden)
        if paddle.in_dynamic_mode():
            losses = record(_Chunked(), rows, head, ids)[0]
        else:  # a saved graph cannot hold a Python backward, so here the logits are whole
            logits = paddle.matmul(rows, head)
            losses = softmax_and_lse(logits)[1] - _at_labels(logits, ids, 0)
        # On an accelerator the labels were not read, so a bad one shows as NaN.
        losses = nan_where((ids < 0) | (ids >= weight.shape[1]), losses)
        return self._reduce(masked_fill(losses, ignored, 0.0))

    def _reduce(self, losses: Tensor) -> Tensor:
        """`losses` is flat, in float32 or better, and 0 where a label is ignored."""
        labels = self.labels
        if self.reduction == "none":
            shape = paddle.shape(labels) if UNKNOWN in labels.shape else labels.shape
            return narrow(losses.reshape(shape), self.hidden)
        total = losses.sum()
        if self.reduction == "mean":
            total = total / (labels != self.ignore_index).astype(total.dtype).sum().clip(min=1)
        return narrow(total, self.hidden)


def _with_lse(inputs: Inputs, outputs: Sequence[Tensor]) -> Inputs:
    return *inputs, outputs[1]


_CROSS_ENTROPY = NativeOp(kernels.linear_cross_entropy, kernels.linear_cross_entropy_grad, _with_lse)
_TRANSPOSED = NativeOp(kernels.transposed_cross_entropy, kernels.transposed_cross_entropy_grad, _with_lse)


def _is_label(logits: Tensor, ids: Tensor, first: int) -> Tensor:
    return count_up(logits.shape[1], ids) == (ids - first).unsqueeze(1)


def _at_labels(logits: Tensor, ids: Tensor, first: int) -> Tensor:
    """Each row's logit for its label, or 0 if that is not among those from `first` on."""
    return masked_fill(logits, ~_is_label(logits, ids, first), 0.0).sum(1)


def _chunks(rows: Tensor, head: Tensor) -> Iterator[tuple[int, Tensor]]:
    step = max(_MIN_VOCAB_CHUNK, _CHUNK_LOGITS // rows.shape[0])
    for first in range(0, head.shape[1], step):
        yield first, head[:, first : first + step].contiguous()


class _Chunked(Function):
    """Cross entropy over chunks of the vocabulary. Backward forms each chunk's logits again."""

    def forward(self, rows: Tensor, head: Tensor, ids: Tensor) -> Sequence[Tensor]:
        lses, picked = [], []
        for first, vocab_chunk in _chunks(rows, head):
            logits = paddle.matmul(rows, vocab_chunk)
            lses.append(softmax_and_lse(logits)[1])
            picked.append(_at_labels(logits, ids, first))
        self.save(rows, head, ids)
        self.trains = (not rows.stop_gradient, not head.stop_gradient)
        self.lse = softmax_and_lse(paddle.stack(lses, axis=1))[1]
        return [self.lse - functools.reduce(paddle.add, picked)]

    def backward(self, incoming: Tensor) -> Gradients:
        rows, head, ids = self.saved()
        lse, (rows_train, head_trains) = self.lse, self.trains
        if paddle.is_grad_enabled():  # a second-order gradient also flows through the normaliser
            lse = softmax_and_lse(paddle.matmul(rows, head))[1]
        rows_grad, head_grads = paddle.zeros_like(rows), []
        for first, vocab_chunk in _chunks(rows, head):
            logits = paddle.matmul(rows, vocab_chunk)
            softmax = paddle.exp(logits - lse.unsqueeze(1))
            logits_grad = (softmax - _is_label(logits, ids, first).astype(rows.dtype)) * incoming.unsqueeze(1)
            if rows_train:
                rows_grad = rows_grad + paddle.matmul(logits_grad, vocab_chunk, transpose_y=True)
            if head_trains:
                head_grads.append(paddle.matmul(rows, logits_grad, transpose_x=True))
        return rows_grad if rows_train else None, paddle.concat(head_grads, 1) if head_trains else None
