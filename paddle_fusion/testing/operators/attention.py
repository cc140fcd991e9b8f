"""Test cases and references for attention over padded and packed sequences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..framework import F, Tensor, paddle
from ..inputs import additive, fixed, keep, normal, padding
from ..numerics import Array, Result, Round, relayout, sum_to
from ..spec import Case, Operator, case
from .softmax import softmax, softmax_backward


def attention_formula(
    r: Round,
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    dropout_factors: Array = 1.0,  # [B, H, S, K]: 0 where dropped, 1 / (1 - dropout) elsewhere
) -> Result:
    q, k, v = (relayout(x, layout, "bhsd") for x in (q, k, v))
    (batch, kv_heads, keys, head_dim), queries = k.shape, q.shape[2]
    group = q.shape[1] // max(kv_heads, 1)
    k, v = np.repeat(k, group, 1), np.repeat(v, group, 1)
    scale = max(head_dim, 1) ** -0.5 if scale is None else scale
    scores, cap_slope = r(r(q @ k.swapaxes(2, 3)) * scale), 1.0
    if softcap is not None:
        capped = r(np.tanh(r(scores / softcap)))
        scores, cap_slope = r(capped * softcap), r(1 - r(capped * capped))
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    left, right = (np.inf if limit is None else limit for limit in window or (None, None))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    hiding = seen if mask is None else seen & mask if mask.dtype == bool else np.where(seen, mask, -np.inf)
    p, lse = softmax(r, scores, hiding)
    kept = r(p * dropout_factors)
    output = relayout(r(kept @ v), "bhsd", layout)

    def backward(do: Array, dlse: Array = None) -> dict[str, Array]:
        do = relayout(do, layout, "bhsd")
        dp = r(r(do @ v.swapaxes(2, 3)) * dropout_factors)
        ds = softmax_backward(r, p, dp, 0.0 if dlse is None else dlse[..., None])
        dproduct = r(r(ds * cap_slope) * scale)
        dk, dv = (
            r(a.swapaxes(2, 3) @ b).reshape(batch, kv_heads, group, keys, head_dim).sum(2)
            for a, b in ((dproduct, q), (kept, do))
        )
        gradients = {"q": r(dproduct @ k), "k": dk, "v": dv}
        gradients = {name: relayout(x, "bhsd", layout) for name, x in gradients.items()}
        return {**gradients, "mask": sum_to(ds, np.shape(mask))}

    return ((output, lse) if return_lse else (output,)), backward


def _varlen_formula(
    r: Round, q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array = None, **options: Any
) -> Result:
    q_spans, k_spans = (
        [np.s_[None, start:stop] for start, stop in zip(offsets, offsets[1:], strict=False)]  # noqa: RUF007
        for offsets in (cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k)
    )
    output, sequences = np.zeros_like(q), []
    for rows, keys in zip(q_spans, k_spans, strict=True):
        (output[rows],), undo = attention_formula(r, q[rows], k[keys], v[keys], **options)
        sequences.append((rows, keys, undo))

    def backward(do: Array) -> dict[str, Array]:
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for rows, keys, undo in sequences:
            part = undo(do[rows])
            dq[rows], dk[keys], dv[keys] = part["q"], part["k"], part["v"]
        return {"q": dq, "k": dk, "v": dv}

    return (output,), backward


def _lse_dtype(dtypes: dict[str, str]) -> dict[int, str]:
    return {1: "float64" if dtypes["q"] == "float64" else "float32"}


def plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (x.repeat_interleave(group, axis=2) for x in (k, v))
    if causal and q.place.is_cpu_place():  # where Paddle 3.0 has no `is_causal`
        mask = paddle.full([1, 1, q.shape[1], k.shape[1]], -1e4).triu(1)
        return F.scaled_dot_product_attention(q, k, v, mask, training=False)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, training=False)


def _plain_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor) -> Tensor:
    lengths = np.diff(cu_seqlens_q.numpy()).tolist()
    sequences = zip(*(x.unsqueeze(0).split(lengths, axis=1) for x in (q, k, v)), strict=True)
    return paddle.concat([plain_attention(*qkv) for qkv in sequences], axis=1).squeeze(0)


def attention(label: str, b: int, s: int, k: int, heads: tuple[int, int], d: int, /, **rest: Any) -> Case:
    """b sequences of s queries and k keys, with (query, key) heads of size d."""
    sizes = {"q": (s, heads[0]), "k": (k, heads[1]), "v": (k, heads[1])}
    order = -1 if rest.get("layout") == "bhsd" else 1
    return case("attention", label, **{x: normal(b, *size[::order], d) for x, size in sizes.items()} | rest)


def _cases() -> Iterator[Case]:
    yield attention("model", 2, 32, 32, (2, 2), 64)
    yield attention("model-causal", 2, 32, 32, (2, 2), 128, causal=True)
    yield attention("model-grouped", 1, 32, 32, (4, 2), 64, causal=True)
    yield attention("model-decode", 2, 1, 48, (4, 2), 128, causal=True)
    yield attention("model-chunk", 1, 16, 48, (2, 2), 64, causal=True)
    yield attention("model-padded", 2, 16, 16, (2, 2), 64, mask=padding(16, 16, 9))
    yield attention("model-left-padded", 2, 8, 144, (4, 2), 64, causal=True, mask=padding(144, -144, -9))
    yield attention("model-bias", 2, 16, 16, (2, 2), 64, mask=normal(2, 1, 16, 16, trainable=False))
    yield attention("model-bhsd", 2, 16, 16, (2, 2), 64, layout="bhsd", scale=0.2)
    for head_dim in (1, 17, 72, 80, 256):
        yield attention(f"size-{head_dim}", 1, 19, 23, (2, 1), head_dim)
        yield attention(f"decode-size-{head_dim}", 1, 1, 70, (3, 1), head_dim, return_lse=True)
    yield attention("size-300", 1, 5, 7, (1, 1), 300)
    yield attention("tiles", 1, 100, 300, (2, 2), 16, return_lse=True)
    yield attention("tiles-causal", 1, 100, 300, (4, 2), 8, causal=True)
    yield attention("tiles-exact", 1, 128, 128, (1, 1), 32, causal=True)
    yield attention("tiles-one-over", 1, 65, 257, (1, 1), 8, mask=keep(65, 257))
    yield attention("tiles-more-queries", 1, 200, 70, (2, 1), 8, causal=True, return_lse=True)
    yield attention("tiles-padded", 3, 70, 300, (2, 1), 8, mask=padding(300, 131, -40, 0))
    yield attention("tiles-window", 1, 150, 300, (2, 1), 8, window=(70, 5))
    yield attention("tiles-bias", 1, 70, 140, (2, 2), 8, mask=additive(2, 70, 140), causal=True)
    yield attention("blocks", 1, 131, 2050, (8, 1), 4, causal=True, window=(900, None), mask=keep(2050))
    yield attention("decode-long", 1, 1, 2051, (6, 2), 64, causal=True, return_lse=True)
    yield attention("decode-padded", 3, 1, 1100, (2, 1), 16, mask=padding(1100, 600, -3, 0))
    yield attention("decode-window", 1, 1, 700, (2, 2), 16, window=(300, 0), softcap=2.0, layout="bhsd")
    yield attention("decode-many-heads", 1, 1, 90, (34, 1), 8, mask=additive(34, 1, 90))
    yield attention("few-queries", 2, 3, 600, (4, 2), 16, causal=True)
    yield attention("one-key", 2, 5, 1, (2, 2), 8)
    yield attention("window-right", 1, 9, 12, (2, 2), 8, window=(None, 2))
    yield attention("window-self", 1, 12, 9, (2, 2), 8, window=(0, 0))
    yield attention("window-huge", 1, 9, 12, (2, 2), 8, window=(2**40, 2**40))
    yield attention("softcap", 2, 20, 20, (2, 1), 8, softcap=1.5, scale=1.0, mask=additive(20, 20))
    yield attention("scale-zero", 1, 5, 8, (2, 2), 8, scale=0.0)
    yield attention("scale-negative", 1, 20, 24, (2, 2), 8, scale=-0.5, causal=True)
    yield attention("large-scores", 1, 20, 40, (1, 1), 8, scale=30.0, causal=True)
    yield attention("blind-rows", 2, 20, 8, (2, 2), 8, mask=keep(2, 1, 20, 1, share=0.5), return_lse=True)
    yield attention("mask-per-head", 2, 6, 7, (4, 2), 8, mask=keep(2, 4, 6, 7, share=0.3), layout="bhsd")
    yield attention("mask-rank-0", 1, 3, 4, (1, 1), 8, mask=fixed(True, "bool"))
    yield attention(
        "mask-float32", 2, 6, 30, (2, 2), 8, mask=additive(2, 1, 1, 30, hidden=-1e9, dtype="float32")
    )
    yield attention("trained-mask", 2, 6, 7, (2, 2), 8, mask=normal(2, 6, 7), causal=True)
    yield attention("frozen-keys", 1, 6, 7, (2, 2), 8, k=normal(1, 7, 2, 8, trainable=False))
    yield attention("no-batch", 0, 3, 4, (2, 2), 8)
    yield attention("no-queries", 1, 0, 4, (2, 2), 8, causal=True)
    yield attention("no-keys", 1, 3, 0, (2, 2), 8, return_lse=True)
    yield attention("no-heads", 1, 3, 4, (0, 0), 8)
    yield attention("no-channels", 1, 3, 4, (2, 2), 0)


def packed(label: str, s: int, k: int, heads: tuple[int, int], d: int, *cuts: list[int], **rest: Any) -> Case:
    offsets = {f"cu_seqlens_{x}": fixed(at, "int32") for x, at in zip("qk", cuts, strict=False)}
    tensors = {"q": normal(s, heads[0], d), "k": normal(k, heads[1], d), "v": normal(k, heads[1], d)}
    return case("attention_varlen", label, **tensors | offsets | rest)


def _packed_cases() -> Iterator[Case]:
    yield packed("model", 48, 48, (2, 2), 64, [0, 16, 48])
    yield packed("model-chunks", 16, 48, (4, 2), 64, [0, 5, 16], [0, 30, 48], causal=True)
    yield packed("model-causal", 48, 48, (4, 2), 128, [0, 9, 30, 48], causal=True)
    yield packed("tiles", 230, 230, (2, 1), 72, [0, 1, 66, 66, 230], scale=0.2)
    yield packed(
        "unequal", 20, 150, (2, 2), 17, [0, 1, 8, 12, 12, 20], [0, 130, 133, 133, 140, 150], causal=True
    )
    yield packed("trailing-rows", 9, 9, (2, 2), 8, cu_seqlens_q=fixed([0, 0, 2, 6], "int64"))
    yield packed("no-sequences", 3, 3, (1, 1), 4, [0])
    yield packed("no-tokens", 0, 0, (1, 1), 4, [0, 0])
    yield packed("no-keys", 3, 0, (1, 1), 4, [0, 3], [0, 0])


OPERATORS = [
    Operator("attention", attention_formula, plain_attention, output_dtypes=_lse_dtype),
    Operator("attention_varlen", _varlen_formula, _plain_varlen),
]
CASES = [*_cases(), *_packed_cases()]
BENCHMARKS = [
    attention("1024x12x64", 1, 1024, 1024, (12, 12), 64),
    attention("causal-1024x12/2x128", 1, 1024, 1024, (12, 2), 128, causal=True),
    attention("decode-2048x12/2x128", 1, 1, 2048, (12, 2), 128),
    packed("4-in-1536x16x72", 1536, 1536, (16, 16), 72, [0, 576, 832, 1232, 1536]),
]
