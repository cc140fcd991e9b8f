from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import is_empty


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


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return narrow(_normalise(widen(x), weight, None, eps, False, weight_offset), x)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return narrow(_normalise(widen(x), weight, bias, eps, True), x)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return _add_and_normalise(x, residual, weight, None, eps, False)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return _add_and_normalise(x, residual, weight, bias, eps, True)
