"""Test cases and references for gated activations and `bias_act`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..framework import F
from ..inputs import normal
from ..numerics import Array, Result, Round, sum_to
from ..spec import Case, Operator, case


def activate(r: Round, x: Array, activation: str) -> tuple[Array, Array]:
    """The value and the slope. Each activation is x * gate(x)."""
    if activation == "relu":
        return np.where(x <= 0, 0, x), (x > 0).astype(x.dtype)
    if activation == "gelu":
        gate = r(0.5 * r(1 + r(np.vectorize(math.erf, otypes=[x.dtype])(r(x * math.sqrt(0.5))))))
        gate_slope = r(np.exp(r(-0.5 * x * x)) / math.sqrt(2 * math.pi))
    else:
        a, b = {"silu": (1, 0), "quick_gelu": (1.702, 0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715)}[
            activation
        ]
        gate = r(1 / (1 + np.exp(-r(a * x * r(1 + b * x * x) if b else a * x))))
        gate_slope = r(r(gate * r(1 - gate)) * r(a * (1 + 3 * b * x * x)))
    return r(x * gate), r(gate + r(x * gate_slope))


def gated_formula(activation: str, r: Round, x: Array, y: Array = None) -> Result:
    gate, up = np.split(x, 2, axis=-1) if y is None else (x, y)
    value, slope = activate(r, gate, activation)

    def backward(dz: Array) -> dict[str, Array]:
        dgate, dup = r(r(dz * up) * slope), r(dz * value)
        return {"x": np.concatenate([dgate, dup], -1)} if y is None else {"x": dgate, "y": dup}

    return (r(value * up),), backward


def _geglu_formula(r: Round, x: Array, y: Array = None, approximate: str = "tanh") -> Result:
    return gated_formula("gelu_tanh" if approximate == "tanh" else "gelu", r, x, y)


def bias_act_formula(r: Round, x: Array, bias: Array = None, activation: str = "gelu_tanh") -> Result:
    value, slope = activate(r, x if bias is None else r(x + bias), activation)
    return (value,), lambda dy: {"x": r(dy * slope), "bias": sum_to(r(dy * slope), x.shape[-1:])}


def _cases() -> Iterator[Case]:
    for operator in ("swiglu", "geglu"):
        yield case(operator, "model", x=normal(2, 8, 256), y=normal(2, 8, 256))
        yield case(operator, "model-merged", x=normal(2, 8, 512))
        yield case(operator, "width-17", x=normal(3, 17), y=normal(3, 17))
        yield case(operator, "merged-width-1", x=normal(5, 2))
        yield case(operator, "merged-rank-1", x=normal(70))
        yield case(operator, "many-rows", x=normal(515, 134))
        yield case(operator, "float32-up", x=normal(3, 20), y=normal(3, 20, dtype="float32"))
        yield case(operator, "frozen-gate", x=normal(3, 20, trainable=False), y=normal(3, 20))
        yield case(operator, "saturated", x=normal(4, 50, spread=100), y=normal(4, 50))
        yield case(operator, "no-rows", x=normal(0, 8))
        yield case(operator, "no-channels", x=normal(2, 0), y=normal(2, 0))
    yield case("geglu", "exact", x=normal(3, 70, spread=2), approximate="none")
    for name in ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu"):
        yield case("bias_act", name, x=normal(2, 3, 37, spread=2), bias=normal(37), activation=name)
        yield case("bias_act", f"{name}-saturated", x=normal(4, 50, spread=100), activation=name)
    yield case("bias_act", "model", x=normal(2, 8, 256), bias=normal(256))
    yield case("bias_act", "many-rows", x=normal(1031, 40), bias=normal(40, dtype="float32"))
    yield case("bias_act", "no-rows", x=normal(0, 8), bias=normal(8))


OPERATORS = [
    Operator("swiglu", partial(gated_formula, "silu"), lambda x, y: F.silu(x) * y),
    Operator("geglu", _geglu_formula, lambda x, y: F.gelu(x, approximate=True) * y),
    Operator("bias_act", bias_act_formula, lambda x, bias: F.gelu(x + bias, approximate=True)),
]
CASES = list(_cases())

_MLP = normal(1024, 4864)
BENCHMARKS = [
    case("swiglu", "1024x4864", x=_MLP, y=_MLP),
    case("geglu", "1024x4864", x=_MLP, y=_MLP),
    case("bias_act", "1024x4864", x=_MLP, bias=normal(4864)),
]
