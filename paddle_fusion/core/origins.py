"""Finds where a function or class was defined, to tell Paddle's own code from a monkey-patch."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)

_FRAMEWORK = {"paddle", "paddle_fusion", "numpy", "einops", "decorator"}
_PYTHON = sys.stdlib_module_names - {"unittest"}
_PYTHONS_FOLDER = str(Path(ast.__file__).parent)
_NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
_CACHE = type(cache(len))
# These wrap a few functions, and change no other dtype.
_FLOAT8_SUPPORT = ("paddleformers.utils.paddle_patch", "paddlenlp.utils.paddle_patch")
_VARIANTS = {"compat", "sparse"}
_DESCRIPTORS = ("@staticmethod", "@classmethod", "@property")
# The names under which one of Paddle's functions is found, without their outer underscores.
_ALIASES = (
    {"and", "bitwise_and"},
    {"or", "bitwise_or"},
    {"invert", "bitwise_not"},
    {"cat", "concat"},
    {"swapaxes", "transpose"},
    {"greater", "gt", "greater_than"},
    {"in_dynamic_mode", "in_dygraph_mode"},
    {"in_declarative_mode", "in_to_static_mode"},
)


def package_of(thing: object) -> str:
    """The top package that defines a function or a class, or else the object's class.

    This goes by the real type, since `functools.wraps` and proxies such as wrapt's copy the other signs.
    """
    if type(thing) is FunctionType:
        return str(thing.__globals__.get("__name__")).partition(".")[0]
    owner = thing if _is_code(thing) else type(thing)
    if type(thing) in _NATIVE_METHODS:
        owner = getattr(thing, "__objclass__", None)
    module = getattr(owner, "__module__", None) or "builtins"  # native code may have none
    return str(module).partition(".")[0]


def _is_code(thing: object) -> bool:
    return issubclass(type(thing), (type, FunctionType, BuiltinFunctionType, *_NATIVE_METHODS))


def is_frameworks(thing: object) -> bool:
    """Whether it is part of Paddle, NumPy or Python, which are trusted to do what their names say."""
    if (package := package_of(thing)) not in _PYTHON:
        return package in _FRAMEWORK
    if not _is_code(thing):  # such as a `partial`, which may hold any function
        return False
    names = thing.__globals__ if isinstance(thing, FunctionType) else vars(sys.modules.get(package, sys))
    path = str(names.get("__file__"))  # a user's own module may be named `trace`, say
    return path.startswith(_PYTHONS_FOLDER) or not path.endswith(".py")


def is_original(thing: object, name: str) -> bool:
    """Whether it is the framework's own function of this name, with only its own decorators."""
    layers = unwrapped(thing)
    is_own = all(is_frameworks(x) or type(x) is _CACHE for x in layers)
    return is_own and is_named(layers[-1], name) and not (is_rewrapped(thing) or _is_variant(layers[-1]))


def _is_variant(function: object) -> bool:
    """Such as `paddle.compat.split`, which has the name of `paddle.split` and the meaning of PyTorch's."""
    module = str(getattr(function, "__module__", ""))
    return module.startswith("paddle.") and not _VARIANTS.isdisjoint(module.split("."))


def is_stock(thing: object, name: str) -> bool:
    """Whether it is the framework's own function of this name, or a library's wrapper for float8."""
    is_wrapper = type(thing) is FunctionType and thing.__globals__.get("__name__") in _FLOAT8_SUPPORT
    return is_wrapper or is_original(thing, name)


def is_named(thing: object, name: str) -> bool:
    """Whether it was defined under this name, or under one of Paddle's aliases for it.

    A method's name may include its class.
    """
    if "." in name:
        return getattr(thing, "__qualname__", None) == name
    names = {x.rpartition(".")[2].strip("_") for x in (str(getattr(thing, "__name__", "")), name)}
    return len(names) == 1 or any(names <= aliases for aliases in _ALIASES)


def unwrapped(thing: object) -> list[object]:
    """A decorated function, and then each function that it wraps in turn."""
    inner = None if isinstance(thing, type) else getattr(thing, "__dict__", {}).get("__wrapped__")
    return [thing] if inner is None else [thing, *unwrapped(inner)]


def is_rewrapped(thing: object) -> bool:
    """Whether a function has more decorators than its source, as after `f = paddle.no_grad()(f)`."""
    *wrappers, inner = unwrapped(thing)
    if not (wrappers and isinstance(inner, FunctionType)):
        return bool(wrappers)
    code = inner.__code__  # which starts at the first decorator
    lines = map(str.strip, linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
    above = takewhile(lambda line: not line.startswith("def "), lines)
    return len(wrappers) > sum(line.startswith("@") and line not in _DESCRIPTORS for line in above)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
