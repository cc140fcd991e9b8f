"""Rounding and other NumPy helpers shared by the reference formulas.

A formula takes a rounding function `r`, followed by the operator's arguments by name. It applies `r` to every
intermediate result, and returns (outputs, backward). With no rounding it is the float64 reference; with
rounding it is the naive same-dtype formula, whose error sets the tolerance. `backward` takes one gradient per
output and returns the inputs' gradients by name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = Any
Round = Callable[[Array], Array]
Result = tuple[tuple[Array, ...], Callable[..., dict[str, Array]]]

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def round_to(x: Array, dtype: str) -> Array:
    """The nearest values of `dtype`, ties to even. 16-bit values are held as float32."""
    if dtype != "bfloat16":
        return np.asarray(x).astype(dtype).astype(np.promote_types(dtype, "float32"))
    bits = np.array(x, np.float32, ndmin=1).view(np.uint32)  # NumPy 1 widens sums with a scalar
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), bits, rounded).view(np.float32).reshape(np.shape(x))


def sum_to(x: Array, shape: Sequence[int]) -> Array:
    """Undoes broadcasting."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return np.sum(x, tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def relayout(x: Array, source: str, target: str) -> Array:
    return x.transpose([source.index(axis) for axis in target])
