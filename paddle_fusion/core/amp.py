"""Automatic mixed precision, which the operators ignore and a patched layer must obey."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import paddle
from paddle import Tensor
from paddle.base import core

from paddle_fusion.core.tensors import dtype_name, untraced
from paddle_fusion.native import framework

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# PaddleFormers' trainer always puts these on the black list. The operators, too, sum in float32.
_SUMS = {"reduce_sum", "c_softmax_with_cross_entropy"}


@untraced
def amp_would_cast(x: Tensor) -> bool:
    """Whether `auto_cast` may have a layer compute in another dtype than that of its input `x`."""
    if framework.ONLY_CPU_EXISTS or (amp := core._get_amp_attrs())._amp_level == core.AmpLevel.O0:
        return False
    if amp._amp_level != core.AmpLevel.O2 or dtype_name(x) != amp._amp_dtype:
        return True
    _, in_float32 = core._get_amp_op_list()
    return not in_float32 <= _SUMS | paddle.amp.black_list()[amp._amp_dtype]["O2"]


def without_amp(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if core._get_amp_attrs()._amp_level == core.AmpLevel.O0:
            return function(*arguments, **keywords)
        with paddle.amp.auto_cast(enable=False):
            return function(*arguments, **keywords)

    return run
