"""An in-place `KVCache` behind the (keys, values) pair that models pass from step to step."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_fusion.core.layouts import relayout
from paddle_fusion.nn.cache import KVCache

_HEADROOM = 256  # tokens


class CachedPair(tuple[Tensor, ...]):
    """Views of what `cache` held at one step. Later steps only write past them."""

    cache: KVCache | None = None
    length = 0


def pair_of(cache: KVCache, layout: str) -> CachedPair:
    keys, values = cache._keys[:, :, : cache.length], cache._values[:, :, : cache.length]
    pair = CachedPair((relayout(keys, "bhsd", layout), relayout(values, "bhsd", layout)))
    pair.cache, pair.length = cache, cache.length
    return pair


def cache_after(
    past: Sequence[Tensor] | None, layout: str, qkv: Tensor, heads: int, head_dim: int
) -> KVCache:
    """A cache that holds `past`: its own, unless a step has already been taken from it, or else a copy."""
    if isinstance(past, CachedPair) and past.cache is not None and past.cache.length == past.length:
        return past.cache
    held = 0 if past is None else past[0].shape[layout.index("s")]
    batch, length, _ = qkv.shape
    cache = KVCache(batch, heads, head_dim, qkv.dtype, capacity=held + length + _HEADROOM, place=qkv.place)
    if past is not None:
        cache.append(*(relayout(x, layout, "bshd").detach() for x in past))
    return cache


def extended(past: Sequence[Tensor] | None, k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """`past` and then k and v, all in `layout`, by a copy through which gradients flow."""
    if past is None:
        return k, v
    axis = layout.index("s")
    return paddle.concat([past[0], k], axis), paddle.concat([past[1], v], axis)
