"""The operators behind `nn.KVCache`. A cache is a pair of [B, Hk, capacity, D] buffers."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.tensors import UNKNOWN, dtype_name, is_empty, needs_gradient
from paddle_fusion.ops.attention import Window, attention, check_heads, check_options
from paddle_fusion.ops.rope import check_merged, check_tables, rope, split_merged


def _check_buffers(name: str, x: Tensor, keys: Tensor, values: Tensor) -> None:
    checks.tensor("keys", keys, ranks=(4,))
    checks.tensor("values", values, (dtype_name(keys),))
    checks.shape("values", values, keys.shape, "the shape of keys")
    if x.dtype != keys.dtype:
        raise TypeError(f"{name} has dtype {dtype_name(x)}; expected the cache's, {dtype_name(keys)}")


def _check_rope_append(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    keys: Tensor,
    values: Tensor,
    start: int,
    num_heads: int,
    groups: int,
    interleaved: bool,
) -> None:
    checks.tensor("qkv", qkv, ranks=(3,))
    _check_buffers("qkv", qkv, keys, values)
    batch, kv_heads, capacity, head_dim = keys.shape
    checks.integer("num_heads", num_heads, 1)
    why = f"for the cache's batch and {num_heads} + 2 x {kv_heads} heads of {head_dim}"
    checks.shape("qkv", qkv, [batch, UNKNOWN, (num_heads + 2 * kv_heads) * head_dim], why)
    check_merged(qkv, num_heads, kv_heads, groups)
    check_heads("the cache", num_heads, kv_heads)
    checks.flag("interleaved", interleaved)
    if cos is not None or sin is not None:
        check_tables((batch, qkv.shape[1], head_dim), cos, sin, position_ids, "bshd")
    elif position_ids is not None:
        raise ValueError("position_ids was given without cos and sin; expected all three or no positions")
    checks.integer("start", start)
    if start + qkv.shape[1] > capacity:
        raise ValueError(
            f"start is {start}; expected room for {qkv.shape[1]} tokens in a cache of {capacity}"
        )
    if needs_gradient(qkv, cos, sin):
        raise ValueError("qkv needs a gradient, which a cache cannot carry; generate under paddle.no_grad()")


def _compose_rope_append(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    keys: Tensor,
    values: Tensor,
    start: int,
    num_heads: int,
    groups: int,
    interleaved: bool,
) -> Tensor:
    q, k, v = split_merged(qkv, num_heads, keys.shape[1], groups)
    if cos is not None:
        q, k = rope(q, k, cos, sin, position_ids, interleaved=interleaved)
    write_rows(keys, k, start)
    write_rows(values, v, start)
    return q


def write_rows(buffer: Tensor, rows: Tensor, start: int) -> None:
    """Stores [B, S, Hk, D] rows in a cache buffer, from token `start` on."""
    if not is_empty(rows):
        buffer[:, :, start : start + rows.shape[1]] = rows.detach().transpose([0, 2, 1, 3])


def _check_cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    length: int,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> None:
    checks.tensor("q", q, ranks=(4,))
    _check_buffers("q", q, keys, values)
    batch, kv_heads, capacity, head_dim = keys.shape
    checks.shape("q", q, [batch, UNKNOWN, UNKNOWN, head_dim], "the cache's batch and head size")
    check_heads("the cache", q.shape[2], kv_heads)
    checks.integer("length", length)
    if length > capacity:
        raise ValueError(f"length is {length}; expected at most the cache's capacity, {capacity}")
    checks.mask(mask, [batch, q.shape[2], q.shape[1], length])
    check_options(causal, scale, window, softcap)


def _compose_cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    length: int,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> Tensor:
    k, v = (buffer[:, :, :length].transpose([0, 2, 1, 3]) for buffer in (keys, values))
    return attention(q, k, v, mask, causal=causal, scale=scale, window=window, softcap=softcap).flatten(2)


def _check_append_attention(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    start: int,
    num_heads: int,
    groups: int,
    interleaved: bool,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> None:
    _check_rope_append(qkv, cos, sin, position_ids, keys, values, start, num_heads, groups, interleaved)
    checks.mask(mask, [qkv.shape[0], num_heads, qkv.shape[1], start + qkv.shape[1]])
    check_options(causal, scale, window, softcap)


def _compose_append_attention(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    start: int,
    num_heads: int,
    groups: int,
    interleaved: bool,
    *options: Any,
) -> Tensor:
    q = ROPE_APPEND.run(qkv, cos, sin, position_ids, keys, values, start, num_heads, groups, interleaved)
    return CACHED_ATTENTION.run(q, keys, values, mask, start + qkv.shape[1], *options)


# Splits qkv [B, S, width], rotates, and stores k and v from token `start`. -> q [B, S, H, D]
ROPE_APPEND = Operator(_check_rope_append, _compose_rope_append)
# Attends q [B, S, H, D] to the cache's first `length` tokens. -> [B, S, H * D]
CACHED_ATTENTION = Operator(_check_cached_attention, _compose_cached_attention)
# Both, in one call.
APPEND_ATTENTION = Operator(_check_append_attention, _compose_append_attention)
