"""RMSNorm and LayerNorm over the last axis: alone, after a residual add, or gated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import (
    is_empty,
    needs_gradient,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import Inputs, NativeOp, Options, Run, or_constant, with_copied_bias


@untraced
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """x / sqrt(mean(x²) + eps) * (weight + weight_offset). An absent weight is 1."""
    return RMSNorm.run(x, weight, eps, weight_offset)


@untraced
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(x + residual), x + residual). The sum is normalised before it is rounded."""
    if weight_offset != 0:  # in float32, where a small weight is not lost beside its offset
        checks.tensor("weight", weight)
        checks.number("weight_offset", weight_offset)
        weight = widen(weight) + weight_offset
    return AddRMSNorm.run(x, residual, weight, eps)


@untraced
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    return LayerNorm.run(x, weight, bias, eps)


@untraced
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Returns (layer_norm(x + residual), x + residual). The sum is normalised before it is rounded."""
    return AddLayerNorm.run(x, residual, weight, bias, eps)


@untraced
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """rms_norm(x, weight) * silu(gate)."""
    return GatedRMSNorm.run(x, gate, weight, eps)


class RMSNorm(Operator, name="rms_norm"):
    x: Tensor
    weight: Tensor | None
    eps: float
    weight_offset: float

    def check(self) -> None:
        _check_norm(self.x, self.weight, None, self.eps)
        checks.number("weight_offset", self.weight_offset)

    def native(self, run: Run) -> Tensor:
        weight, offset = self.weight, float(self.weight_offset)
        if offset and weight is not None and needs_gradient(self.x, weight):
            weight = weight.clone()  # backward must not see a later update, as with `offset + weight`
        return run(_NORM, (self.x, weight, None), (float(self.eps), offset, False))[0]

    def fallback(self) -> Tensor:
        return narrow(
            _normalise(widen(self.x), self.weight, None, self.eps, False, self.weight_offset), self.x
        )


class LayerNorm(Operator, name="layer_norm"):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def check(self) -> None:
        _check_norm(self.x, self.weight, self.bias, self.eps)

    def native(self, run: Run) -> Tensor:
        return run(_NORM, (self.x, self.weight, self.bias), (float(self.eps), 0.0, True))[0]

    def fallback(self) -> Tensor:
        return narrow(_normalise(widen(self.x), self.weight, self.bias, self.eps, True), self.x)


class AddRMSNorm(Operator, name="add_rms_norm"):
    x: Tensor
    residual: Tensor
    weight: Tensor | None
    eps: float

    def check(self) -> None:
        _check_norm(self.x, self.weight, None, self.eps)
        checks.like("residual", self.residual, "x", self.x)

    def native(self, run: Run) -> tuple[Tensor, ...]:
        return tuple(
            run(_ADD_NORM, (self.x, self.residual, self.weight, None), (float(self.eps), 0.0, False))
        )

    def fallback(self) -> tuple[Tensor, Tensor]:
        return _add_and_normalise(self.x, self.residual, self.weight, None, self.eps, False)


class AddLayerNorm(Operator, name="add_layer_norm"):
    x: Tensor
    residual: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def check(self) -> None:
        _check_norm(self.x, self.weight, self.bias, self.eps)
        checks.like("residual", self.residual, "x", self.x)

    def native(self, run: Run) -> tuple[Tensor, ...]:
        return tuple(
            run(_ADD_NORM, (self.x, self.residual, self.weight, self.bias), (float(self.eps), 0.0, True))
        )

    def fallback(self) -> tuple[Tensor, Tensor]:
        return _add_and_normalise(self.x, self.residual, self.weight, self.bias, self.eps, True)


class GatedRMSNorm(Operator, name="gated_rms_norm"):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    eps: float

    def check(self) -> None:
        _check_norm(self.x, self.weight, None, self.eps)
        checks.like("gate", self.gate, "x", self.x)

    def native(self, run: Run) -> Tensor:
        inputs = self.x, self.gate, or_constant(self.weight, 1.0, self.x)
        return run(_GATED_NORM, inputs, (float(self.eps),))[0]

    def fallback(self) -> Tensor:
        x = self.x
        if is_empty(x):
            return connected_zeros(x.shape, x, self.gate, self.weight)
        gate = widen(self.gate, x)
        return narrow(_normalise(widen(x), self.weight, None, self.eps, False) * gate * F.sigmoid(gate), x)


def _exported(inputs: Inputs, options: Options) -> Sequence[Any]:
    *summands, weight, bias = inputs
    return *summands, or_constant(weight, 1.0, inputs[0]), or_constant(bias, 0.0, inputs[0]), *options


_NORM = NativeOp(kernels.norm, kernels.norm_grad, with_copied_bias, _exported)
_GATED_NORM = NativeOp(kernels.gated_norm, kernels.gated_norm_grad)
# Backward keeps the sum and not x. In a transformer the residual is the sum of the norm before.
_ADD_NORM = NativeOp(
    kernels.add_norm,
    kernels.add_norm_grad,
    lambda inputs, outputs: with_copied_bias((outputs[1], *inputs[1:])),
    _exported,
)


def _check_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    checks.tensor("x", x)
    checks.per_channel("weight", weight, x.shape[-1])
    checks.per_channel("bias", bias, x.shape[-1])
    checks.number("eps", eps, 0)


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool, offset: float = 0.0
) -> Tensor:
    if is_empty(x):
        return connected_zeros(x.shape, x, weight, bias)
    if centred:
        x = x - x.mean(-1, keepdim=True)
        x = x - x.mean(-1, keepdim=True)  # the first mean's rounding error
    y = x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + float(eps))
    if weight is not None:
        y = y * (widen(weight, x) + float(offset) if offset else widen(weight, x))
    elif offset:
        y = y * (1.0 + offset)
    return y if bias is None else y + widen(bias, x)


def _add_and_normalise(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    if is_empty(x):
        return connected_zeros(x.shape, x, residual, weight, bias), connected_zeros(x.shape, x, residual)
    total = widen(x) + widen(residual, x)
    return narrow(_normalise(total, weight, bias, eps, centred), x), narrow(total, x)
