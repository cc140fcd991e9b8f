"""Zero-pads heads when v's head size differs from q's and k's. The padding does not change the result."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import FLOAT_DTYPES, TENSOR_TYPES, dtype_name, is_empty, needs_gradient


def differ_in_head_dim(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """False for inputs that are wrong in another way, which the operator then names."""
    if not (isinstance(q, TENSOR_TYPES) and isinstance(v, TENSOR_TYPES)) or q.shape[-1:] == v.shape[-1:]:
        return False
    if not isinstance(k, TENSOR_TYPES) or not q.ndim == k.ndim == v.ndim or k.shape[:-1] != v.shape[:-1]:
        return False
    return dtype_name(q) in FLOAT_DTYPES and q.dtype == k.dtype == v.dtype and q.shape[-1] == k.shape[-1] > 0


def to_one_head_dim(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [with_head_dim(x, max(q.shape[-1], v.shape[-1])) for x in (q, k, v)]


def with_head_dim(x: Tensor, size: int) -> Tensor:
    """Cut, or padded with zeros."""
    if x.shape[-1] == size:
        return x
    if is_empty(x) or size == 0:
        return connected_zeros([*x.shape[:-1], size], x)
    if needs_gradient(x) and dtype_name(x).endswith("16"):  # a CPU cannot differentiate either in 16 bits
        return narrow(with_head_dim(widen(x), size), x)
    if size < x.shape[-1]:
        return x[..., :size].contiguous()
    zeros = paddle.zeros_like(x[..., :1]).expand([*[-1] * (x.ndim - 1), size - x.shape[-1]])
    return paddle.concat([x, zeros], axis=-1)
