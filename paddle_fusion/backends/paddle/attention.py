"""Attention in blocks of query rows, so that memory is linear in length, in backward too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.backends.indices import read_offsets
from paddle_fusion.backends.paddle.precision import connected_zeros, widen
from paddle_fusion.backends.paddle.softmax import apply_mask, softmax_and_lse
from paddle_fusion.layouts import relayout
from paddle_fusion.tensors import UNKNOWN, is_empty, needs_gradient, size_of

_BLOCK_SCORES = 2**21  # 8 MiB of float32 scores at a time
_MIN_BLOCK_ROWS = 16


def _mix(x: Tensor) -> Tensor:
    """The 32-bit hash of custom_ops/cpu/dropout.h, on int64 tensors."""
    for _ in range(2):
        x = paddle.bitwise_xor(x, x // 2**16) * paddle.full_like(x, 0x45D9F3B) % 2**32
    return paddle.bitwise_xor(x, x // 2**16)


def _count(x: Tensor, axis: int) -> Tensor:
    """0, 1, ... along an axis of a rank-4 tensor, on its device and shaped to broadcast against it."""
    line = x.detach()[tuple(slice(None) if i == axis else slice(1) for i in range(4))]
    return paddle.ones_like(line, dtype="int64").cumsum(axis) - 1


@dataclass(frozen=True)
class _Rule:
    """How scores are formed. Query i sees the keys from i + shift - left to i + shift + right."""

    scale: float
    softcap: float | None
    dropout: float
    seed: Tensor | None
    left: int | None
    right: int | None
    shift: int | Tensor
    queries: int | Tensor

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, first_query: int = 0, first_key: int = 0
    ) -> tuple[Tensor, Tensor]:
        """One block: q [B, H, S, D] and k, v [B, Hk, K, D] -> output and log-sum-exp."""
        heads, kv_heads, head_size = q.shape[1], k.shape[1], q.shape[3]
        rows, keys = size_of(q, 2), size_of(k, 2)
        # A group's query heads become rows of one product, so k and v are never repeated.
        grouped = (q * self.scale).reshape([0, kv_heads, -1, head_size])
        scores = paddle.matmul(grouped, k, transpose_y=True).reshape([0, heads, rows, keys])
        if self.softcap:
            scores = paddle.tanh(scores / self.softcap) * self.softcap
        if mask is not None:
            scores = apply_mask(scores, mask)
        if self.left is not None or self.right is not None:
            ahead = (
                _count(k, 2).transpose([0, 1, 3, 2]) - _count(q, 2) + (first_key - first_query - self.shift)
            )
            if self.left is not None:
                scores = scores.masked_fill(ahead < -self.left, -math.inf)
            if self.right is not None:
                scores = scores.masked_fill(ahead > self.right, -math.inf)
        weights, lse = softmax_and_lse(scores)
        if self.dropout:
            weights = weights * widen(self._kept(scores, first_query, first_key), q) / (1 - self.dropout)
        output = paddle.matmul(weights.reshape([0, kv_heads, -1, keys]), v)
        return output.reshape([0, heads, rows, head_size]), lse

    def _kept(self, scores: Tensor, first_query: int, first_key: int) -> Tensor:
        row = (_count(scores, 0) * scores.shape[1] + _count(scores, 1)) * self.queries + _count(scores, 2)
        row_key = _mix((_mix(self.seed) + row + first_query) % 2**32)
        key = _count(scores, 3) + first_key
        draws = _mix((row_key + key * paddle.full_like(key, 0x3C6EF35F)) % 2**32)
        return draws // 256 >= int(self.dropout * 2**24)

    def blocks(self, q: Tensor, k: Tensor) -> list[tuple[slice, slice]]:
        """Runs of queries, each with the run of keys (never empty) that it may see."""
        keys = k.shape[2]
        step = max(_MIN_BLOCK_ROWS, _BLOCK_SCORES // (q.shape[0] * q.shape[1] * keys))
        spans = []
        for start in range(0, self.queries, step):
            stop = min(start + step, self.queries)
            first = 0 if self.left is None else min(max(start + self.shift - self.left, 0), keys - 1)
            last = keys if self.right is None else min(max(stop + self.shift + self.right, first + 1), keys)
            spans.append((slice(start, stop), slice(first, last)))
        return spans


def _mask_index(mask: Tensor, rows: slice, keys: slice) -> tuple[slice, ...]:
    whole = slice(None)
    return whole, whole, rows if mask.shape[2] > 1 else whole, keys if mask.shape[3] > 1 else whole


def _cut(inputs: tuple[Tensor | None, ...], rows: slice, keys: slice) -> list[Any]:
    q, k, v, mask = inputs
    assert q is not None and k is not None and v is not None
    return [
        q[:, :, rows],
        k[:, :, keys],
        v[:, :, keys],
        None if mask is None else mask[_mask_index(mask, rows, keys)],
    ]


def _attend_blocks(rule: _Rule, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
    results = [
        rule.attend(*_cut(inputs, rows, keys), first_query=rows.start, first_key=keys.start)  # type: ignore[misc]
        for rows, keys in rule.blocks(*inputs[:2])
    ]
    output, lse = (paddle.concat(parts, axis=2) for parts in zip(*results, strict=True))
    return output, lse


class _Recomputed(paddle.autograd.PyLayer):
    """Keeps only the inputs, and forms each block's scores again in backward."""

    @staticmethod
    def forward(ctx: Any, rule: _Rule, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.rule, ctx.wanted = (
            rule,
            [i for i, x in enumerate(inputs) if x is not None and not x.stop_gradient],
        )
        ctx.save_for_backward(*(x for x in inputs if x is not None))
        return _attend_blocks(rule, *inputs)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, second_order = ctx.saved_tensor(), paddle.is_grad_enabled()
        inputs = (*saved, None)[:4]
        totals = {i: paddle.zeros_like(inputs[i]) for i in ctx.wanted}
        for rows, keys in ctx.rule.blocks(*inputs[:2]):
            with paddle.set_grad_enabled(True), paddle.amp.auto_cast(enable=False):
                block = _cut(inputs, rows, keys)
                if not second_order:
                    for i in ctx.wanted:
                        block[i] = block[i].detach()
                        block[i].stop_gradient = False
                results = ctx.rule.attend(*block, rows.start, keys.start)
                incoming = (output_grad[:, :, rows], lse_grad[:, :, rows])
                live = [i for i in range(2) if not results[i].stop_gradient]
                gradients = paddle.grad(
                    [results[i] for i in live],
                    [block[i] for i in ctx.wanted],
                    [incoming[i] for i in live],
                    create_graph=second_order,
                )
            for i, gradient in zip(ctx.wanted, gradients, strict=True):
                index = (
                    _mask_index(inputs[3], rows, keys)
                    if i == 3
                    else (slice(None), slice(None), keys if i else rows)
                )
                totals[i][index] = totals[i][index] + gradient
        return tuple(totals.get(i) for i in range(len(saved)))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    dropout: float,
    layout: str,
    return_lse: bool,
) -> Any:
    if is_empty(q) or is_empty(k):
        output = connected_zeros(q.shape, q, k, v, mask)
        rows = [q.shape[layout.index(axis)] for axis in "bhs"]
        return (output, widen(connected_zeros(rows, q)) - math.inf) if return_lse else output
    dtype = q.dtype
    q, k, v = (relayout(widen(x), layout, "bhsd") for x in (q, k, v))
    if mask is not None:
        mask = mask.unsqueeze(list(range(4 - len(mask.shape)))) if len(mask.shape) < 4 else mask
        mask = mask if mask.stop_gradient else widen(mask, q)
    left, right = (None if reach is None else min(int(reach), 2**31 - 1) for reach in window or (None, None))
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    queries = size_of(q, 2)
    rule = _Rule(
        scale,
        softcap and float(softcap),
        float(dropout),
        seed,
        left,
        0 if causal else right,
        size_of(k, 2) - queries,
        queries,
    )
    if UNKNOWN in (*q.shape, *k.shape) or len(rule.blocks(q, k)) == 1:
        output, lse = rule.attend(q, k, v, mask)
    elif isinstance(q, Tensor) and needs_gradient(q, k, v, mask):
        output, lse = _Recomputed.apply(rule, q, k, v, mask)
    else:
        output, lse = _attend_blocks(rule, q, k, v, mask)
    output = relayout(output, "bhsd", layout).astype(dtype)
    output = output.contiguous() if isinstance(output, Tensor) else output
    return (output, lse) if return_lse else output


