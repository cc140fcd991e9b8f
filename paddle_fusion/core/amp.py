"""Keeps automatic mixed precision out of code that chooses its own dtypes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from paddle.base import core

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_amp_on() -> bool:
    return core._get_amp_attrs()._amp_level != core.AmpLevel.O0


@contextmanager
def amp_off() -> Iterator[None]:
    """In this thread alone. `auto_cast(False)` would also replace the op lists, which all threads share."""
    amp = core._get_amp_attrs()
    level, amp._amp_level = amp._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        amp._amp_level = level


def without_amp(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not is_amp_on():
            return function(*arguments, **keywords)
        with amp_off():
            return function(*arguments, **keywords)

    return run
