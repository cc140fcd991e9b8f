"""Packing a linear layer's weight into the memory layout that the kernels read.

The native library chooses and writes the format (custom_ops/api/matrix.h). Only the standard "panels" format
is also implemented here, for other devices and for static graphs: [K, N] becomes [ceil(N / 16), K, 16],
zero-padded, and int8 comes with a float32 scale per column. The "words" format is panels with K
VNNI-interleaved for the int8 and bfloat16 dot-product instructions, and only eager CPU calls read it.
Checkpoints never hold a packed weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.tensors import (
    KERNEL_DTYPES,
    dtype_name,
    eagerly,
    is_empty,
    untraced,
    values_are_cheap,
)
from paddle_fusion.native import loader
from paddle_fusion.native.loader import kernels

ROW_MAJOR = 0  # [K, N], as Paddle stores it
_PANEL_FORMATS = {"float32": 1, "bfloat16": 2, "float16": 3, "int8": 4}
WEIGHT_DTYPES = tuple(_PANEL_FORMATS)
_WORD_FORMATS = {5: "bfloat16", 6: "int8"}
_PANEL, _WORD_BYTES = 16, 4
_FINITE_BELOW = {"float16": 65520, "int8": math.inf}


class PackedWeight(NamedTuple):
    """PackedWeight in custom_ops/api/weight.h."""

    format: int
    data: Tensor
    scales: Tensor | None
    in_features: int
    out_features: int


def row_major(weight: Tensor) -> PackedWeight:
    """A [K, N] tensor where it lies."""
    return PackedWeight(ROW_MAJOR, weight, None, *weight.shape)


@paddle.no_grad()
def pack(weight: Tensor, weight_dtype: str, name: str = "weight", *, for_unit: bool = False) -> PackedWeight:
    """A copy of `weight` [K, N] in `weight_dtype`. No finite value may turn into inf or NaN.

    With `for_unit`, it is in words if this CPU has a unit for them, and its products then round their input.
    """
    checks.tensor(name, weight, ranks=(2,))
    if is_empty(weight):
        raise ValueError(f"{name} has shape {list(weight.shape)}; expected no empty axis")
    if _is_native(weight) and dtype_name(weight) in KERNEL_DTYPES:
        format = kernels.weight_format(weight_dtype, for_unit)
        data, scales, max_abs = kernels.pack((weight,), (format,))
        _check_range(name, weight, weight_dtype, max_abs.item)
        return PackedWeight(format, data, scales, *weight.shape)
    weight = weight.detach()
    _check_range(name, weight, weight_dtype, lambda: weight.astype("float32").abs().max().item())
    if weight.place.is_cpu_place() or weight_dtype == "int8":
        return pack_in_paddle(weight, weight_dtype)
    return row_major(paddle.cast(weight, weight_dtype))  # the device's own matmul reads [K, N]


def unpack(weight: PackedWeight) -> Tensor:
    """A new float32 [K, N] tensor of the values that the kernels compute with."""
    if weight.format != ROW_MAJOR and _is_native(weight.data):
        return kernels.unpack((weight,), ())[0]
    return paddle.cast(unpack_in_paddle(weight), "float32")


def is_in_words(weight: PackedWeight) -> bool:
    return weight.format in _WORD_FORMATS


@untraced
def as_panels(weight: PackedWeight) -> PackedWeight:
    """The same values in a format that every device and exported program reads."""
    if not is_in_words(weight):
        return weight
    words, weight_dtype = weight.data.numpy(), _WORD_FORMATS[weight.format]
    words = words.reshape(len(words), -1, _PANEL, _WORD_BYTES // words.itemsize)
    panels = words.swapaxes(2, 3).reshape(len(words), -1, _PANEL)[:, : weight.in_features]
    if weight_dtype == "int8":
        panels = panels ^ np.int8(-128)  # words hold the value + 128, unsigned
    with eagerly():
        data = paddle.to_tensor(np.ascontiguousarray(panels), place=weight.data.place)
    data.name = f"{weight.data.name}_panels"  # the guard's own names repeat
    return weight._replace(format=_PANEL_FORMATS[weight_dtype], data=data)


def pack_in_paddle(weight: Tensor, weight_dtype: str) -> PackedWeight:
    (k, n), scales = weight.shape, None
    if weight_dtype == "int8":
        weight = weight.astype("float32")
        scales = weight.abs().max(axis=0) / 127
        divisors = masked_fill(scales, scales <= 0, 1.0)  # Paddle's == takes 1e-9 for 0
        weight = paddle.round(weight / divisors).clip(-127, 127)
    elif weight_dtype == "float16" and weight.dtype != paddle.float16:
        # On a CPU, Paddle's cast turns values near 2^-80 into values near 2^-15, and in 3.0 it truncates.
        weight = paddle.to_tensor(weight.astype("float32").numpy().astype("float16"), place=weight.place)
    if padding := -n % _PANEL:
        weight = paddle.concat([weight, paddle.zeros_like(weight[:, :1]).expand([k, padding])], axis=1)
    panels = weight.reshape([k, -1, _PANEL]).transpose([1, 0, 2]).contiguous()
    return PackedWeight(_PANEL_FORMATS[weight_dtype], paddle.cast(panels, weight_dtype), scales, k, n)


def unpack_in_paddle(weight: PackedWeight) -> Tensor:
    """[K, N]: a row-major weight as it is, and any other in float32."""
    if weight.format == ROW_MAJOR:
        return weight.data
    values = (
        as_panels(weight).data.astype("float32").transpose([1, 0, 2]).flatten(1)[:, : weight.out_features]
    )
    return values if weight.scales is None else values * weight.scales


def _is_native(x: Tensor) -> bool:
    return not loader.failure() and values_are_cheap(x) and x.is_dense()


def _check_range(name: str, weight: Tensor, weight_dtype: str, max_abs: Callable[[], float]) -> None:
    if weight_dtype in _FINITE_BELOW and dtype_name(weight) != weight_dtype:
        largest = max_abs()
        if not largest < _FINITE_BELOW[weight_dtype]:
            raise ValueError(f"{name} holds {largest:g}; expected values that {weight_dtype} can hold")
