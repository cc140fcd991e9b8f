"""Attention's dropout mask: a hash of the seed and the position, so any block's mask can be recomputed."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import to_device_of


def _times(x: Tensor, factor: int) -> Tensor:
    # A Python scalar, or `full_like` in a static graph, would pass through float32.
    return x * to_device_of(x, np.array([factor], np.int64))


def _mix(x: Tensor) -> Tensor:
    """The 32-bit hash of custom_ops/cpu/ops/attention/dropout.h, on int64 tensors."""
    for _ in range(2):
        x = _times(paddle.bitwise_xor(x, x // 2**16), 0x45D9F3B) % 2**32
    return paddle.bitwise_xor(x, x // 2**16)


def kept(seed: Tensor, rows: Tensor, keys: Tensor, dropout: float) -> Tensor:
    """Whether each (row, key) survives. Rows are numbered through [B, H, S]."""
    row_hash = _mix((_mix(seed) + rows) % 2**32)
    draws = _mix((row_hash + _times(keys, 0x3C6EF35F)) % 2**32)
    return draws // 256 >= int(dropout * 2**24)
