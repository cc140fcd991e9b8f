"""The jobs that are timed, each with its plain PyTorch formula in float32 arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_WIDTH, _HEADS, _KV_HEADS, _HEAD_SIZE, _BATCH = 4096, 32, 8, 128, 4


class Workload(NamedTuple):
    """`formula` takes `shapes`' tensors in order. All but the tables get a gradient."""

    operator: str
    formula: Callable[..., tuple[Tensor, ...]]
    shapes: dict[str, tuple[int, ...]]
    options: dict[str, Any]
    reread: tuple[str, ...]  # the inputs whose bytes backward must read again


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


def repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    seen = logits.gather(1, input_ids)
    return logits.scatter_(1, input_ids, torch.where(seen < 0, seen * penalty, seen / penalty))
