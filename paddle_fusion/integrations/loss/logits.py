"""Lazy logits, which are computed only if they are accessed, and a loss that does not need them.

The logits' tensor is in the autograd graph from the start, as a one-element placeholder until it is accessed.
Gradients take the upper path below. Once the logits have been accessed they take the lower path, so that a
hook on the logits sees the loss's gradient:

                            copies of both -> linear_cross_entropy
    hidden, weight -> _Head                                        -> _Losses
                            the logits ---------------------------
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_fusion.core.autograd import Function, Gradients, record
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.ops.cross_entropy import linear_cross_entropy
from paddle_fusion.ops.native import NO_SECOND_ORDER
from paddle_fusion.ops.softmax import masked_softmax

MAX_ROWS = 2**24  # float32 holds their numbers
_CLIP = 64  # Paddle's cross entropy on a CPU counts no logit as further than this below the largest


@dataclass
class _Operands:
    """Copies, since an optimizer may step before the logits are read."""

    hidden: Tensor
    weight: Tensor
    transposed: bool  # the weight is [vocabulary, hidden]
    logits: Tensor | None = None  # once they have been read; the reader has a copy, and may write to it

    def stand_in(self) -> Tensor:
        return paddle.zeros([1] * self.hidden.ndim, self.hidden.dtype)


class LazyLogits:
    """hidden @ weight. It is no tensor, so code that meets one by another road fails and is never wrong."""

    def __init__(self, hidden: Tensor, weight: Tensor, transposed: bool) -> None:
        self._operands = _Operands(hidden.detach().clone(), weight.detach().clone(), transposed)
        self._hidden, self._weight, self._logits = record(_Head(self._operands), hidden, weight)
        self._weight = self._weight.detach() if weight.stop_gradient else self._weight

    @property
    def is_read(self) -> bool:
        return self._operands.logits is not None

    def read(self) -> Tensor:
        if (operands := self._operands).logits is None:
            operands.logits = paddle.matmul(operands.hidden, operands.weight, transpose_y=operands.transposed)
            operands.logits.clone()._share_underline_tensor_to(self._logits)
        return self._logits

    def row_numbers(self) -> Tensor:
        """Shaped as logits over a vocabulary of 1."""
        shape = self._hidden.shape[:-1]
        return paddle.arange(math.prod(shape), dtype="float32").reshape([*shape, 1])

    def losses(self, row_numbers: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
        """The cross entropy of each of these rows. Both tensors, and the result, end in an axis of 1."""
        rows, ids = row_numbers.astype("int64").squeeze(-1), labels.squeeze(-1)
        hidden = widen(self._hidden).flatten(0, -2).index_select(rows.flatten()).reshape([*rows.shape, -1])
        weight = self._weight.T if self._operands.transposed else self._weight
        losses = linear_cross_entropy(hidden, weight, ids, ignore_index=ignore_index, reduction="none")
        function = _Losses(self._operands, rows.flatten(), ids.flatten().clone(), ignore_index)
        return record(function, losses, self._logits)[0].unsqueeze(-1)


@dataclass
class _Head(Function):
    operands: _Operands
    no_second_order = NO_SECOND_ORDER

    def forward(self, hidden: Tensor, weight: Tensor) -> Sequence[Tensor]:
        self.trains_weight = not weight.stop_gradient
        return self.operands.hidden, self.operands.weight, self.operands.stand_in()

    def backward(self, hidden_grad: Tensor | None, weight_grad: Tensor | None, incoming: Tensor) -> Gradients:
        hidden, weight, transposed = self.operands.hidden, self.operands.weight, self.operands.transposed
        if self.operands.logits is None or incoming.shape != self.operands.logits.shape:  # the stand-in's
            return hidden_grad, weight_grad
        rows, logits_grad = widen(hidden).flatten(0, -2), widen(incoming).flatten(0, -2)
        rows_grad = paddle.matmul(logits_grad, widen(weight), transpose_y=not transposed)
        hidden_grad = _added(hidden_grad, narrow(rows_grad.reshape(hidden.shape), hidden))
        if self.trains_weight:
            pair = (logits_grad, rows) if transposed else (rows, logits_grad)
            weight_grad = _added(weight_grad, narrow(paddle.matmul(*pair, transpose_x=True), weight))
        return hidden_grad, weight_grad


def _added(earlier: Tensor | None, gradient: Tensor) -> Tensor:
    return gradient if earlier is None else gradient.add_(earlier)


@dataclass
class _Losses(Function):
    operands: _Operands
    rows: Tensor
    labels: Tensor
    ignore_index: int
    no_second_order = NO_SECOND_ORDER

    def forward(self, losses: Tensor, logits: Tensor) -> Sequence[Tensor]:
        values, operands = losses.flatten().clone(), self.operands
        clipped = (values > _CLIP).nonzero().flatten()
        for start in range(0, len(clipped), 256):  # rare, so these get their logits and Paddle's own value
            some = clipped[start : start + 256]
            hidden = widen(operands.hidden).flatten(0, -2)[self.rows[some]]
            logits = paddle.matmul(hidden, widen(operands.weight), transpose_y=operands.transposed)
            values[some] = F.cross_entropy(logits, self.labels[some], reduction="none").flatten()
        return [values.reshape(losses.shape)]

    def backward(self, incoming: Tensor) -> Gradients:
        if (logits := self.operands.logits) is None:
            return incoming, self.operands.stand_in()
        flat, counts = widen(logits).flatten(0, -2), self.labels != self.ignore_index
        slopes = masked_softmax(flat.index_select(self.rows))  # and then minus one at each label
        ids = (self.labels.astype("int64") * counts.astype("int64")).unsqueeze(1)
        slopes.put_along_axis_(ids, -1.0, 1, "add")
        slopes.multiply_((incoming.flatten() * counts.astype("float32")).unsqueeze(1))
        gradient = paddle.zeros_like(flat).index_add_(self.rows, 0, slopes)
        return paddle.zeros_like(incoming), narrow(gradient.reshape(logits.shape), logits)
