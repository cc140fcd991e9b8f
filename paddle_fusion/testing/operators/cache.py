"""Test cases and references for the operators behind `nn.KVCache`.

The cache first holds `past_k` and `past_v`. Its keys and values after the call are the last two outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..framework import Tensor, dtype_name, paddle, pf
from ..inputs import additive, ids, model_tables, normal, padding, tables
from ..numerics import Array, Result, Round
from ..spec import Case, Operator, Prepared, case
from .attention import attention_formula, plain_attention
from .rope import plain_rope_qkv, rope_qkv_formula

_SPARE_ROWS = 3  # so that a kernel which takes the length for the capacity fails


def _rope_append_formula(
    r: Round,
    qkv: Array,
    past_k: Array = None,
    past_v: Array = None,
    cos: Array = None,
    sin: Array = None,
    position_ids: Array = None,
    capacity: int | None = None,  # must not matter
    **options: Any,
) -> Result:
    start, tokens = 0 if past_k is None else past_k.shape[1], qkv.shape[1]
    if cos is None:
        cos = sin = np.empty((tokens, 0), qkv.dtype)
    if position_ids is None and cos.shape[-2] > tokens:  # longer tables start at position 0
        position_ids = np.arange(start, start + tokens)
    (q, k, v), _ = rope_qkv_formula(r, qkv, cos, sin, position_ids=position_ids, **options)
    if past_k is not None:
        k, v = np.concatenate([past_k, k], 1), np.concatenate([past_v, v], 1)
    return (q, k, v), lambda *_: {}


def _cached_attention_formula(
    r: Round, q: Array, past_k: Array, past_v: Array, causal: bool = True, **options: Any
) -> Result:
    (output,), undo = attention_formula(r, q, past_k, past_v, causal=causal, **options)
    merged = output.reshape(*q.shape[:2], q.shape[2] * q.shape[3])
    return (merged, past_k, past_v), lambda do, *_: {"q": undo(do.reshape(q.shape))["q"]}


def _append_attention_formula(r: Round, **arguments: Any) -> Result:
    names = ("mask", "causal", "scale", "window", "softcap")
    options = {name: arguments.pop(name) for name in names if name in arguments}
    (q, k, v), _ = _rope_append_formula(r, **arguments)
    return _cached_attention_formula(r, q, k, v, **options)[0], lambda *_: {}


def _prepare_appending(
    method: Callable[..., Tensor],
    qkv: Tensor,
    num_heads: int,
    num_kv_heads: int,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    capacity: int | None = None,
    **options: object,
) -> Prepared:
    head_dim = qkv.shape[2] // (num_heads + 2 * num_kv_heads)
    start = 0 if past_k is None else past_k.shape[1]
    capacity = capacity or start + qkv.shape[1] + _SPARE_ROWS
    cache = pf.nn.KVCache(
        qkv.shape[0], num_kv_heads, head_dim, dtype_name(qkv), capacity=capacity, place=qkv.place
    )
    if past_k is not None:
        cache.append(past_k, past_v)

    def run() -> Tensor:
        cache.truncate(start)
        return method(cache, qkv, num_heads=num_heads, **options)

    return Prepared(run, lambda: (cache.keys, cache.values))


def _prepare_cached_attention(q: Tensor, past_k: Tensor, past_v: Tensor, **options: Any) -> Prepared:
    batch, length, num_kv_heads, head_dim = past_k.shape
    cache = pf.nn.KVCache(
        batch, num_kv_heads, head_dim, dtype_name(q), capacity=length + _SPARE_ROWS, place=q.place
    )
    cache.append(past_k, past_v)
    return Prepared(partial(cache.attend, q, **options), lambda: (cache.keys, cache.values))


def _plain_rope_append(past_k: Tensor, past_v: Tensor, **arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = plain_rope_qkv(**arguments)
    return q, paddle.concat([past_k, k], axis=1), paddle.concat([past_v, v], axis=1)


def _plain_cached_attention(q: Tensor, past_k: Tensor, past_v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For one token, which sees every key."""
    return plain_attention(q, past_k, past_v).flatten(2), past_k, past_v


def _past(batch: int, length: int, num_kv_heads: int, head_dim: int) -> dict[str, Any]:
    return dict.fromkeys(("past_k", "past_v"), normal(batch, length, num_kv_heads, head_dim, trainable=False))


def _appending(
    operator: str,
    label: str,
    batch: int,
    tokens: int,
    past: int,
    heads: tuple[int, int],
    head_dim: int,
    **rest: object,
) -> Case:
    """`tokens` new tokens after `past` cached ones, with (query, key) heads."""
    qkv = normal(batch, tokens, (heads[0] + 2 * heads[1]) * head_dim, trainable=False)
    held = _past(batch, past, heads[1], head_dim) if past else {}
    return case(operator, label, qkv=qkv, **held, num_heads=heads[0], num_kv_heads=heads[1], **rest)


