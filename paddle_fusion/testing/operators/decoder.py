"""Test cases and the reference for the engine's forward pass.

A prompt is prefilled in chunks, and the output is the logits after each token.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..framework import F, Tensor, dtype_name, paddle, pf
from ..inputs import ids, normal, rotary_angles
from ..numerics import Array, Result, Round
from ..spec import Case, Input, Operator, Prepared, case
from .activation import gated_formula
from .attention import attention_formula, plain_attention
from .norm import plain_rms_norm
from .rope import plain_rope_qkv, rope_qkv_formula

_EPS, _BASE = 1e-6, 100.0


def _formula(
    r: Round,
    embedding: Array,
    prompt: Array,
    norms: Array,
    qkv: Array,
    out: Array,
    gate_up: Array,
    down: Array,
    head: Array,
    heads: tuple[int, int],
    chunk_size: int | None = None,  # must not matter
    qkv_bias: Array = 0.0,
    rotated: int | None = None,
    interleaved: bool = False,
    windows: tuple[int | None, ...] | None = None,
    **scores: Any,
) -> Result:
    def normed(x: Array, weight: Array) -> Array:
        return r(r(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + _EPS)) * weight)

    angles = rotary_angles(len(prompt), rotated or out.shape[1] // heads[0], _BASE, interleaved)
    x, cos, sin = embedding[prompt][None], r(np.cos(angles)), r(np.sin(angles))
    for i, window in enumerate(windows or [None] * len(qkv)):
        merged = r(normed(x, norms[2 * i]) @ qkv[i] + qkv_bias)
        q, k, v = rope_qkv_formula(r, merged, cos, sin, *heads, interleaved=interleaved)[0]
        (attended,), _ = attention_formula(r, q, k, v, causal=True, window=(window, 0), **scores)
        x = r(x + r(attended.reshape(1, len(prompt), -1) @ out[i]))
        (hidden,), _ = gated_formula("silu", r, r(normed(x, norms[2 * i + 1]) @ gate_up[i]))
        x = r(x + r(hidden @ down[i]))
    return (r(normed(x[0], norms[-1]) @ head),), lambda *_: {}


def engine_for(
    embedding: Tensor,
    norms: Tensor,
    qkv: Tensor,
    out: Tensor,
    gate_up: Tensor,
    down: Tensor,
    head: Tensor,
    heads: tuple[int, int],
    max_length: int,
    chunk_size: int,
    batch_size: int = 1,
    qkv_bias: Tensor | None = None,
    rotated: int | None = None,
    interleaved: bool = False,
    **options: Any,
) -> pf.engine.Engine:
    head_dim, linear = out.shape[1] // heads[0], pf.nn.FusedLinear
    spec = pf.engine.DecoderSpec(
        hidden_size=embedding.shape[1],
        num_heads=heads[0],
        num_kv_heads=heads[1],
        head_dim=head_dim,
        max_length=max_length,
        rope={"dim": rotated or head_dim, "base": _BASE, "interleaved": interleaved},
        norm_eps=_EPS,
        **options,
    )
    layers = [
        pf.engine.LayerWeights(
            norms[2 * i],
            linear(qkv[i], qkv_bias),
            linear(out[i]),
            norms[2 * i + 1],
            linear(gate_up[i], activation="swiglu"),
            linear(down[i]),
        )
        for i in range(len(qkv))
    ]
    weights = pf.engine.DecoderWeights(embedding, layers, norms[-1], linear(head))
    return pf.engine.Engine(
        spec,
        weights,
        batch_size=batch_size,
        cache_tokens=max_length,
        page_size=8,
        chunk_size=chunk_size,
        dtype=dtype_name(embedding),
    )


def _prepare(prompt: Tensor, **model: Any) -> Prepared:
    engine, request = engine_for(max_length=len(prompt) + 1, **model), pf.engine.Request(prompt.tolist())
    return Prepared(lambda: paddle.to_tensor(engine.logits(request)).astype(model["embedding"].dtype))


def _plain(
    embedding: Tensor,
    prompt: Tensor,
    norms: Tensor,
    qkv: Tensor,
    out: Tensor,
    gate_up: Tensor,
    down: Tensor,
    head: Tensor,
    heads: tuple[int, int],
    chunk_size: int,
) -> Tensor:
    angles = rotary_angles(len(prompt), out.shape[1] // heads[0], _BASE)
    cos, sin = (paddle.to_tensor(table(angles)).astype(embedding.dtype) for table in (np.cos, np.sin))
    x = F.embedding(prompt, embedding)[None]
    for i in range(len(qkv)):
        q, k, v = plain_rope_qkv(plain_rms_norm(x, norms[2 * i]) @ qkv[i], cos, sin, *heads)
        x = x + plain_attention(q, k, v, causal=True).flatten(2) @ out[i]
        gate, up = (plain_rms_norm(x, norms[2 * i + 1]) @ gate_up[i]).chunk(2, axis=-1)
        x = x + (F.silu(gate) * up) @ down[i]
    return plain_rms_norm(x[0], norms[-1]) @ head


def decoder_case(
    label: str,
    tokens: int,
    heads: tuple[int, int],
    head_dim: int,
    hidden: int = 48,
    inner: int = 40,
    vocab_size: int = 50,
    layers: int = 2,
    qkv_gain: float = 1.0,
    out_gain: float = 1.0,
    **options: object,
) -> Case:
    def weight(*shape: int, gain: float = 1.0) -> Input:
        return normal(*shape, spread=gain * shape[-2] ** -0.5, trainable=False)

    return case(
        "decoder_step",
        label,
        embedding=normal(vocab_size, hidden, trainable=False),
        prompt=ids(tokens, below=vocab_size),
        norms=normal(2 * layers + 1, hidden, mean=1.0, spread=0.2, trainable=False),
        qkv=weight(layers, hidden, (heads[0] + 2 * heads[1]) * head_dim, gain=qkv_gain),
        out=weight(layers, heads[0] * head_dim, hidden, gain=out_gain),
        gate_up=weight(layers, hidden, 2 * inner),
        down=weight(layers, inner, hidden),
        head=weight(hidden, vocab_size),
        heads=heads,
        **options,
    )


OPERATORS = [Operator("decoder_step", _formula, _plain, _prepare)]
CASES = [
    decoder_case("model", 17, (4, 2), 64, chunk_size=16),
    decoder_case(
        "token-by-token", 5, (3, 1), 10, hidden=21, inner=9, chunk_size=1, rotated=6, interleaved=True
    ),
    decoder_case("windows", 21, (2, 2), 8, chunk_size=10, windows=(3, None), softcap=2.0, scale=0.5),
    decoder_case("many-tokens", 150, (4, 1), 16, hidden=96, inner=200, layers=1, chunk_size=128),
]
BENCHMARKS = [decoder_case("128x576-4-layers", 128, (9, 3), 64, 576, 1536, 4096, 4, chunk_size=512)]
