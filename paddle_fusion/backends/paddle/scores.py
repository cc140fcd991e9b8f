"""Attention on one block of queries and keys, laid out [B, H, S, D]."""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle
from paddle import Tensor

from paddle_fusion.backends.paddle.dropout import kept
from paddle_fusion.backends.paddle.precision import widen
from paddle_fusion.backends.paddle.softmax import apply_mask, hide, softmax_and_lse
from paddle_fusion.tensors import size_of

Index = int | Tensor  # a tensor where a static graph does not know it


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
    line = x.detach()[tuple(slice(None) if i == axis else slice(1) for i in range(4))]
    return paddle.ones_like(line, dtype="int64").cumsum(axis) - 1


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
        heads, kv_heads, rows, keys, size = (size_of(*at) for at in ((q, 1), (k, 1), (q, 2), (k, 2), (q, 3)))
        # A group's query heads become rows of one product, so k and v are never repeated.
        grouped = (q * self.scale).reshape([0, kv_heads, -1, size])
        scores = paddle.matmul(grouped, k, transpose_y=True).reshape([0, heads, rows, keys])
        if self.softcap:
            scores = paddle.tanh(scores / self.softcap) * self.softcap
        if mask is not None:
            scores = apply_mask(scores, mask)
        if self.visible or self.dropout:
            query, key = _count(scores, 2) + first_query, _count(scores, 3) + first_key
        if self.visible:
            first, last = self.visible.bounds(query)
            outside = key > last if first is None else key < first
            scores = hide(scores, outside if first is None or last is None else outside | (key > last))
        weights, lse = softmax_and_lse(scores)
        if self.dropout:
            row = (_count(scores, 0) * heads + _count(scores, 1)) * self.queries + query
            weights = weights * widen(kept(self.seed, row, key, self.dropout), q) / (1 - self.dropout)
        output = paddle.matmul(weights.reshape([0, kv_heads, -1, keys]), v)
        return output.reshape([0, heads, rows, size]), lse
