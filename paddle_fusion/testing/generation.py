"""A small random decoder on the engine, and its logits in float64 NumPy, with no cache."""

from __future__ import annotations

from typing import Any

import numpy as np

import paddle_fusion as pf
from paddle_fusion.engine import DecoderSpec, DecoderWeights, Engine, LayerWeights, Request
from paddle_fusion.nn import FusedLinear
from paddle_fusion.testing.numerics import Array
from paddle_fusion.testing.verify import Verdict, to_tensor

VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, LAYERS, BASE = 61, 40, 136, 6, 2, 2, 50.0
# How far below the best exact logit a chosen token may be. A token chosen at random is 2.3 below.
_BOUNDS = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.3}


class TinyDecoder:
    """Llama's blocks, with a bias on q, k and v, grouped heads and M-RoPE."""

    def __init__(self, head_dim: int) -> None:
        random, width = np.random.default_rng(0), (HEADS + 2 * KV_HEADS) * head_dim

        def weight(rows: int, columns: int, gain: float = 1.0) -> Array:
            return random.normal(0, gain * rows**-0.5, (rows, columns))

        self.head_dim, self.sections = head_dim, [head_dim // 4, head_dim // 8, head_dim // 8]
        self.layers = [
            {
                "attention_norm": random.normal(1, 0.2, HIDDEN),
                "qkv": weight(HIDDEN, width, 1.5),
                "out": weight(HEADS * head_dim, HIDDEN, 2),
                "mlp_norm": random.normal(1, 0.2, HIDDEN),
                "gate_up": weight(HIDDEN, 2 * INNER),
                "down": weight(INNER, HIDDEN),
            }
            for _ in range(LAYERS)
        ]
        self.embedding, self.norm = random.normal(size=(VOCABULARY, HIDDEN)), random.normal(1, 0.2, HIDDEN)
        self.head, self.qkv_bias = weight(HIDDEN, VOCABULARY), random.normal(size=width)

    def spec(self, **changes: Any) -> DecoderSpec:
        scaling = {"rope_type": "default", "mrope_section": self.sections}
        fields: dict[str, Any] = {
            "hidden_size": HIDDEN,
            "num_heads": HEADS,
            "num_kv_heads": KV_HEADS,
            "head_dim": self.head_dim,
            "max_length": 1024,
            "rope": {"dim": self.head_dim, "base": BASE, "scaling": scaling},
        }
        return DecoderSpec(**fields | changes)

    def weights(self, dtype: str = "float32", **linear_options: Any) -> DecoderWeights:
        """On the current device."""

        def linear(weight: Array, **options: Any) -> FusedLinear:
            return FusedLinear(to_tensor(weight, dtype), **options, **linear_options)

        layers = [
            LayerWeights(
                to_tensor(layer["attention_norm"], dtype),
                linear(layer["qkv"], biases=to_tensor(self.qkv_bias, dtype)),
                linear(layer["out"]),
                to_tensor(layer["mlp_norm"], dtype),
                linear(layer["gate_up"], activation="swiglu"),
                linear(layer["down"]),
            )
            for layer in self.layers
        ]
        embedding, norm = to_tensor(self.embedding, dtype), to_tensor(self.norm, dtype)
        return DecoderWeights(embedding, layers, norm, linear(self.head))

    def exact_logits(self, x: Array, positions: Array) -> Array:
        """x [S, hidden] at positions [3, S] -> [S, vocabulary]"""

        def normed(x: Array, weight: Array) -> Array:
            return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight

        size = self.head_dim
        angles = np.repeat(positions, self.sections, 0).T * BASE ** (-np.arange(0, size, 2) / size)
        for layer in self.layers:
            heads = (normed(x, layer["attention_norm"]) @ layer["qkv"] + self.qkv_bias).reshape(
                len(x), -1, size
            )
            turned = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * np.exp(1j * angles)[:, None]
            k = turned[:, HEADS:-KV_HEADS].repeat(HEADS // KV_HEADS, 1)
            v = heads[:, -KV_HEADS:].repeat(HEADS // KV_HEADS, 1)
            weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", turned[:, :HEADS], k.conj()).real / size**0.5))
            attended = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v)
            x = x + attended.reshape(len(x), -1) @ layer["out"]
            gate, up = np.split(normed(x, layer["mlp_norm"]) @ layer["gate_up"], 2, 1)
            x = x + (gate / (1 + np.exp(-gate)) * up) @ layer["down"]
        return normed(x, self.norm) @ self.head


def verify_generation(dtype: str) -> Verdict:
    """Five greedy requests of unequal lengths, three at a time, on the current device.

    Each token is judged after those that the device chose, so rounding at a near tie fails nothing.
    """
    model, random = TinyDecoder(64), np.random.default_rng(1)
    sizes: dict[str, Any] = {"batch_size": 3, "cache_tokens": 256, "page_size": 8, "chunk_size": 16}
    prompts = [random.integers(VOCABULARY, size=length).tolist() for length in (3, 21, 8, 1, 13)]
    with pf.record_backends() as served:
        engine = Engine(model.spec(), model.weights(dtype), dtype=dtype, **sizes)
        answers = engine.generate(Request(ids, max_new_tokens=4 + i) for i, ids in enumerate(prompts))

    shortfalls, faults, bound = [0.0], [], _BOUNDS[dtype]
    for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        if len(answer.tokens) != 4 + i:
            faults.append(f"request {i} has {len(answer.tokens)} tokens; expected {4 + i}")
            continue
        ids = [*prompt, *answer.tokens[:-1]]
        logits = model.exact_logits(model.embedding[ids], np.tile(np.arange(len(ids)), (3, 1)))[
            len(prompt) - 1 :
        ]
        shortfalls.append(float((logits.max(1) - logits[np.arange(len(logits)), answer.tokens]).max()))
        if shortfalls[-1] > bound:
            faults.append(
                f"request {i} has a token {shortfalls[-1]:.3g} below the best logit; the bound is {bound}"
            )
    return Verdict(
        "tokens", max(shortfalls), bound, tuple(sorted({name for _, name in served})), tuple(faults)
    )
