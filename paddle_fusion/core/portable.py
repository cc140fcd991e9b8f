"""Basic tensor ops that some device plugins lack, implemented with ops that those plugins do have."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor
from paddle.nn.functional import embedding  # bound now: noisy-embedding recipes replace it

from paddle_fusion.core.registry import lacks_kernel
from paddle_fusion.core.tensors import dtype_name, needs_gradient


def _needs_another_way(kernel: str, x: Tensor) -> bool:
    return isinstance(x, Tensor) and lacks_kernel(kernel, x)  # a static graph may run on any device


def masked_fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    if not _needs_another_way("masked_fill", x):
        return x.masked_fill(mask, value)
    return paddle.where(mask, paddle.full_like(x, value), x)


def copy(x: Tensor) -> Tensor:
    return paddle.concat([x]) if _needs_another_way("assign", x) else x.clone()


def either(a: Tensor, b: Tensor) -> Tensor:
    return a | b if _needs_another_way("logical_or", a) else paddle.logical_or(a, b)


def flatten(x: Tensor, first: int, last: int = -1) -> Tensor:
    if 0 in x.shape and isinstance(x, Tensor):  # it may have been left on a CPU, which has no float16 kernel
        return x.astype("float64").flatten(first, last).astype(x.dtype)
    if not _needs_another_way("flatten", x):
        return x.flatten(first, last)
    shape, stop = x.shape, last % x.ndim + 1
    return x.reshape([*shape[:first], math.prod(shape[first:stop]), *shape[stop:]])


def cut(x: Tensor, axis: int, span: slice) -> Tensor:
    """`span` of one axis, or `x` itself if that is all of it."""
    if span.indices(x.shape[axis]) == (0, x.shape[axis], 1):
        return x
    index = (*[slice(None)] * axis, span)
    if dtype_name(x) == "bool" and _needs_another_way("slice", x):
        return x.astype("float16")[index].astype("bool")
    return x[index]


def take(x: Tensor, indices: Tensor) -> Tensor:
    """x[indices], checked. Of Paddle's gathers, only `embedding` takes every dtype on a CPU."""
    if _needs_another_way("embedding", x) and not (lacks_kernel("gather_nd", x) or needs_gradient(x)):
        return paddle.gather_nd(x, indices.unsqueeze(-1))
    rows = embedding(indices, flatten(x, 1))
    return rows.reshape([*[0] * len(indices.shape), *x.shape[1:]])


def put_rows(x: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Writes rows [n, D] into a contiguous x [..., D], at these indices of its flattened leading axes."""
    matrix = x.reshape([-1, x.shape[-1]])
    if lacks_kernel("index_put", x):
        paddle.scatter_(matrix, indices, rows)
    else:
        paddle.index_put_(matrix, (indices,), rows)
    if matrix.data_ptr() != x.data_ptr():  # a plugin's reshape or write may have made a copy
        replace_values(x, matrix.reshape(x.shape))


def replace_values(x: Tensor, values: Tensor) -> None:
    """`x` takes over the memory of `values`. Earlier views of `x` keep the old."""
    x.get_tensor()._share_data_with(values.get_tensor())
