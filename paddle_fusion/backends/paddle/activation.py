from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import is_empty, needs_gradient


class _Erf(paddle.autograd.PyLayer):
    """`paddle.erf` with a gradient that can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return paddle.erf(x)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Tensor:
        (x,) = ctx.saved_tensor()
        return incoming * paddle.exp(-x * x) * (2 / math.sqrt(math.pi))


def _erf(x: Tensor) -> Tensor:
    return _Erf.apply(x) if paddle.in_dynamic_mode() and needs_gradient(x) else paddle.erf(x)


# `F.silu` has a NaN gradient below -85, and `F.gelu` no second-order one.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * F.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "quick_gelu": lambda x: x * F.sigmoid(1.702 * x),
    "silu": lambda x: x * F.sigmoid(x),
    "relu": lambda x: paddle.where(x <= 0, paddle.zeros_like(x), x),
}


def _gated(x: Tensor, y: Tensor | None, activation: str) -> Tensor:
    if is_empty(x):
        return connected_zeros([*x.shape[:-1], x.shape[-1] // (2 if y is None else 1)], x, y)
    gate, up = paddle.chunk(widen(x), 2, axis=-1) if y is None else (widen(x), widen(y, x))
    return narrow(_ACTIVATIONS[activation](gate) * up, x)


def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    return _gated(x, y, "silu")


def geglu(x: Tensor, y: Tensor | None, approximate: str) -> Tensor:
    return _gated(x, y, "gelu_tanh" if approximate == "tanh" else "gelu")


def bias_act(x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if is_empty(x):
        return connected_zeros(x.shape, x, bias)
    return narrow(_ACTIVATIONS[activation](widen(x) if bias is None else widen(x) + widen(bias, x)), x)
