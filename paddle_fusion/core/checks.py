"""Argument checks. Each error names the argument, what was received and what was expected."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import (
    FLOAT_DTYPES,
    TENSOR_TYPES,
    UNKNOWN,
    dtype_name,
    needs_gradient,
    untraced,
)

FLOAT32_MAX = float(np.finfo(np.float32).max)


@untraced
def tensor(name: str, x: Any, dtypes: Collection[str] = FLOAT_DTYPES, ranks: Sequence[int] = ()) -> None:
    """`x` is a tensor of one of these dtypes and ranks; by default, of any rank but 0."""
    if not isinstance(x, TENSOR_TYPES):
        raise TypeError(f"{name} is of type {type(x).__name__}; expected a paddle.Tensor")
    if dtype_name(x) not in dtypes:
        raise TypeError(f"{name} has dtype {dtype_name(x)}; expected {' or '.join(dtypes)}")
    if len(x.shape) not in ranks if ranks else not len(x.shape):
        expected = " or ".join(map(str, ranks)) or "1 or more"
        raise ValueError(f"{name} has shape {list(x.shape)}; expected rank {expected}")


@untraced
def not_exporting(cache: object) -> None:
    if not paddle.in_dynamic_mode():
        raise TypeError(
            f"a {type(cache).__name__} keeps its lengths in Python, so it cannot be exported or put in a "
            "static graph; pass the past keys and values as tensors, and call `attention`"
        )


def cacheable(name: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise ValueError(
            f"{name} needs a gradient, which a cache cannot carry; generate under paddle.no_grad()"
        )


def agree(a: int, b: int) -> bool:
    return a == b or UNKNOWN in (a, b)


def shape(name: str, x: Tensor, expected: Sequence[int], why: str) -> None:
    """`x` has this shape, in which `UNKNOWN` matches any size."""
    if len(x.shape) != len(expected) or not all(map(agree, x.shape, expected)):
        spelt = ", ".join("any" if size == UNKNOWN else str(size) for size in expected)
        raise ValueError(f"{name} has shape {list(x.shape)}; expected [{spelt}], {why}")


def like(name: str, x: Any, first_name: str, first: Tensor) -> None:
    """`x` is a floating-point tensor of `first`'s shape."""
    tensor(name, x)
    shape(name, x, first.shape, f"the shape of {first_name}")


def per_channel(name: str, x: object, width: int) -> None:
    """`x` is None, or has one entry for each of `width` channels."""
    if x is not None:
        tensor(name, x)
        shape(name, x, [width], "one entry per channel")


def mask(x: Any, target: Sequence[int]) -> None:
    """`x` is None, or a bool or additive mask that broadcasts to `target`."""
    if x is None:
        return
    tensor("mask", x, ("bool", *FLOAT_DTYPES), range(len(target) + 1))
    if not all(
        size == 1 or agree(size, full) for size, full in zip(x.shape[::-1], target[::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {list(x.shape)}; expected one that broadcasts to {list(target)}")


@untraced
def number(name: str, x: object, minimum: float = -math.inf, *, exclusive: bool = False) -> None:
    """`x` is a real number, finite in float32, and at least (or above) `minimum`."""
    if isinstance(x, bool) or not isinstance(x, Real):
        raise TypeError(f"{name} is {x!r}; expected a number")
    value = float(x)
    if not abs(value) <= FLOAT32_MAX or value < minimum or (exclusive and np.float32(value) == minimum):
        bound = "" if minimum == -math.inf else f" {'above' if exclusive else 'of at least'} {minimum:g}"
        raise ValueError(f"{name} is {x!r}; expected a finite number{bound}")


@untraced
def integer(name: str, x: object, minimum: int = 0) -> None:
    if isinstance(x, bool) or not isinstance(x, Integral):
        raise TypeError(f"{name} is {x!r}; expected an integer")
    if int(x) < minimum:
        raise ValueError(f"{name} is {x}; expected at least {minimum}")


def sizes(**named: object) -> None:
    """Each is an integer of at least 1."""
    for name, x in named.items():
        integer(name, x, 1)


def flag(name: str, x: object) -> None:
    if not isinstance(x, Integral | np.bool_) or x not in (0, 1):
        raise TypeError(f"{name} is {x!r}; expected True or False")


def choice(name: str, x: object, options: Collection[str | None]) -> None:
    if not (x is None or isinstance(x, str)) or x not in options:
        raise ValueError(f"{name} is {x!r}; expected one of {', '.join(map(repr, options))}")


def lowered(x: object) -> Any:
    """A string option in its clean spelling; anything else is left for `choice` to refuse."""
    return x.lower() if isinstance(x, str) else x


def dtype_spelt(x: object) -> Any:
    """`lowered`, for an option that may also be a Paddle dtype."""
    return str(x).rpartition(".")[2].lower() if isinstance(x, paddle.dtype) else lowered(x)
