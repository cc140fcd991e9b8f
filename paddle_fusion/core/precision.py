"""Arithmetic in float32 or better, rounded once. Paddle's CPU build has almost no 16-bit kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from paddle_fusion.core.autograd import record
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
    return record(_Connect, zeros, *(x for x in (first, *others) if x is not None))


class _Connect(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, zeros: Tensor, *inputs: Tensor) -> Tensor:
        ctx.gradients = [None if x.stop_gradient else paddle.zeros_like(x) for x in inputs]
        ctx.set_materialize_grads(False)  # Paddle 3.0 crashes on an empty gradient in `paddle.grad`
        return zeros.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, *ctx.gradients)


def nan_where(bad: Tensor, x: Tensor) -> Tensor:
    """`x` with NaN where `bad` holds. The NaN is computed, since a graph saved with one cannot be loaded."""
    return x * (masked_fill(paddle.zeros_like(bad, dtype=x.dtype), bad, math.inf) * 0 + 1)


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`, through any strides, keeping the graph."""
    if 0 not in x.shape:
        x[...] = result
    return x


def without_amp(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps automatic mixed precision from narrowing the function's arithmetic."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        if core._get_amp_attrs()._amp_level == core.AmpLevel.O0:
            return function(*arguments)
        with paddle.amp.auto_cast(enable=False):
            return function(*arguments)

    return run
