"""New tensors on the device of an existing one, in eager mode and in a static graph."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor


def beside(x: Tensor, array: np.ndarray) -> Tensor:
    """A copy of `array` on `x`'s device, in the array's dtype; uint16 holds bfloat16 bits."""
    if isinstance(x, Tensor) and paddle.in_dynamic_mode():
        return Tensor(np.ascontiguousarray(array), x.place)  # several times quicker than to_tensor
    return paddle.assign(array)


def count_up(length: int | Tensor, x: Tensor) -> Tensor:
    """0, 1, ..., length - 1 as int64, on `x`'s device."""
    if isinstance(x, Tensor) and paddle.in_dynamic_mode():
        return beside(x, np.arange(int(length), dtype=np.int64))
    return paddle.arange(length, dtype="int64")
