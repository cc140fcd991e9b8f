"""The fallbacks of `attention` and `attention_varlen`."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor

from paddle_fusion.core.indices import read_offsets
from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import dtype_name, is_empty, needs_gradient, size_of
from paddle_fusion.ops.attention_options import scale_for
from paddle_fusion.ops.blockwise.blocks import attend_in_blocks
from paddle_fusion.ops.blockwise.scores import Band, Packing, Rule

if TYPE_CHECKING:
    from paddle_fusion.ops.attention import Attention, AttentionVarlen


def _attend(rule: Rule, qkv: list[Tensor], mask: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    """q, k and v are already wide."""
    q, k, v = (relayout(x, layout, "bhsd") for x in qkv)
    output, lse = attend_in_blocks(rule, q, k, v, mask)
    output = relayout(output, "bhsd", layout)
    return output.contiguous() if isinstance(output, Tensor) else output, lse


def attend_dense(call: Attention) -> Any:
    q, k, v, mask, layout = call.q, call.k, call.v, call.mask, call.layout
    causal, scale, window, softcap, _ = call.scores
    if is_empty(q) or is_empty(k):
        output = connected_zeros(q.shape, q, k, v, mask)
        heads = relayout(widen(q), layout, "bhsd")
        return (output, connected_zeros(heads.shape[:3], heads) - math.inf) if call.return_lse else output
    if mask is not None:
        # Otherwise each block widens its own part, which saves a copy of the whole mask.
        if dtype_name(mask) != "bool" and (needs_gradient(mask) or not paddle.in_dynamic_mode()):
            mask = widen(mask, q)
        mask = mask.unsqueeze(list(range(4 - len(mask.shape)))) if len(mask.shape) < 4 else mask
    wide = [widen(x) for x in (q, k, v)]
    queries, keys = (size_of(x, layout.index("s")) for x in wide[:2])
    left, right = (None if side is None else min(int(side), 2**31 - 1) for side in window or (None, None))
    right = 0 if causal else right
    band = None if left is None and right is None else Band(keys - queries, left, right)
    rule = Rule(
        queries, scale_for(q, scale), band, softcap and float(softcap), float(call.dropout), call.seed
    )
    output, lse = _attend(rule, wide, mask, layout)
    # Paddle 3.0 cannot start backward from two outputs if one lies on the other's path, so lse is copied.
    return (narrow(output, q), lse.clone()) if call.return_lse else narrow(output, q)


def _attend_tokens(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, visible: Band | Packing | None
) -> Tensor:
    rule = Rule(size_of(q, 0), scale_for(q, scale), visible)
    return _attend(rule, [x.unsqueeze(0) for x in (q, k, v)], None, "bshd")[0].squeeze(0)


def _sequences(x: Tensor, offsets: list[int]) -> list[Tensor | None]:
    """Each sequence, then the rows past the last; None where there are no rows."""
    lengths = [stop - start for start, stop in pairwise([*offsets, x.shape[0]])]
    # One split, since the gradient of every slice would be as large as the whole.
    parts = iter(paddle.split(widen(x), [n for n in lengths if n]))
    return [next(parts) if n else None for n in lengths]


def attend_packed(call: AttentionVarlen) -> Tensor:
    q, k, v, causal, scale = call.q, call.k, call.v, call.scores.causal, call.scores.scale
    if not paddle.in_dynamic_mode():  # the offsets cannot be read
        if is_empty(q) or is_empty(k):
            return connected_zeros(q.shape, q, k, v)
        packing = Packing(call.cu_seqlens_q.astype("int64"), call.cu_seqlens_k.astype("int64"), causal)
        return narrow(_attend_tokens(widen(q), widen(k), widen(v), scale, packing), q)
    q_offsets = read_offsets("cu_seqlens_q", call.cu_seqlens_q, q.shape[0])
    k_offsets = read_offsets("cu_seqlens_k", call.cu_seqlens_k, k.shape[0])
    if is_empty(q) or is_empty(k):
        return connected_zeros(q.shape, q, k, v)
    keys, values = ([*_sequences(x, k_offsets)[:-1], None] for x in (k, v))
    outputs = []
    for query, key, value in zip(_sequences(q, q_offsets), keys, values, strict=True):
        if query is not None and key is not None:
            band = Band(key.shape[0] - query.shape[0], None, 0) if causal else None
            outputs.append(_attend_tokens(query, key, value, scale, band))
        elif query is not None:
            outputs.append(paddle.zeros_like(query))
    output = paddle.concat(outputs)
    if output.stop_gradient and needs_gradient(q, k, v):  # no query met a key
        return connected_zeros(q.shape, q, k, v)
    return narrow(output, q)
