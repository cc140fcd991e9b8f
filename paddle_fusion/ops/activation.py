"""Gated activations, and an activation after a bias."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.autograd import Function, Gradients, record
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import (
    UNKNOWN,
    is_empty,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import NativeOp, Run, or_constant

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu")


@untraced
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """silu(x) * y. With one input, its last axis is [gate | up]."""
    return SwiGLU.run(x, y)


@untraced
def geglu(x: Tensor, y: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """gelu(x) * y, with `approximate` "tanh" or "none". With one input, its last axis is [gate | up]."""
    return GeGLU.run(x, y, checks.lowered(approximate))


@untraced
def bias_act(x: Tensor, bias: Tensor | None = None, activation: str = "gelu_tanh") -> Tensor:
    """activation(x + bias), for "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu"."""
    return BiasAct.run(x, bias, checks.lowered(activation))


class SwiGLU(Operator, name="swiglu"):
    x: Tensor
    y: Tensor | None

    @property
    def activation(self) -> str:
        return "silu"

    def check(self) -> None:
        x = self.x
        checks.tensor("x", x)
        if self.y is not None:
            checks.like("y", self.y, "x", x)
        elif x.shape[-1] != UNKNOWN and x.shape[-1] % 2:
            raise ValueError(f"x has shape {list(x.shape)}; expected an even last axis, [gate | up]")

    def native(self, run: Run) -> Tensor:
        if self.y is None:
            return run(_GATED_MERGED, (self.x,), (self.activation,))[0]
        return run(_GATED, (self.x, self.y), (self.activation,))[0]

    def fallback(self) -> Tensor:
        x, y = self.x, self.y
        if is_empty(x):
            return connected_zeros([*x.shape[:-1], x.shape[-1] // (2 if y is None else 1)], x, y)
        gate, up = paddle.chunk(widen(x), 2, axis=-1) if y is None else (widen(x), widen(y, x))
        return narrow(_ACTIVATIONS[self.activation](gate) * up, x)


class GeGLU(SwiGLU, name="geglu"):
    approximate: str

    @property
    def activation(self) -> str:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"

    def check(self) -> None:
        super().check()
        checks.choice("approximate", self.approximate, ("tanh", "none"))


class BiasAct(Operator, name="bias_act"):
    x: Tensor
    bias: Tensor | None
    activation: str

    def check(self) -> None:
        checks.tensor("x", self.x)
        checks.per_channel("bias", self.bias, self.x.shape[-1])
        checks.choice("activation", self.activation, ACTIVATIONS)

    def native(self, run: Run) -> Tensor:
        return run(_BIAS_ACT, (self.x, or_constant(self.bias, 0.0, self.x)), (self.activation,))[0]

    def fallback(self) -> Tensor:
        x, bias = self.x, self.bias
        if is_empty(x):
            return connected_zeros(x.shape, x, bias)
        return narrow(
            _ACTIVATIONS[self.activation](widen(x) if bias is None else widen(x) + widen(bias, x)), x
        )


_GATED = NativeOp(kernels.gated, kernels.gated_grad)
_GATED_MERGED = NativeOp(kernels.gated_merged, kernels.gated_merged_grad)
_BIAS_ACT = NativeOp(kernels.bias_act, kernels.bias_act_grad)


class _Erf(Function):
    """`paddle.erf` with a gradient that can be differentiated again."""

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        self.save(x)
        return [paddle.erf(x)]

    def backward(self, incoming: Tensor) -> Gradients:
        (x,) = self.saved()
        return [incoming * paddle.exp(-x * x) * (2 / math.sqrt(math.pi))]


def _erf(x: Tensor) -> Tensor:
    return record(_Erf(), x)[0] if paddle.in_dynamic_mode() else paddle.erf(x)


# `F.silu` has a NaN gradient below -85, and `F.gelu` no second-order one.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * F.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "quick_gelu": lambda x: x * F.sigmoid(1.702 * x),
    "silu": lambda x: x * F.sigmoid(x),
    "relu": lambda x: paddle.where(x <= 0, paddle.zeros_like(x), x),
}
