"""Attention on one block of queries and keys, laid out [B, H, S, D]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import paddle
from paddle import Tensor

from paddle_fusion.core.portable import either
from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import count_up, size_of
from paddle_fusion.ops.blockwise.dropout import kept
from paddle_fusion.ops.softmax import apply_mask, hide, softmax_and_lse

Index: TypeAlias = int | Tensor  # a tensor where a static graph does not know it


@dataclass(frozen=True)
class Band:
    """Query i sees the keys from i + shift - left to i + shift + right. None is unlimited."""

    shift: Index
    left: int | None
    right: int | None

    def bounds(self, queries: Index) -> tuple[Index | None, Index | None]:
        """The first and the last key that each query sees."""
        own = queries + self.shift
        return (
            None if self.left is None else own - self.left,
            None if self.right is None else own + self.right,
        )


@dataclass(frozen=True)
class Packing:
    """Each query sees the keys of its own sequence."""

    query_offsets: Tensor
    key_offsets: Tensor
    causal: bool

    def bounds(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        rows = queries.flatten()
        following = paddle.searchsorted(self.query_offsets, rows, right=True)
        # Past the last offset, a sequence starts where it ends.
        end = paddle.minimum(following, paddle.shape(self.key_offsets)[0].astype("int64") - 1)
        first, stop = paddle.gather(self.key_offsets, following - 1), paddle.gather(self.key_offsets, end)
        last = stop - 1
        if self.causal:
            last = paddle.minimum(last, stop - paddle.gather(self.query_offsets, end) + rows)
        return first.unsqueeze(1), last.unsqueeze(1)


def _count(x: Tensor, axis: int) -> Tensor:
    """0, 1, ... along an axis of a rank-4 tensor, on its device and shaped to broadcast against it."""
    if isinstance(x, Tensor):
        return count_up(x.shape[axis], x).reshape([-1 if i == axis else 1 for i in range(4)])
    line = x.detach()[tuple(slice(None) if i == axis else slice(1) for i in range(4))]
    return paddle.ones_like(line, dtype="int64").cumsum(axis) - 1


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[B, H, S, N] -> [B, Hk, H / Hk * S, N]: a group's heads become rows, so k and v are never repeated."""
    return x.reshape([0, size_of(k, 1), -1, size_of(x, 3)])


def _per_head(x: Tensor, k: Tensor, transpose: bool = False) -> Tensor:
    """Each head of x [B, H, S, N] times its group's matrix in k [B, Hk, ., .]."""
    product = paddle.matmul(_grouped(x, k), k, transpose_y=transpose)
    return product.reshape([0, size_of(x, 1), size_of(x, 2), size_of(k, 2 if transpose else 3)])


@dataclass(frozen=True)
class Rule:
    """How one call forms its scores. `queries` is the whole call's count."""

    queries: Index
    scale: float
    visible: Band | Packing | None
    softcap: float | None = None
    dropout: float = 0.0
    seed: Tensor | None = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, first_query: Index = 0, first_key: int = 0
    ) -> tuple[Tensor, Tensor]:
        """q [B, H, S, D] and k, v [B, Hk, K, D] -> output and log-sum-exp."""
        scores = self._scores(q, k)
        weights, lse = softmax_and_lse(self._masked(scores, mask, first_query, first_key))
        if self.dropout:
            weights = weights * self._dropout_factors(scores, first_query, first_key)
        return _per_head(weights, v), lse

    def gradients(
        self, inputs: Sequence[Tensor], d_output: Tensor, d_lse: Tensor, first_query: int, first_key: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The backward of `attend`: gradients of q, k, v and the masked scores. Itself differentiable."""
        q, k, v = inputs[:3]
        mask = inputs[3] if len(inputs) > 3 else None
        scores = self._scores(q, k)
        p, _ = softmax_and_lse(self._masked(scores, mask, first_query, first_key))
        weights, d_p = p, _per_head(d_output, v, transpose=True)
        if self.dropout:
            factors = self._dropout_factors(scores, first_query, first_key)
            weights, d_p = p * factors, d_p * factors
        d_masked = p * (d_p - ((p * d_p).sum(-1) - d_lse).unsqueeze(-1))
        d_scores = d_masked * (1 - paddle.square(scores / self.softcap)) if self.softcap else d_masked
        d_k, d_v = (
            paddle.matmul(_grouped(a, k), _grouped(b, k), transpose_x=True)
            for a, b in ((d_scores, q * self.scale), (weights, d_output))
        )
        return _per_head(d_scores, k) * self.scale, d_k, d_v, d_masked

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = _per_head(q * self.scale, k, transpose=True)
        return paddle.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def _masked(self, scores: Tensor, mask: Tensor | None, first_query: Index, first_key: int) -> Tensor:
        scores = scores if mask is None else apply_mask(scores, mask)
        if self.visible is None:
            return scores
        key = _count(scores, 3) + first_key
        first, last = self.visible.bounds(_count(scores, 2) + first_query)
        outside = last < key if first is None else key < first  # an MLU has `<` for int64, and no `>`
        return hide(scores, outside if first is None or last is None else either(outside, last < key))

    def _dropout_factors(self, scores: Tensor, first_query: Index, first_key: int) -> Tensor:
        head = _count(scores, 0) * size_of(scores, 1) + _count(scores, 1)
        row = head * self.queries + _count(scores, 2) + first_query
        survives = kept(self.seed, row, _count(scores, 3) + first_key, self.dropout)
        return widen(survives, scores) / (1 - self.dropout)
