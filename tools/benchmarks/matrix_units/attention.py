"""Benchmarks prefill attention."""

from __future__ import annotations

from collections.abc import Callable

import paddle

import paddle_fusion as pf
from paddle_fusion.native import loader
from tools.benchmarks.matrix_units.comparison import compare
from tools.benchmarks.matrix_units.race import Settings

# Tokens, query heads, key heads, head size, causal.
SHAPES = [(1024, 12, 12, 64, False), (576, 16, 16, 72, False), (1024, 12, 2, 128, True)]


def attention(
    compute_dtype: str | None, tokens: int, heads: int, key_heads: int, size: int, causal: bool
) -> Callable[[], object]:
    q, k, v = (paddle.randn([1, tokens, count, size]) for count in (heads, key_heads, key_heads))
    return lambda: pf.attention(q, k, v, causal=causal, compute_dtype=compute_dtype)


def report(settings: Settings) -> None:
    print("\nAttention, tokens x query/key heads x size, in ms. All take and give float32, except")
    print("PyTorch's bfloat16.")
    cases = {}
    for full, heads, key_heads, size, causal in SHAPES:
        tokens = settings.size(full)
        label = f"{tokens} x {heads}/{key_heads} x {size}{', causal' if causal else ''}"
        cases[label] = (tokens, heads, key_heads, size, causal)
    target = 1.5 if loader.matrix_units()["bfloat16"] else None
    compare(settings, "attention", attention, cases, {"bfloat16": target, "int8": target})
