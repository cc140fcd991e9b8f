"""Backs the `past_key_value` (keys, values) pair that models pass between steps with a `KVCache`.

Normally each pair has its own memory, like the result of a concatenation. Inside `growing_in_place`, only the
library's decoding loop sees the pairs, so each is a view of one preallocated buffer instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.tensors import moved_to_device_of
from paddle_fusion.nn.cache import KVCache

Past = Sequence[Tensor]  # (keys, values)

_HEADROOM = 256  # tokens, and never more than are held

# For each attention layer: the pair that it last handed out, and the cache behind that.
_growing: ContextVar[dict[Layer, tuple[Tensor, Tensor, KVCache]] | None] = ContextVar("growing", default=None)


@contextmanager
def growing_in_place() -> Iterator[None]:
    token = _growing.set({})
    try:
        yield
    finally:
        _growing.reset(token)


def pair_of(layer: Layer, cache: KVCache, layout: str) -> tuple[Tensor, Tensor]:
    keys, values = (relayout(x[:, :, : cache.length], "bhsd", layout) for x in (cache._keys, cache._values))
    if (growing := _growing.get()) is None:
        return for_the_caller(keys), for_the_caller(values)
    growing[layer] = keys, values, cache
    return keys, values


def for_the_caller(x: Tensor) -> Tensor:
    """Contiguous, since Paddle gets an indexed write to a strided view wrong, and refuses `view` of one."""
    return x.contiguous() if isinstance(x, Tensor) else x


def cache_after(
    layer: Layer, past: Past | None, layout: str, qkv: Tensor, heads: int, head_dim: int
) -> KVCache:
    """A cache that holds `past`, with room for the tokens of `qkv`."""
    growing = _growing.get()
    if growing is not None and past is not None and layer in growing:
        keys, values, cache = growing.pop(layer)
        if keys is past[0] and values is past[1]:
            return cache
    batch, new, _ = qkv.shape
    held = 0 if past is None else past[0].shape[layout.index("s")]
    room = new if growing is None else new + min(held + new, _HEADROOM)
    cache = KVCache(batch, heads, head_dim, qkv.dtype, capacity=room, place=qkv.place)
    if past is not None:  # a concatenation is many times quicker than Paddle's assignment to a slice
        keys, values = (moved_to_device_of(qkv, relayout(x, layout, "bhsd").detach()) for x in past)
        cache._keys = paddle.concat([keys, cache._keys], axis=2)
        cache._values = paddle.concat([values, cache._values], axis=2)
        cache.length = held
    return cache


def is_cache_object(past: object) -> bool:
    return past is not None and not isinstance(past, tuple | list)
