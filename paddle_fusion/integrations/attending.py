"""The attention that every family's layers come down to."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.integrations.masks import AttentionMask
from paddle_fusion.integrations.tables import Tables
from paddle_fusion.nn.cache import KVCache
from paddle_fusion.ops.attention import attention, attention_varlen
from paddle_fusion.ops.merged_qkv import split_merged
from paddle_fusion.ops.rope import rope_qkv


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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: AttentionMask,
    scale: float | None,
    dropout: float = 0.0,
    compute_dtype: str | None = None,
) -> Tensor:
    """[B, S, H, D] -> [B, S, H * D]"""
    if visible.offsets is not None:
        rows, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = attention_varlen(
            rows, k, v, visible.offsets, causal=visible.causal, scale=scale, compute_dtype=compute_dtype
        )
        return out.reshape([*q.shape[:2], q.shape[2] * q.shape[3]])
    out = attention(
        q,
        k,
        v,
        visible.mask,
        causal=visible.causal,
        scale=scale,
        dropout=dropout,
        compute_dtype=compute_dtype,
    ).flatten(2)
    if visible.fully_masked_rows is None:
        return out
    return _where_fully_masked(
        visible.fully_masked_rows, attention(paddle.zeros_like(q[:, :1]), k, v).flatten(2), out
    )


def attend_to_cache(
    qkv: Tensor,
    tables: Tables,
    cache: KVCache,
    visible: AttentionMask,
    heads: int,
    groups: int,
    interleaved: bool,
    scale: float | None,
    compute_dtype: str | None,
) -> Tensor:
    """Splits, rotates and stores `qkv` [B, S, width], and attends. -> [B, S, H * D]"""
    out = cache.attend_qkv(
        qkv, *tables, None, visible.mask,
        num_heads=heads, groups=groups, interleaved=interleaved, causal=visible.causal, scale=scale,
        compute_dtype=compute_dtype,
    )  # fmt: skip
    if visible.fully_masked_rows is None:
        return out
    zeros = paddle.zeros_like(out[:, :1]).reshape([cache.batch_size, 1, heads, cache.head_dim])
    return _where_fully_masked(visible.fully_masked_rows, cache.attend(zeros), out)


def _where_fully_masked(fully_masked_rows: Tensor, mean: Tensor, out: Tensor) -> Tensor:
    """Under a stock model's finite mask, a query in the left padding weighs all keys alike, as q = 0 does."""
    return paddle.where(fully_masked_rows, mean.astype("float32"), out.astype("float32")).astype(out.dtype)
