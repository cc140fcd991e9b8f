"""Finds all that one of Paddle's functions calls, down to its native ops, to notice a monkey-patch there.

Tools do replace such names, as in `paddle._C_ops.matmul = ...`, and a fused operator would bypass them.
"""

from __future__ import annotations

import dis
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import resolve_name
from types import CodeType, FunctionType, GetSetDescriptorType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypeGuard

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.entries import MISSING, entries_test
from paddle_fusion.core.origins import is_frameworks, is_stock, nested, unwrapped
from paddle_fusion.core.tensors import untraced

_FOLLOWED = ("paddle.", "paddleformers.", "paddlenlp.")  # the libraries wrap a few of its functions
# A fused operator replaces no communication and no graph building, and their code is large.
_NOT_FOLLOWED = ("paddle.distributed", "paddle.jit", "paddle.static")
_OPERATIONS = {*dir(paddle), *dir(paddle.nn.functional), *dir(paddle._C_ops)}
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD")
_TENSOR = vars(Tensor)
# From Paddle 3.2, this is an object that can be called, and that looks up its other attributes in the module.
TENSOR_PROXY, TENSOR_MODULE = paddle.tensor, sys.modules["paddle.tensor"]


class Binding(NamedTuple):
    namespace: Mapping[str, object]  # of a module, or of Tensor
    name: str
    value: object  # MISSING if the name is absent


class _Names(NamedTuple):
    dotted: set[tuple[str, ...]]  # ("a", "b") for the global a.b
    attributes: set[str]  # of any other value
    strings: set[str]
    imports: set[tuple[str, str]]  # (".a", "b") for `from .a import b`


class CallGraph:
    """`replaced` is the first name found whose value is not Paddle's own, or None."""

    def __init__(self) -> None:
        self.replaced: str | None = None
        self._roots: list[object] = []  # kept alive, so that no other object gets their ids
        self._bindings: dict[tuple[int, str], Binding] = {}
        self._followed: set[FunctionType] = set()

    def add(self, function: object, name: str) -> None:
        """A function or property that was found under this name."""
        self._roots.append(function)
        if type(function) is GetSetDescriptorType:  # a native property
            return
        function = function.fget if type(function) is property else function
        if not (self.replaced or is_stock(function, name)):
            self.replaced = name
        self._follow(function)

    def add_member(self, owner: object, name: str) -> None:
        """A function or property of a module or a class, which this release of Paddle may lack."""
        namespace = _TENSOR if owner is Tensor else vars(owner)
        value = namespace.get(name, MISSING)
        self._bindings[id(namespace), name] = Binding(namespace, name, value)
        if value is not MISSING:
            self.add(value, name)

    @property
    def bindings(self) -> Iterable[Binding]:
        return self._bindings.values()

    @cached_property
    def is_current(self) -> Callable[[], bool]:
        """Whether each name still has its value. Add nothing once this has been called."""
        return entries_test(self.bindings)

    def _follow(self, thing: object) -> None:
        for function in filter(_is_followed, unwrapped(thing)):
            if function in self._followed:
                continue
            self._followed.add(function)
            for value in _closed_over(function):  # as `Tensor.__neg__` holds its helper
                self._follow(value)
            names = _names_in(function.__code__)
            for path in sorted(names.dotted):
                self._resolve(function.__globals__, *path)
            for name in sorted(names.attributes):
                if callable(_TENSOR.get(name)):  # any value may be a tensor
                    self._resolve(_TENSOR, name)
            for name in sorted(names.strings):  # as for `getattr(_C_ops, op_name)`
                self._resolve(vars(paddle._C_ops), name)
            for relative, name in sorted(names.imports):
                if _is_paddles(module := resolve_name(relative, function.__globals__.get("__package__"))):
                    self._resolve(vars(import_module(module)), name)

    def _resolve(self, namespace: Mapping[str, object], name: str, *rest: str) -> None:
        value, key = namespace.get(name), (id(namespace), name)
        if self.replaced or _is_data(value):
            return
        is_new, self._bindings[key] = key not in self._bindings, Binding(namespace, name, value)
        if isinstance(value, ModuleType):
            if rest and (name == "_C_ops" or value.__name__.partition(".")[0] == "paddle"):
                self._resolve(vars(value), *rest)
        elif value is TENSOR_PROXY and rest:
            own = vars(value)
            self._resolve(own if rest[0] in own else vars(TENSOR_MODULE), *rest)
            self._bindings[id(own), rest[0]] = Binding(own, rest[0], own.get(rest[0], MISSING))
        elif is_new and _belongs(value, name):
            self._follow(value)
        elif is_new:
            self.replaced = name


_graphs: dict[tuple[int, str], CallGraph] = {}  # by id, since a proxy equals the function that it wraps


def call_graph(function: object, name: str) -> CallGraph:
    """Of a function that was found under this name."""
    graph = _graphs.get((id(function), name))
    if graph is None or not graph.is_current():
        graph = CallGraph()
        graph.add(function, name)
        _graphs[id(function), name] = graph
    return graph


@untraced
def has_stock_forward(cls: type[Layer]) -> bool:
    return call_graph(cls.forward, f"{cls.__name__}.forward").replaced is None


def tensor_classes(member: str) -> tuple[type, ...]:
    """Those that may define a member of tensors. PaddleNLP gives parameters a `to` for moving a model."""
    return (Tensor,) if member == "to" else (Tensor, paddle.base.framework.EagerParamBase)


def _closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _is_followed(thing: object) -> TypeGuard[FunctionType]:
    return type(thing) is FunctionType and _is_paddles(str(thing.__globals__.get("__name__")))


def _is_paddles(module: str) -> bool:
    return module.startswith(_FOLLOWED) and not module.startswith(_NOT_FOLLOWED)


def _is_data(value: object) -> bool:
    """Such as a table or a flag, which Paddle assigns itself. Other objects may stand in for a module."""
    if isinstance(value, str | logging.Logger):  # `paddle.version.cuda` is a string that can be called
        return True
    acts = callable(value) or isinstance(value, ModuleType | SimpleNamespace)
    return not acts and is_frameworks(type(value))


def _belongs(value: object, name: str) -> bool:
    """An operation must have its own name. Paddle imports helpers under others, such as `paddle_sum`."""
    if isinstance(value, type):
        return is_frameworks(value)
    own_name = str(getattr(unwrapped(value)[-1], "__name__", ""))
    return callable(value) and is_stock(value, name if name in _OPERATIONS else own_name)


@lru_cache(4096)
def _names_in(code: CodeType) -> _Names:
    """From its bytecode, which is quicker to read than the source of Paddle's long modules."""
    names, module = _Names(set(), set(), set(), set()), ""
    dotted: tuple[str, ...] = ()
    steps = [x for part in nested(code) for x in dis.get_instructions(part) if x.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        kind, argument = step.opname, step.argval
        if kind == "LOAD_GLOBAL" or (dotted and kind in _ATTRIBUTE_STEPS):
            dotted = (argument,) if kind == "LOAD_GLOBAL" else (*dotted, argument)
            names.dotted.add(dotted)
            continue
        dotted = ()
        if kind in _ATTRIBUTE_STEPS:
            names.attributes.add(argument)
        elif kind == "LOAD_CONST" and isinstance(argument, str):
            names.strings.add(argument)
        elif kind == "IMPORT_NAME":  # after two constants: the count of dots, and the names
            module = "." * steps[index - 2].argval + argument
        elif kind == "IMPORT_FROM":
            names.imports.add((module, argument))
    return names
