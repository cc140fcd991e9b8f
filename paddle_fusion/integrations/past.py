"""An in-place `KVCache` behind the (keys, values) pair that models pass from step to step."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from paddle_fusion.core.layouts import relayout
from paddle_fusion.nn.cache import KVCache

_HEADROOM = 256  # tokens


def pair_of(cache: KVCache, layout: str) -> tuple[Tensor, Tensor]:
    """Views of what the cache holds now. One later step, in any thread, may write past them."""
    keys, values = (relayout(x[:, :, : cache.length], "bhsd", layout) for x in (cache._keys, cache._values))
    keys.room_to_grow = cache, values
    return keys, values


def cache_after(
    past: Sequence[Tensor] | None, layout: str, qkv: Tensor, heads: int, head_dim: int
) -> KVCache:
    """A cache that holds `past`: its own for the first step to ask, and a copy for any other."""
    if past is not None:
        cache, values = vars(past[0]).pop("room_to_grow", (None, None))  # `pop` is atomic
        if values is past[1]:
            return cache
    held = 0 if past is None else past[0].shape[layout.index("s")]
    batch, length, _ = qkv.shape
    cache = KVCache(batch, heads, head_dim, qkv.dtype, capacity=held + length + _HEADROOM, place=qkv.place)
    if past is not None:
        cache.append(*(relayout(x, layout, "bshd").detach() for x in past))
    return cache
