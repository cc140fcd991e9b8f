"""Helpers that query tensors and create new ones on the same device, in eager mode and static graphs."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor
from paddle.pir.core import _convert_into_value

from paddle_fusion.native import framework

TENSOR_TYPES = (Tensor, paddle.pir.Value)
T = TypeVar("T")

KERNEL_DTYPES = ("float32", "bfloat16", "float16")
FLOAT_DTYPES = (*KERNEL_DTYPES, "float64")
INDEX_DTYPES = ("int32", "int64")
UNKNOWN = -1  # a static graph's size for an axis that is set at run time

# `to_static` calls such a function as it is. One that it rewrites may lose its parameters' defaults.
untraced = paddle.jit.not_to_static
# In its default mode it would still follow the bytecode of what such a function calls, and fail in dispatch.
paddle.base.core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[1]}{os.sep}",))


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).rpartition(".")[2].lower()


def is_empty(x: Tensor) -> bool:
    return 0 in x.shape


def is_auto_parallel(*values: object) -> bool:
    """Whether one is a DistTensor, as `paddle.distributed.shard_tensor` makes. No kernel can read those."""
    return any(isinstance(x, Tensor) and x.is_dist() for x in values)


def size_of(x: Tensor, axis: int) -> int | Tensor:
    """An axis's size: an int, or a scalar tensor where a static graph does not know it."""
    size = x.shape[axis]
    return paddle.shape(x)[axis].astype("int64") if size == UNKNOWN else size


def values_are_cheap(x: Tensor) -> bool:
    """Whether the host can read `x` without stalling a device."""
    return isinstance(x, Tensor) and x.place.is_cpu_place()


def needs_gradient(*tensors: Tensor | None) -> bool:
    return paddle.is_grad_enabled() and any(x is not None and not x.stop_gradient for x in tensors)


def on_host(values: ArrayLike, dtype: str | None = None) -> Tensor:
    """A copy of `values` on the CPU, whatever the current device."""
    array = np.ascontiguousarray(values, dtype)
    return framework.from_numpy(array) if array.size else Tensor(array, paddle.CPUPlace())


def moved_to(x: Tensor, place: paddle.base.core.Place) -> Tensor:
    """`x` itself if it is there already. A copy has no gradient."""
    return x if x.place._equals(place) else x._copy_to(place, True)


def moved_to_device_of(x: Tensor, other: Tensor) -> Tensor:
    """`other` on `x`'s device."""
    return moved_to(other, x.place) if isinstance(x, Tensor) else other


def to_device_of(x: Tensor, array: np.ndarray) -> Tensor:
    """A copy of `array` on `x`'s device, in the array's dtype; uint16 holds bfloat16 bits."""
    if isinstance(x, Tensor) and paddle.in_dynamic_mode():
        on_cpu = framework.ONLY_CPU_EXISTS or x.place.is_cpu_place()
        return on_host(array) if on_cpu else Tensor(np.ascontiguousarray(array), x.place)
    return paddle.assign(array)


def in_the_graph(x: T) -> T:
    """A tensor, or a tuple or list of them, as values of the graph that is under construction.

    `to_static` converts only the tensors that its own code reads. `*` and `clone` fail on any other.
    """
    if isinstance(x, tuple | list):
        return paddle.utils.map_structure(_convert_into_value, x)
    return _convert_into_value(x)


def eagerly() -> AbstractContextManager[None]:
    """Leaves a graph that is under construction. Paddle's guard also restarts every thread's unique names."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def count_up(length: int | Tensor, x: Tensor) -> Tensor:
    """0, 1, ..., length - 1 as int64, on `x`'s device."""
    if isinstance(x, Tensor) and paddle.in_dynamic_mode():
        return to_device_of(x, np.arange(int(length), dtype=np.int64))
    return paddle.arange(length, dtype="int64")
