"""The matmul operators behind `nn.FusedLinear`, `merge_qkv` and a patched model's linear layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.device import device_of
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import Constraint, no_gradient, require
from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.registry import lacks_kernel
from paddle_fusion.core.tensors import (
    FLOAT_DTYPES,
    is_empty,
    needs_gradient,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.activation import ACTIVATIONS, bias_act, geglu, swiglu
from paddle_fusion.ops.native import (
    EAGER_ONLY,
    Inputs,
    NativeOp,
    Options,
    Run,
    eager_if,
    or_constant,
    with_copied_bias,
)
from paddle_fusion.ops.norm import layer_norm, rms_norm
from paddle_fusion.ops.weight import ROW_MAJOR, PackedWeight, is_in_words, unpack_in_paddle

# The weights that read one input, and a bias or None for each.
Operands = tuple[tuple[PackedWeight, ...], tuple[Tensor | None, ...]]
GATED = ("swiglu", "geglu")  # activations of (gate, up), which halve the width


class Norm(NamedTuple):
    """LayerNorm if `centred`, and else RMSNorm, which has no bias and may offset its weight."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centred: bool = False
    weight_offset: float = 0.0


@untraced
def linear(
    x: Tensor,
    operands: Operands,
    residual: Tensor | None = None,
    activation: str | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """activation([x @ w + b for each weight, side by side]) + residual.

    With `norm`, x is normalised first.
    """
    if norm is None:
        return LinearOp.run(x, *operands, residual, activation)
    return NormedLinear.run(x, *operands, residual, activation, *norm)


@untraced
def mlp(
    x: Tensor,
    first: Operands,
    second: Operands,
    residual: Tensor | None = None,
    activation: str | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """Two `linear`s, with the norm and activation in the first and the residual in the second.

    On a matrix unit the hidden layer is rounded as it is produced, and never stored in full width.
    """
    if not isinstance(x, Tensor):
        return linear(linear(x, first, None, activation, norm), second, residual)
    return Mlp.run(x, *first, residual, activation, *(norm or (None, 0.0, None, False, 0.0)), *second)


def normalised(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight, eps, bias, centred, offset = norm
    return layer_norm(x, weight, bias, eps) if centred else rms_norm(x, weight, eps, weight_offset=offset)


class Matmul(Operator, name="matmul"):
    """x @ weight + bias, differentiable."""

    x: Tensor
    weight: PackedWeight
    bias: Tensor | None

    native_constraints = (
        require(
            lambda call: call.weight.format == ROW_MAJOR or not needs_gradient(call.weight.data, call.bias),
            "a packed layer has no gradient for its weight or bias",
        ),
        eager_if(lambda call: is_in_words(call.weight)),
    )

    def check(self) -> None:
        _check_projection(self.x, (self.weight,), (self.bias,))

    def native(self, run: Run) -> Tensor:
        x, (format, weight, scales, k, n), bias = self.x, self.weight, self.bias
        if needs_gradient(weight, bias):
            inputs = x, weight, or_constant(bias, 0.0, x, n)
            return run(_MATMUL, inputs, (not x.stop_gradient, not weight.stop_gradient))[0]
        return run(_FROZEN_MATMUL, (x, weight, bias, scales), (format, k, n))[0]

    def fallback(self) -> Tensor:
        x, bias = self.x, self.bias
        if is_empty(x):
            y = connected_zeros([*x.shape[:-1], self.weight.out_features], x, self.weight.data, bias)
            return y if bias is None or is_empty(y) else narrow(widen(y) + widen(bias, y), y)  # no channels
        weight = unpack_in_paddle(self.weight)
        inputs = x if weight.dtype == x.dtype and has_half_matmul(x) else widen(x)
        y = paddle.matmul(inputs, weight.astype(inputs.dtype))
        return (y if bias is None else y + bias.astype(y.dtype)).astype(x.dtype)


class LinearOp(Operator, name="linear"):
    x: Tensor
    weights: tuple[PackedWeight, ...]
    biases: tuple[Tensor | None, ...]
    residual: Tensor | None
    activation: str | None

    native_constraints: ClassVar[tuple[Constraint, ...]] = (
        require(
            lambda call: (
                call.activation not in GATED or len(call.weights) == 2 or call.weights[0].format == ROW_MAJOR
            ),
            "a packed [gate | up] weight cannot be split",
        ),
        no_gradient(),
        eager_if(lambda call: any(map(is_in_words, call.weights))),
    )

    def check(self) -> None:
        _check_residual(self.residual, self.x, self.check_layer())

    def check_layer(self) -> int:
        """-> the width of its output"""
        width = _check_projection(self.x, self.weights, self.biases)
        checks.choice("activation", self.activation, (None, *GATED, *ACTIVATIONS))
        return width // 2 if self.activation in GATED else width

    def native(self, run: Run) -> Tensor:
        inputs = self.x, self.weights, self.biases, self.residual, None, None, None, None
        return run(_LINEAR, inputs, (self.activation or "identity", 0.0, False, 0.0))[0]

    def compose(self) -> Tensor:
        x = self.x if has_half_matmul(self.x) else widen(self.x)  # the rest then rounds once
        parts = [Matmul.run(x, weight, bias) for weight, bias in zip(self.weights, self.biases, strict=True)]
        return narrow(epilogue(parts, self.activation, self.residual), self.x)


class NormedLinear(LinearOp, name="normed_linear"):
    norm_weight: Tensor
    eps: float
    norm_bias: Tensor | None
    centred: bool
    weight_offset: float

    native_constraints = (
        *LinearOp.native_constraints,
        eager_if(lambda call: call.centred or call.weight_offset),
    )

    @property
    def norm(self) -> Norm | None:
        fields = self.norm_weight, self.eps, self.norm_bias, self.centred, self.weight_offset
        return None if self.norm_weight is None else Norm(*fields)

    def check(self) -> None:
        super().check()
        checks.tensor("norm_weight", self.norm_weight)
        self.check_norm()

    def check_norm(self) -> None:
        checks.per_channel("norm_weight", self.norm_weight, self.x.shape[-1])
        checks.per_channel("norm_bias", self.norm_bias, self.x.shape[-1])
        checks.number("eps", self.eps, 0)

    def native(self, run: Run) -> Tensor:
        return self.run_before(run, None, None)

    def run_before(self, run: Run, *second: object) -> Tensor:
        """The native call, given the weights and biases of a second layer."""
        inputs = self.x, self.weights, self.biases, self.residual, self.norm_weight, self.norm_bias, *second
        options = self.activation or "identity", float(self.eps), self.centred, float(self.weight_offset)
        return run(_LINEAR, inputs, options)[0]

    def compose(self) -> Tensor:
        x, *rest = LinearOp.arguments(self)
        return LinearOp.run(normalised(x, self.norm), *rest)


class Mlp(NormedLinear, name="mlp"):
    """`norm_weight` may be None, for no norm."""

    second_weights: tuple[PackedWeight, ...]
    second_biases: tuple[Tensor | None, ...]

    native_constraints = (*LinearOp.native_constraints, EAGER_ONLY)

    def check(self) -> None:
        hidden = self.check_layer()
        self.check_norm()
        for weight, bias in zip(self.second_weights, self.second_biases, strict=True):
            if weight.in_features != hidden:
                raise ValueError(
                    f"the second layer reads {weight.in_features} channels; expected the first's {hidden}"
                )
            _check_part(weight, bias)
        _check_residual(self.residual, self.x, sum(weight.out_features for weight in self.second_weights))

    def native(self, run: Run) -> Tensor:
        return self.run_before(run, self.second_weights, self.second_biases)

    def compose(self) -> Tensor:
        hidden = linear(self.x, (self.weights, self.biases), None, self.activation, self.norm)
        return linear(hidden, (self.second_weights, self.second_biases), self.residual)


def _exported_linear(inputs: Inputs, options: Options) -> Sequence[Any]:
    (x, weights, biases, residual, norm_weight, *_), (activation, eps, *_) = inputs, options
    parts = [(weight.data, weight.scales, bias) for weight, bias in zip(weights, biases, strict=True)]
    parameters = [tensor for part in parts for tensor in part if tensor is not None]
    return x, parameters, residual, norm_weight, [weight.out_features for weight in weights], activation, eps


_LINEAR = NativeOp(kernels.linear, exported=_exported_linear)
_MATMUL = NativeOp(kernels.matmul, kernels.matmul_grad, with_copied_bias)
_FROZEN_MATMUL = NativeOp(
    kernels.frozen_matmul,
    kernels.frozen_matmul_grad,
    saves=lambda inputs, outputs: (inputs[1], inputs[3]),  # the weight and its scales
    exported=lambda inputs, options: (*inputs, options[-1]),
)


def epilogue(parts: list[Tensor], activation: str | None, residual: Tensor | None) -> Tensor:
    """activation([the parts side by side]) + residual, in their dtype."""
    first = parts[0]
    if activation in GATED:
        y = (swiglu if activation == "swiglu" else geglu)(*parts)
    else:
        y = first
        if len(parts) > 1 and is_empty(first):  # Paddle 3.0 cannot concatenate empty tensors
            y = connected_zeros([*first.shape[:-1], sum(part.shape[-1] for part in parts)], *parts)
        elif len(parts) > 1:
            y = paddle.concat(parts, axis=-1)
        y = y if activation is None else bias_act(y, None, activation)
    if residual is None:
        return y
    if is_empty(y):
        return connected_zeros(y.shape, y, residual)
    if has_half_matmul(y) and residual.dtype == y.dtype:
        return y + residual
    return narrow(widen(y) + widen(residual, y), y)  # a CPU cannot add 16-bit tensors


def has_half_matmul(x: Tensor) -> bool:
    return device_of(x) != "cpu" and not lacks_kernel("matmul", x)


def _check_projection(x: Tensor, weights: Sequence[PackedWeight], biases: Sequence[Tensor | None]) -> int:
    """-> the weights' width in all"""
    checks.tensor("x", x)
    for weight, bias in zip(weights, biases, strict=True):
        _check_part(weight, bias)
        checks.shape("x", x, [*x.shape[:-1], weight.in_features], "with the layer's input width last")
    return sum(weight.out_features for weight in weights)


def _check_part(weight: PackedWeight, bias: Tensor | None) -> None:
    checks.tensor("weight", weight.data, FLOAT_DTYPES if weight.scales is None else ("int8",))
    checks.per_channel("bias", bias, weight.out_features)


def _check_residual(residual: Tensor | None, x: Tensor, width: int) -> None:
    if residual is not None:
        checks.tensor("residual", residual)
        checks.shape("residual", residual, [*x.shape[:-1], width], "the shape of the output")
