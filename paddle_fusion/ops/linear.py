"""The operators behind `nn.FusedLinear`.

A weight is [K, N] as Paddle stores it, or packed (see `paddle_fusion.packing`).
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.backends.paddle.linear import has_half_matmul
from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import FLOAT_DTYPES
from paddle_fusion.ops.activation import ACTIVATIONS, bias_act, swiglu
from paddle_fusion.ops.norm import rms_norm
from paddle_fusion.packing import PANEL

Parts = tuple[Tensor | None, ...]


def _check_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, width: int) -> None:
    checks.tensor("x", x)
    checks.tensor("weight", weight, FLOAT_DTYPES if scales is None else ("int8",), (2, 3))
    depth = weight.shape[-2]
    checks.shape("x", x, [*x.shape[:-1], depth], "with the layer's input width last")
    stored = [depth, width] if len(weight.shape) == 2 else [-(-width // PANEL), depth, PANEL]
    checks.shape("weight", weight, stored, f"for {width} outputs")
    checks.per_channel("bias", bias, width)
    checks.per_channel("scales", scales, width)


def _check_linear(
    x: Tensor,
    weights: Parts,
    biases: Parts,
    scales: Parts,
    widths: tuple[int, ...],
    residual: Tensor | None,
    activation: str | None,
) -> None:
    for part in zip(weights, biases, scales, widths, strict=True):
        _check_matmul(x, *part)
    checks.choice("activation", activation, (None, "swiglu", *ACTIVATIONS))
    if residual is not None:
        checks.tensor("residual", residual)
        width = sum(widths) // 2 if activation == "swiglu" else sum(widths)
        checks.shape("residual", residual, [*x.shape[:-1], width], "the shape of the output")


def _compose_linear(
    x: Tensor,
    weights: Parts,
    biases: Parts,
    scales: Parts,
    widths: tuple[int, ...],
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    inputs = x if has_half_matmul(x) else widen(x)  # the rest then rounds once
    parts = [MATMUL.run(inputs, *part) for part in zip(weights, biases, scales, widths, strict=True)]
    if activation == "swiglu":
        y = swiglu(*parts)
    else:
        y = parts[0] if len(parts) == 1 else paddle.concat(parts, axis=-1)
        y = y if activation is None else bias_act(y, None, activation)
    return narrow(y if residual is None else y + residual.astype(y.dtype), x)


def _check_normed_linear(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    weights: Parts,
    biases: Parts,
    scales: Parts,
    widths: tuple[int, ...],
    residual: Tensor | None,
    activation: str | None,
) -> None:
    _check_linear(x, weights, biases, scales, widths, residual, activation)
    checks.tensor("norm_weight", norm_weight)
    checks.per_channel("norm_weight", norm_weight, x.shape[-1])
    checks.number("eps", eps, 0)


def _compose_normed_linear(x: Tensor, norm_weight: Tensor, eps: float, *linear: Any) -> Tensor:
    return LINEAR.run(rms_norm(x, norm_weight, eps), *linear)


# x @ weight + bias, differentiable.
MATMUL = Operator(_check_matmul)
# activation([x @ w + b for each part, side by side]) + residual. "swiglu" halves the width.
LINEAR = Operator(_check_linear, _compose_linear)
# LINEAR of rms_norm(x, norm_weight, eps), in one call.
NORMED_LINEAR = Operator(_check_normed_linear, _compose_normed_linear)
