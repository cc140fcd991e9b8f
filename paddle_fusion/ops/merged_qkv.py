"""The layout of a merged QKV projection, whose last axis holds the query, key and value heads."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.precision import connected_zeros
from paddle_fusion.core.tensors import is_empty, size_of, untraced


def check_merged(qkv: Tensor, num_heads: int, num_kv_heads: int, groups: int) -> int:
    """Returns the head size of a merged projection that can hold these heads."""
    checks.tensor("qkv", qkv, ranks=(3,))
    checks.sizes(num_heads=num_heads, num_kv_heads=num_kv_heads, groups=groups)
    if num_heads % groups or num_kv_heads % groups:
        raise ValueError(f"groups is {groups}; expected a divisor of {num_heads} and {num_kv_heads} heads")
    heads = num_heads + 2 * num_kv_heads
    if qkv.shape[2] <= 0 or qkv.shape[2] % heads:
        raise ValueError(f"qkv has shape {list(qkv.shape)}; expected a last axis of {heads} equal heads")
    return qkv.shape[2] // heads


def split_channels(x: Tensor, count: int) -> Tensor:
    """[A, B, ...] -> [A, B, count, the rest]. In an empty static tensor, a size of 0 is no copy."""
    return x.reshape([size_of(x, 0), size_of(x, 1), count, math.prod(x.shape[2:]) // count])


@untraced
def split_merged(
    qkv: Tensor, num_heads: int, num_kv_heads: int, groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    """[A, B, width] -> q, k, v as [A, B, heads, head size]."""
    head_dim = qkv.shape[2] // (num_heads + 2 * num_kv_heads)
    counts = (num_heads, num_kv_heads, num_kv_heads)
    if is_empty(qkv):  # Paddle 3.0 crashes in the gradient of an empty split
        q, k, v = (connected_zeros([*qkv.shape[:2], n, head_dim], qkv) for n in counts)
        return q, k, v
    runs = split_channels(qkv, groups)
    if qkv.dtype == paddle.bfloat16 and not qkv.stop_gradient:  # a CPU cannot differentiate a bfloat16 split
        runs = runs.astype("float32")
    parts = paddle.split(runs, [n // groups * head_dim for n in counts], axis=3)
    q, k, v = (split_channels(x, n).astype(qkv.dtype) for x, n in zip(parts, counts, strict=True))
    return q, k, v
