"""The attention that every family's layers come down to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.integrations.masks import Sight
from paddle_fusion.integrations.tables import Tables
from paddle_fusion.nn.cache import KVCache
from paddle_fusion.ops.attention import attention, attention_varlen
from paddle_fusion.ops.rope import rope_qkv, split_merged


def split_heads(
    qkv: Tensor, tables: Tables | None, heads: int, kv_heads: int, groups: int = 1, interleaved: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """[B, S, width] -> rotated q, k and v, each [B, S, heads, D]."""
    if tables is None:
        return split_merged(qkv, heads, kv_heads, groups)
    return rope_qkv(
        qkv, *tables, num_heads=heads, num_kv_heads=kv_heads, groups=groups, interleaved=interleaved
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, sight: Sight, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """[B, S, H, D] -> [B, S, H * D]"""
    if sight.offsets is not None:
        rows, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = attention_varlen(rows, k, v, sight.offsets, causal=sight.causal, scale=scale)
        return out.reshape([*q.shape[:2], q.shape[2] * q.shape[3]])
    return _seeing(partial(_dense, k=k, v=v, scale=scale, dropout=dropout), q, sight)


def attend_to_cache(q: Tensor, cache: KVCache, sight: Sight, scale: float | None) -> Tensor:
    return _seeing(partial(cache.attend, scale=scale), q, sight)


def _dense(q: Tensor, mask: Tensor | None, *, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return attention(q, k, v, mask, **options).flatten(2)


def _seeing(attend_with: Callable[..., Tensor], q: Tensor, sight: Sight) -> Tensor:
    out = attend_with(q, sight.mask, causal=sight.causal)
    if sight.blind is None:
        return out
    # Under a stock model's finite mask, a query in the left padding weighs all keys alike; so does q = 0.
    mean = attend_with(paddle.zeros_like(q[:, :1]), None, causal=False)
    return paddle.where(sight.blind, mean.astype("float32"), out.astype("float32")).astype(out.dtype)