def _attending(
    label: str, batch: int, tokens: int, length: int, heads: tuple[int, int], head_dim: int, **rest: object
) -> Case:
    """The last `tokens` of `length` cached tokens, with (query, key) heads."""
    q = normal(batch, tokens, heads[0], head_dim, trainable=False)
    return case("cached_attention", label, **{"q": q} | _past(batch, length, heads[1], head_dim) | rest)


def _appending_cases() -> Iterator[Case]:
    for operator in ("rope_append", "append_attention"):
        append = partial(_appending, operator)
        yield append("model", 2, 1, 20, (4, 2), 64, **model_tables(40, 64), position_ids=ids(2, 1, below=40))
        yield append("model-prefill", 2, 16, 0, (4, 2), 64, **model_tables(16, 64))
        yield append("own-tables", 2, 3, 5, (2, 1), 72, **tables(2, 3, 72))
        yield append("long-tables", 2, 3, 5, (2, 2), 8, **tables(11, 8, dtype="float32"))
        yield append("pairs-10-of-17", 2, 5, 2, (3, 1), 17, **tables(5, 10), interleaved=True)
        gain = normal(20, mean=1.0, spread=0.3, trainable=False)
        yield append("norms", 2, 3, 4, (6, 2), 20, **tables(3, 12), q_norm=gain, k_norm=gain, eps=0.1)
        yield append("norms-no-tables", 1, 2, 4, (2, 1), 20, k_norm=gain, weight_offset=1.0)
        yield append("groups", 1, 4, 3, (4, 2), 20, **tables(4, 12), groups=2)
        yield append("fills-the-cache", 2, 3, 5, (2, 1), 8, **tables(3, 8), capacity=8)
        yield append("grows-the-cache", 2, 4, 5, (2, 1), 8, **tables(4, 8), capacity=6)
        yield append("many-tokens", 1, 130, 70, (4, 2), 16, **tables(130, 16))
        yield append("no-tokens", 2, 0, 3, (2, 1), 8, **tables(4, 8))
    attend = partial(_appending, "append_attention")
    yield attend("unrotated", 2, 3, 4, (2, 1), 8)
    yield attend("padded", 3, 1, 69, (2, 1), 16, **tables(1, 16), mask=padding(70, 70, -9, 0))
    yield attend("window", 1, 6, 30, (2, 2), 8, **tables(6, 8), window=(7, 0), softcap=2.0, scale=0.5)
    yield attend("not-causal", 2, 5, 4, (2, 1), 8, **tables(5, 8), causal=False, mask=additive(2, 5, 9))
    yield attend("decode-long", 1, 1, 1100, (6, 2), 32, **tables(1, 32))


def _attending_cases() -> Iterator[Case]:
    yield _attending("model", 2, 1, 48, (4, 2), 64)
    yield _attending("model-chunk", 1, 16, 48, (2, 2), 64)
    yield _attending("size-17", 2, 3, 23, (3, 1), 17)
    yield _attending("tiles", 1, 100, 300, (2, 1), 8)
    yield _attending("decode-long", 1, 1, 2051, (6, 2), 32)
    yield _attending("padded", 3, 1, 70, (2, 1), 16, mask=padding(70, 70, -9, 0))
    yield _attending("window", 1, 6, 36, (2, 2), 8, window=(7, 0), softcap=2.0, scale=0.5)
    yield _attending("not-causal", 2, 5, 9, (2, 1), 8, causal=False, mask=additive(2, 5, 9))
    yield _attending("trained-queries", 2, 3, 9, (2, 1), 8, q=normal(2, 3, 2, 8))
    yield _attending("no-queries", 2, 0, 4, (2, 1), 8)
    yield _attending("no-keys", 2, 1, 0, (2, 1), 8)


OPERATORS = [
    Operator(
        "rope_append",
        _rope_append_formula,
        _plain_rope_append,
        lambda **a: _prepare_appending(pf.nn.KVCache.append_qkv, **a),
    ),
    Operator(
        "cached_attention", _cached_attention_formula, _plain_cached_attention, _prepare_cached_attention
    ),
    Operator(
        "append_attention",
        _append_attention_formula,
        lambda **a: _plain_cached_attention(*_plain_rope_append(**a)),
        lambda **a: _prepare_appending(pf.nn.KVCache.attend_qkv, **a),
    ),
]
CASES = [*_appending_cases(), *_attending_cases()]
BENCHMARKS = [
    _appending("rope_append", "decode-2048x12/2x128", 1, 1, 2047, (12, 2), 128, **model_tables(1, 128)),
    _attending("decode-2048x12/2x128", 1, 1, 2048, (12, 2), 128),
    _appending("append_attention", "decode-2048x12/2x128", 1, 1, 2047, (12, 2), 128, **model_tables(1, 128)),
]
