"""Casts for computing in float32 or better and rounding the result once.

Paddle's CPU build has almost no 16-bit kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_fusion.core.autograd import Function, Gradients, moved_with_gradient, record
from paddle_fusion.core.device import device_of
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.tensors import UNKNOWN, dtype_name, moved_to_device_of, needs_gradient, size_of

# On a CPU, Paddle's cast to float16 turns values near 2^-80 into values near 2^-15. Scaling down by this
# and back makes them 0, and changes none that float16 can hold. Scaling up first does so to the gradient.
_FLUSH = 2.0**90


def _casts_wrongly(x: Tensor) -> bool:
    return dtype_name(x) == "float16" and device_of(x) == "cpu"


def widen(x: Tensor, like: Tensor | None = None) -> Tensor:
    """`x` in the dtype in which an operator on `like` (by default, on `x`) computes. It may alias `x`."""
    wide = x.astype("float64" if dtype_name(x if like is None else like) == "float64" else "float32")
    return wide * _FLUSH / _FLUSH if _casts_wrongly(x) and needs_gradient(x) else wide


def narrow(wide: Tensor, like: Tensor) -> Tensor:
    """A result rounded to the dtype of `like`."""
    return (wide / _FLUSH * _FLUSH if _casts_wrongly(like) else wide).astype(like.dtype)


def connected_zeros(shape: Sequence[int], first: Tensor, *others: Tensor | None) -> Tensor:
    """The result of an operator with no work to do; in eager mode every input gets a gradient, of zeros.

    An `UNKNOWN` size is that of `first` on the same axis.
    """
    sizes = [size_of(first, axis) if size == UNKNOWN else size for axis, size in enumerate(shape)]
    zeros = paddle.zeros(sizes, first.dtype)
    if not isinstance(first, Tensor):
        return zeros
    zeros = moved_to_device_of(first, zeros)
    if not needs_gradient(first, *others):
        return zeros
    return record(_Connect(zeros), first, *others)[0]


class _Connect(Function):
    def __init__(self, zeros: Tensor) -> None:
        self.zeros = zeros

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.inputs = inputs
        return [self.zeros]

    def backward(self, *_: Tensor | None) -> Gradients:
        return [paddle.zeros_like(x) if x is not None and not x.stop_gradient else None for x in self.inputs]


def nan_where(bad: Tensor, x: Tensor) -> Tensor:
    """`x` with NaN where `bad` holds. The NaN is computed, since a graph saved with one cannot be loaded."""
    return x * (masked_fill(paddle.zeros_like(bad, dtype=x.dtype), bad, math.inf) * 0 + 1)


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`, through any strides, keeping the graph."""
    if 0 in x.shape:
        return x
    # In a static graph the write is a new value, and `x` would skip its gradient.
    if not isinstance(x, Tensor):
        return paddle.static.setitem(x, ..., result)
    x[...] = moved_with_gradient(x, result)  # or else `x` would move
    return x
