"""Finds all that one of Paddle's functions calls, down to its native ops, to notice a monkey-patch there.

Tools do replace such names, as in `paddle._C_ops.matmul = ...`, and a fused operator would bypass them.
"""

from __future__ import annotations

import dis
import logging
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypeGuard

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.origins import is_frameworks, is_stock, nested, unwrapped

# A fused operator replaces no communication and no graph building, and their code is large.
_NOT_FOLLOWED = ("paddle_fusion", "paddle.distributed", "paddle.jit", "paddle.static")
_OPERATIONS = {*dir(paddle), *dir(paddle.nn.functional), *dir(paddle._C_ops)}
_TENSOR = vars(Tensor)


class Binding(NamedTuple):
    namespace: Mapping[str, object]  # of a module, or of Tensor
    name: str
    value: object


class CallGraph:
    """`replaced` is the first name found whose value is not Paddle's own, or None."""

    def __init__(self, function: object, name: str) -> None:
        self.function, self.replaced = function, None if is_stock(function, name) else name
        self._bindings: dict[tuple[int, str], Binding] = {}
        self._follow(function)
        self.bindings = list(self._bindings.values())

    def is_current(self) -> bool:
        return all(namespace.get(name) is value for namespace, name, value in self.bindings)

    def _follow(self, thing: object) -> None:
        for function in filter(_is_followed, unwrapped(thing)):
            for is_global, path in _paths(function.__code__):
                if is_global:
                    self._resolve(function.__globals__, *path)
                elif callable(_TENSOR.get(path[0])):  # any value may be a tensor
                    self._resolve(_TENSOR, *path)

    def _resolve(self, namespace: Mapping[str, object], name: str, *rest: str) -> None:
        value, key = namespace.get(name), (id(namespace), name)
        if self.replaced or _is_data(value):
            return
        is_new, self._bindings[key] = key not in self._bindings, Binding(namespace, name, value)
        if isinstance(value, ModuleType):
            if rest and (name == "_C_ops" or value.__name__.partition(".")[0] == "paddle"):
                self._resolve(vars(value), *rest)
        elif is_new and _belongs(value, name):
            self._follow(value)
        elif is_new:
            self.replaced = name


_graphs: dict[tuple[int, str], CallGraph] = {}  # by id, since a proxy equals the function that it wraps


def call_graph(function: object, name: str) -> CallGraph:
    """Of a function that was found under this name."""
    graph = _graphs.get((id(function), name))
    if graph is None or not graph.is_current():
        graph = _graphs[id(function), name] = CallGraph(function, name)
    return graph


def has_stock_forward(cls: type[Layer]) -> bool:
    return call_graph(cls.forward, "forward").replaced is None


def _is_followed(thing: object) -> TypeGuard[FunctionType]:
    module = str(thing.__globals__.get("__name__")) if type(thing) is FunctionType else ""
    return module.startswith("paddle") and not module.startswith(_NOT_FOLLOWED)


def _is_data(value: object) -> bool:
    """Such as a table or a flag, which Paddle assigns itself. Other objects may stand in for a module."""
    if isinstance(value, str | logging.Logger):  # `paddle.version.cuda` is a string that can be called
        return True
    acts = callable(value) or isinstance(value, ModuleType | SimpleNamespace)
    return is_frameworks(type(value)) and not acts


def _belongs(value: object, name: str) -> bool:
    """An operation must have its own name. Paddle imports helpers under others, such as `paddle_sum`."""
    if isinstance(value, type):
        return is_frameworks(value)
    own_name = str(getattr(unwrapped(value)[-1], "__name__", ""))
    return callable(value) and is_stock(value, name if name in _OPERATIONS else own_name)


@lru_cache(4096)
def _paths(code: CodeType) -> list[tuple[bool, tuple[str, ...]]]:
    """(True, ("a", "b")) for the global a.b, and (False, ("b",)) for the attribute b of any other value."""
    return sorted({path for part in nested(code) for path in _paths_in(part)})


def _paths_in(code: CodeType) -> Iterator[tuple[bool, tuple[str, ...]]]:
    dotted: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and dotted:
            dotted += (step.argval,)
        elif is_attribute:
            yield False, (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            if dotted:
                yield True, dotted
            dotted = (step.argval,) if step.opname == "LOAD_GLOBAL" else ()
