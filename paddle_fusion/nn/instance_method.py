"""A method that is replaced on one instance, and that `inspect` and `to_static` still understand."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from operator import attrgetter
from types import FrameType, MethodType
from typing import TypeVar

import paddle

from paddle_fusion.core.tensors import untraced

T = TypeVar("T")

# Paddle 3.0's `to_static` overwrites a sublayer's forward, unless `__func__` raises TypeError.
_IS_OLD_PADDLE = not hasattr(paddle.jit.dy2static.convert_call_func, "StaticLayerWrapper")
_COMPILER = ("paddle.jit.dy2static.program_translator", "paddle.jit.dy2static.function_spec")


class _StandIn:
    """For `__wrapped__`. Unlike a closure, it can be pickled and copied."""

    __wrapped__: Callable[..., object]

    # `inspect`, `paddle.Model` and `to_static` read these of a function.
    __name__, __code__, __defaults__, __kwdefaults__, __annotations__ = (  # type: ignore[assignment]
        property(attrgetter(f"_declared.__{name}__"))
        for name in ("name", "code", "defaults", "kwdefaults", "annotations")
    )

    @property
    def _declared(self) -> Callable[..., object]:
        """Some of Paddle's decorators take `*args`, and give the real arguments as a `__signature__`."""
        method = self.__wrapped__
        return inspect.unwrap(method) if hasattr(method, "__signature__") else method

    def __getattr__(self, name: str) -> str:
        if name != "__qualname__":  # which a class cannot have as a property
            raise AttributeError(f"a patched method has no {name}")
        return self.__wrapped__.__qualname__


for _name, _mark in vars(untraced(lambda: None)).items():  # the decorator takes only functions
    setattr(_StandIn, _name, _mark)


def models_code(function: Callable[..., T]) -> Callable[..., T]:
    """`to_static` has to rewrite the model's own code, also where ours, which it leaves alone, calls it."""
    return function if paddle.in_dynamic_mode() else paddle.jit.dy2static.Call(function)


def _is_compiling(frame: FrameType) -> bool:
    """Whether the frame is that of `to_static`, as it wraps the function that it was given."""
    if frame.f_code is inspect.ismethod.__code__ and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") in _COMPILER


class InstanceMethod(_StandIn):
    """Stands for the method `__wrapped__` on `owner` alone.

    `to_static` follows a layer's mode, hooks and copies only if it is given a bound method, so it sees one.
    Other callers do not, since they might bind `__func__` anew and so undo the patch.
    """

    owner: object
    name = "forward"  # of the attribute; the function may have another
    run: Callable[..., object]

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.run(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType if _is_compiling(sys._getframe(1)) else type(self)

    @property
    def __self__(self) -> object:
        if not _is_compiling(sys._getframe(1)):
            raise AttributeError("a patched method has no __self__")
        return self.owner

    @property
    def __func__(self) -> _Unbound:
        if not _is_compiling(sys._getframe(1)):
            raise (TypeError if _IS_OLD_PADDLE else AttributeError)("a patched method has no __func__")
        return _Unbound(self)


class _Unbound(_StandIn):
    """Runs the method on its owner. A copy of a compiled layer shares this, and gets the class's method as
    it was at `to_static`. So does the owner, once its class has changed."""

    def __init__(self, method: InstanceMethod) -> None:
        self.method, self.__wrapped__ = method, getattr(type(method.owner), method.name)

    def __get__(self, layer: object, cls: type | None = None) -> Callable[..., object]:
        return MethodType(self, layer)

    def __call__(self, layer: object, /, *args: object, **kwargs: object) -> object:
        if layer is self.method.owner and getattr(type(layer), self.method.name) is self.__wrapped__:
            return self.method.run(*args, **kwargs)
        return models_code(MethodType(self.__wrapped__, layer))(*args, **kwargs)
