"""Keeps automatic mixed precision out of code that chooses its own dtypes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import paddle
from paddle.base import core

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def without_amp(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if core._get_amp_attrs()._amp_level == core.AmpLevel.O0:
            return function(*arguments, **keywords)
        with paddle.amp.auto_cast(enable=False):
            return function(*arguments, **keywords)

    return run