def _varlen_mask(q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, causal: bool) -> Tensor:
    """The packing as a dense [S, K] mask, for a static graph, which cannot read the offsets."""

    def locate(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        tokens, offsets = paddle.arange(size_of(x, 0), dtype="int64"), offsets.astype("int64")
        sequence = paddle.searchsorted(offsets, tokens, right=True)
        end = paddle.gather(offsets, sequence.clip(max=size_of(offsets, 0) - 1))
        return sequence, end - tokens  # tokens left in its sequence: at most 0 past the last offset

    (q_sequence, q_left), (k_sequence, k_left) = locate(q, cu_seqlens_q), locate(k, cu_seqlens_k)
    visible = (q_sequence.unsqueeze(1) == k_sequence) & (k_left > 0)
    return visible & (k_left >= q_left.unsqueeze(1)) if causal else visible


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        q, k, v = (x.unsqueeze(0) for x in (q, k, v))
        return attention(q, k, v, mask, None, causal, scale, None, None, 0.0, "bshd", False).squeeze(0)

    if not isinstance(cu_seqlens_q, Tensor) or not isinstance(q, Tensor):
        return attend(q, k, v, _varlen_mask(q, k, cu_seqlens_q, cu_seqlens_k, causal), False)
    q_offsets = read_offsets("cu_seqlens_q", cu_seqlens_q, q.shape[0])
    k_offsets = read_offsets("cu_seqlens_k", cu_seqlens_k, k.shape[0])
    if is_empty(q) or not q_offsets[-1] or not k_offsets[-1]:
        return connected_zeros(q.shape, q, k, v)

    def sequences(x: Tensor, offsets: list[int]) -> list[Tensor | None]:
        # One split, since the gradient of every slice would be as large as the whole.
        lengths = [stop - start for start, stop in pairwise([*offsets, x.shape[0]])]
        parts = iter(paddle.split(widen(x), [n for n in lengths if n]))
        return [next(parts) if n else None for n in lengths]

    keys, values = ([*sequences(x, k_offsets)[:-1], None] for x in (k, v))
    outputs = [
        paddle.zeros_like(query) if key is None else attend(query, key, value, None, causal)
        for query, key, value in zip(sequences(q, q_offsets), keys, values, strict=True)
        if query is not None
    ]
    return (paddle.concat(outputs) + connected_zeros([], widen(q), k, v)).astype(q.dtype)
