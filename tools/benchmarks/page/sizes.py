"""The model's size in bytes, and the bytes read from memory for each decoded token."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paddle_fusion.models import SmolVLM
from paddle_fusion.nn import FusedLinear

_BYTES = {"bfloat16": 2, "int8": 1}


def _bytes_of(linears: Iterable[FusedLinear]) -> int:
    return sum(
        x.in_features * x.out_features * (2 if x.activation == "swiglu" else 1) * _BYTES[str(x.weight_dtype)]
        for x in linears
    )


def decoder_bytes(model: SmolVLM) -> int:
    linears: list[Any] = [model.weights.head]
    linears += [
        x for layer in model.weights.layers for x in (layer.qkv, layer.out, layer.gate_up, layer.down)
    ]
    return _bytes_of(linears)


def tower_bytes(model: SmolVLM) -> int:
    linears = [x for layer in model.tower.layers for x in (layer.qkv, layer.out, layer.fc1, layer.fc2)]
    return _bytes_of([*linears, model.tower.embed, model.tower.connector])


def cache_bytes(model: SmolVLM, tokens: int) -> int:
    """Keys and values, in bfloat16."""
    return 2 * 2 * tokens * len(model.weights.layers) * model.spec.num_kv_heads * model.spec.head_dim
