"""Test cases and references for `paged_attention` and for writes to `nn.PagedKVCache`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..framework import Tensor, dtype_name, paddle, pf
from ..inputs import fixed, normal
from ..numerics import Array, Result, Round
from ..spec import Case, Input, Operator, Prepared, case
from .attention import attention_formula, plain_attention


def _attention_formula(
    r: Round,
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    kv_lengths: Array,
    cu_seqlens_q: Array = None,
    **options: Any,
) -> Result:
    offsets = range(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    output, rows, page_size = np.zeros_like(q), [], k_pages.shape[2]
    for pages, length, (start, stop) in zip(page_table, kv_lengths, pairwise(offsets), strict=True):
        keys = np.arange(length)
        k, v = (x[pages[keys // page_size], :, keys % page_size][None] for x in (k_pages, v_pages))
        (output[None, start:stop],), undo = attention_formula(
            r, q[None, start:stop], k, v, causal=True, **options
        )
        rows.append((np.s_[None, start:stop], undo))

    def backward(do: Array) -> dict[str, Array]:
        dq = np.zeros_like(q)
        for queries, undo in rows:
            dq[queries] = undo(do[queries])["q"]
        return {"q": dq}

    return (output,), backward


def _plain_attention(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, page_table: Tensor, kv_lengths: Tensor
) -> Tensor:
    outputs = []
    for row, length in enumerate(kv_lengths.tolist()):
        own = page_table[row, : -(-length // k_pages.shape[2])]
        k, v = (
            x.gather(own).transpose([0, 2, 1, 3]).flatten(0, 1)[None, :length] for x in (k_pages, v_pages)
        )
        outputs.append(plain_attention(q[None, row : row + 1], k, v)[0])
    return paddle.concat(outputs)


def attending(
    label: str,
    lengths: list[int],
    counts: list[int] | None,
    heads: tuple[int, int],
    head_dim: int,
    page_size: int,
    *,
    spare_queries: int = 0,
    pages_dtype: str | None = None,
    index_dtype: str = "int32",
    trainable: bool = False,
    **options: object,
) -> Case:
    """Rows in shuffled pages. Past their lengths the pages hold NaN, and the table ids that do not exist."""
    used = [-(-length // page_size) for length in lengths]
    shuffled = iter(np.random.default_rng(0).permutation(sum(used) + 2))
    width = max(used, default=0) + 1
    table = [[next(shuffled) if i < count else (-1, 10**6)[i % 2] for i in range(width)] for count in used]
    filled = np.zeros((sum(used) + 2, 1, page_size, 1), bool)
    for pages, length in zip(table, lengths, strict=True):
        filled[np.array(pages)[np.arange(length) // page_size], 0, np.arange(length) % page_size] = True
    shape = (len(filled), heads[1], page_size, head_dim)
    stored = Input(lambda random: np.where(filled, random.standard_normal(shape), np.nan), pages_dtype)
    if counts is not None:
        options["cu_seqlens_q"] = fixed([0, *accumulate(counts)], index_dtype)
    tokens = len(lengths) if counts is None else sum(counts) + spare_queries
    return case(
        "paged_attention",
        label,
        q=normal(tokens, heads[0], head_dim, trainable=trainable),
        k_pages=stored,
        v_pages=stored,
        page_table=fixed(np.reshape(table, (len(lengths), width)), index_dtype),
        kv_lengths=fixed(lengths, index_dtype),
        **options,
    )


def _attending_cases() -> Iterator[Case]:
    yield attending("model", [48, 1, 17], None, (4, 2), 64, 16)
    yield attending("model-chunks", [40, 9, 33], [24, 1, 1], (4, 2), 64, 16, index_dtype="int64")
    yield attending("bfloat16-pages", [70, 300], [40, 1], (9, 3), 64, 64, pages_dtype="bfloat16")
    yield attending("size-17", [23, 5, 6], [3, 5, 3], (3, 1), 17, 3)
    yield attending("size-40", [23, 290], None, (14, 2), 40, 7)
    yield attending("pages-of-1", [5, 0, 11], None, (2, 2), 8, 1)
    yield attending("gaps", [7, 0, 4, 2], [2, 2, 0, 5], (2, 1), 8, 4, spare_queries=2)
    yield attending("window", [300, 150], [110, 1], (2, 1), 8, 16, window=(37, 0), softcap=2.0, scale=0.5)
    yield attending("tiles", [500, 130], [230, 130], (2, 1), 16, 32)
    yield attending("decode-long", [2051, 700], None, (16, 2), 32, 64)
    yield attending("trained-queries", [9, 4, 5], [3, 1, 3], (2, 1), 8, 4, trainable=True)
    yield attending("no-queries", [4], [0], (2, 1), 8, 4)
    yield attending("no-batch", [], None, (2, 1), 8, 4)


def _write_formula(r: Round, k: Array, v: Array, counts: tuple[int, ...], page_size: int) -> Result:
    """The outputs are k and v as the pages hold them."""
    return (k, v), lambda *_: {}


def _prepare_write(k: Tensor, v: Tensor, counts: tuple[int, ...], page_size: int) -> Prepared:
    """Each row already holds three tokens, so that their pages alternate."""
    dtype, pages = dtype_name(k), len(k) // page_size + 5 * len(counts)
    cache = pf.nn.PagedKVCache(
        1, k.shape[1], k.shape[2], dtype, num_pages=pages, page_size=page_size, place=k.place
    )
    with cache.append(dict.fromkeys(range(len(counts)), 3)):
        pass
    with cache.append(dict(enumerate(counts))) as batch:
        table = batch.page_table.numpy()
    rows = np.repeat(np.arange(len(counts)), counts)
    tokens = np.concatenate([np.arange(3, 3 + count) for count in counts])

    def stored() -> tuple[Tensor, ...]:
        at = table[rows, tokens // page_size], slice(None), tokens % page_size
        return tuple(paddle.to_tensor(x[0].numpy()[at]) for x in (cache.k_pages, cache.v_pages))

    return Prepared(partial(cache.write, 0, batch, k, v), stored)


def _plain_write(k: Tensor, v: Tensor, counts: tuple[int, ...], page_size: int) -> tuple[Tensor, ...]:
    """A cache for each row, to which its new tokens are joined."""
    return tuple(paddle.concat(x.split(list(counts))) for x in (k, v))


def _writing(label: str, counts: tuple[int, ...], kv_heads: int, head_dim: int, **options: object) -> Case:
    heads = normal(sum(counts), kv_heads, head_dim, trainable=False)
    return case("paged_write", label, k=heads, v=heads, counts=counts, **options)


OPERATORS = [
    Operator("paged_attention", _attention_formula, _plain_attention),
    Operator("paged_write", _write_formula, _plain_write, _prepare_write),
]
CASES = [
    *_attending_cases(),
    _writing("model", (20, 1, 1), 2, 64, page_size=16),
    _writing("size-17", (5, 0, 2), 3, 17, page_size=3),
    _writing("many-tokens", (300, 260), 2, 64, page_size=64),
    _writing("no-tokens", (0,), 2, 8, page_size=4),
]
BENCHMARKS = [
    attending("decode-20x1024x9/3x64", [1024] * 20, None, (9, 3), 64, 64),
    _writing("20x32x3x64", (32,) * 20, 3, 64, page_size=64),
]
