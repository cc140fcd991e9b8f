"""Test cases and references for RMSNorm and LayerNorm, alone and after a residual add."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..framework import F, Tensor, paddle
from ..inputs import normal, weight
from ..numerics import Array, Result, Round, sum_to
from ..spec import Case, Operator, case


def norm_formula(
    centred: bool,
    r: Round,
    x: Array,
    residual: Array = None,
    weight: Array = None,
    bias: Array = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Result:
    def mean(a: Array) -> Array:
        return r(a.sum(-1, keepdims=True) / max(a.shape[-1], 1))

    eps = (1e-5 if centred else 1e-6) if eps is None else eps
    total = x if residual is None else r(x + residual)
    shifted = r(total - mean(total)) if centred else total
    inverse = r(1 / np.sqrt(mean(r(shifted * shifted)) + eps))
    unit, scale = r(shifted * inverse), r((1.0 if weight is None else weight) + weight_offset)
    y = r(r(unit * scale) + (0.0 if bias is None else bias))

    def backward(dy: Array, dtotal: Array = 0.0) -> dict[str, Array]:
        g = r(dy * scale)
        dx = r(g - r(unit * mean(r(g * unit))))
        dx = r(r(inverse * (r(dx - mean(g)) if centred else dx)) + dtotal)
        width = x.shape[-1:]
        return {"x": dx, "residual": dx, "weight": sum_to(r(dy * unit), width), "bias": sum_to(dy, width)}

    return ((y,) if residual is None else (y, total)), backward


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.astype("float32")
    return (wide * paddle.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).astype(x.dtype) * weight


def _plain_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _plain_add(
    norm: Callable[..., Tensor], x: Tensor, residual: Tensor, **rest: Tensor
) -> tuple[Tensor, ...]:
    total = x + residual
    return norm(total, **rest), total


def _cases() -> Iterator[Case]:
    for operator in ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"):

        def norm(label: str, *shape: int, operator: str = operator, **changes: Any) -> Case:
            arguments = {"x": normal(*shape), "weight": weight(shape[-1])}
            arguments |= {"residual": normal(*shape)} if "add" in operator else {}
            arguments |= {"bias": normal(shape[-1])} if "layer" in operator else {}
            return case(operator, label, **arguments | changes)

        yield norm("model", 2, 8, 256)
        yield norm("model-one-token", 1, 1, 1024)
        yield norm("width-17", 3, 5, 17, eps=0.1)
        yield norm("width-1", 4, 1, eps=0.5)
        yield norm("rank-1", 100)
        yield norm("wide", 2, 4099)
        yield norm("many-rows", 1031, 72)
        absent: dict[str, Any] = dict.fromkeys(("weight", "bias") if "layer" in operator else ("weight",))
        yield norm("no-weight", 5, 33, **absent)
        yield norm("float32-weight", 4, 40, weight=weight(40, "float32"))
        yield norm("bfloat16-weight", 4, 40, weight=weight(40, "bfloat16"))
        yield norm("frozen-weight", 4, 40, weight=normal(40, trainable=False))
        yield norm("frozen-x", 4, 40, x=normal(4, 40, trainable=False))
        yield norm("squares-beyond-float16", 3, 64, x=normal(3, 64, spread=1000))
        yield norm("no-rows", 0, 8)
        yield norm("no-channels", 3, 0)
    yield case("rms_norm", "offset", x=normal(3, 24), weight=normal(24, spread=0.1), weight_offset=1.0)
    yield case("rms_norm", "offset-alone", x=normal(3, 24), weight_offset=0.5)
    yield case("layer_norm", "large-mean", x=normal(3, 200, mean=300), weight=weight(200))
    yield case("layer_norm", "bias-alone", x=normal(3, 24), bias=normal(24, dtype="float16"))
    yield case("add_rms_norm", "float32-residual", x=normal(3, 24), residual=normal(3, 24, dtype="float32"))


OPERATORS = [
    Operator("rms_norm", partial(norm_formula, False), plain_rms_norm),
    Operator("add_rms_norm", partial(norm_formula, False), partial(_plain_add, plain_rms_norm)),
    Operator("layer_norm", partial(norm_formula, True), _plain_layer_norm),
    Operator("add_layer_norm", partial(norm_formula, True), partial(_plain_add, _plain_layer_norm)),
]
CASES = list(_cases())

_HIDDEN = normal(1024, 1536)
BENCHMARKS = [
    case("rms_norm", "1024x1536", x=_HIDDEN, weight=weight(1536)),
    case("rms_norm", "one-token", x=normal(1, 1, 1536), weight=weight(1536)),
    case("add_rms_norm", "1024x1536", x=_HIDDEN, residual=_HIDDEN, weight=weight(1536)),
    case("layer_norm", "1024x1536", x=_HIDDEN, weight=weight(1536), bias=normal(1536)),
    case("add_layer_norm", "1024x1536", x=_HIDDEN, residual=_HIDDEN, weight=weight(1536), bias=normal(1536)),
]
