from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.device import device_of
from paddle_fusion.core.precision import connected_zeros, widen
from paddle_fusion.core.tensors import is_empty
from paddle_fusion.packing import unpack


def has_half_matmul(x: Tensor) -> bool:
    return device_of(x) in ("gpu", "rocm", "xpu")


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, width: int) -> Tensor:
    if is_empty(x):
        return connected_zeros([*x.shape[:-1], width], x, weight, bias)
    if len(weight.shape) == 3:
        weight = unpack(weight, scales, width)
    inputs = x if weight.dtype == x.dtype and has_half_matmul(x) else widen(x)
    y = paddle.matmul(inputs, weight.astype(inputs.dtype))
    return (y if bias is None else y + bias.astype(y.dtype)).astype(x.dtype)
