"""The workloads that are timed, each with a plain PyTorch equivalent that computes in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_WIDTH, _HEADS, _KV_HEADS, _HEAD_SIZE, _BATCH = 4096, 32, 8, 128, 4


class Workload(NamedTuple):
    """`formula` takes `shapes`' tensors in order. If it trains, all but the tables get a gradient."""

    operator: str
    formula: Callable[..., tuple[Tensor, ...]]
    shapes: dict[str, tuple[int, ...]]
    options: dict[str, Any]
    reread: tuple[str, ...] | None  # the inputs whose bytes backward must read again; None if there is none
    variant: str = ""


class Decoding(NamedTuple):
    """One query for each row, against as many keys in each."""

    rows: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int = 64

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys}x{self.heads}/{self.kv_heads}x{self.head_dim}"


# Each has at least 256 MiB of 16-bit keys and values, several times an H100's L2 cache.
DECODINGS = (
    Decoding(64, 2048, 32, 8, 128),
    Decoding(1, 65536, 32, 8, 128),
    Decoding(128, 2048, 16, 2, 128),
    Decoding(256, 2048, 9, 3, 64),
    Decoding(16, 2048, 32, 32, 128),
)


def _scaled(total: Tensor, weight: Tensor) -> Tensor:
    return total * torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6) * weight.float()


def _rms_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (_scaled(x.float(), weight).to(x.dtype),)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x.float() + residual.float()
    return _scaled(total, weight).to(x.dtype), total.to(x.dtype)


def _swiglu(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    return ((functional.silu(x.float()) * y.float()).to(x.dtype),)


def _geglu(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    return ((functional.gelu(x.float(), approximate="tanh") * y.float()).to(x.dtype),)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.float()
    low, high = wide.chunk(2, -1)
    return (wide * cos.float()[:, None] + torch.cat([-high, low], -1) * sin.float()[:, None]).to(x.dtype)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _rope_qkv(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    q, k, v = qkv.unflatten(-1, (-1, _HEAD_SIZE)).split([_HEADS, _KV_HEADS, _KV_HEADS], 2)
    return _rotated(q, cos, sin), _rotated(k, cos, sin), v.contiguous()


def _normed_rope_qkv(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_norm: Tensor, k_norm: Tensor
) -> tuple[Tensor, ...]:
    q, k, v = qkv.unflatten(-1, (-1, _HEAD_SIZE)).split([_HEADS, _KV_HEADS, _KV_HEADS], 2)
    q, k = _rope(_scaled(q.float(), q_norm), _scaled(k.float(), k_norm), cos, sin)
    return q.to(qkv.dtype), k.to(qkv.dtype), v.contiguous()


def workloads(elements: int) -> Iterator[Workload]:
    """Jobs whose first tensor has at least this many elements."""
    tokens = -(-elements // (_BATCH * _WIDTH))
    hidden, channels = (_BATCH, tokens, _WIDTH), (_WIDTH,)
    tables = {"cos": (tokens, _HEAD_SIZE), "sin": (tokens, _HEAD_SIZE)}
    q, k = ((_BATCH, tokens, heads, _HEAD_SIZE) for heads in (_HEADS, _KV_HEADS))
    qkv = (_BATCH, tokens, (_HEADS + 2 * _KV_HEADS) * _HEAD_SIZE)
    counts = {"num_heads": _HEADS, "num_kv_heads": _KV_HEADS}
    yield Workload("rms_norm", _rms_norm, {"x": hidden, "weight": channels}, {}, ("x", "weight"))
    shapes = {"x": hidden, "residual": hidden, "weight": channels}
    yield Workload("add_rms_norm", _add_rms_norm, shapes, {}, ("x", "weight"))
    yield Workload("swiglu", _swiglu, {"x": hidden, "y": hidden}, {}, ("x", "y"))
    yield Workload("geglu", _geglu, {"x": hidden, "y": hidden}, {}, ("x", "y"))
    yield Workload("rope", _rope, {"q": q, "k": k, **tables}, {}, ("cos", "sin"))
    yield Workload("rope_qkv", _rope_qkv, {"qkv": qkv, **tables}, counts, ("cos", "sin"))
    shapes = {"qkv": qkv, **tables, "q_norm": (_HEAD_SIZE,), "k_norm": (_HEAD_SIZE,)}
    yield Workload("rope_qkv", _normed_rope_qkv, shapes, counts, None, " with norms")


def decode_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's SDPA on unpaged [B, Hk, keys, D]. A group's heads are its queries, so they share K and V."""
    return functional.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v).flatten(1, 2)


def repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    seen = logits.gather(1, input_ids)
    return logits.scatter_(1, input_ids, torch.where(seen < 0, seen * penalty, seen / penalty))
