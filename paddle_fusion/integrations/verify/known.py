"""Known code: library classes that we have reviewed and test, recognised by fingerprints of their source.

The check starts at a layer's methods and follows every name that they use, on any branch. It passes only if
each function that it reaches is recorded in known.json, with the place where it was found, or is the function
of that name in Paddle, NumPy or Python.
`tools/known_code.py` writes known.json.
"""

from __future__ import annotations

import ast
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Generic, NamedTuple, TypeGuard, TypeVar

import paddle
from paddle import Tensor, nn

from paddle_fusion.core.call_graph import TENSOR_PROXY
from paddle_fusion.core.entries import MISSING
from paddle_fusion.core.origins import is_frameworks, is_named, is_rewrapped, package_of, unwrapped
from paddle_fusion.core.stock_layers import (
    GELU,
    Conv1D,
    Conv2D,
    Conv3D,
    Dropout,
    Embedding,
    Identity,
    LayerList,
    LayerNorm,
    Linear,
    ReLU,
    Sequential,
    Silu,
    Swish,
)
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.verify import source
from paddle_fusion.integrations.verify.guards import (
    OF_EVERY_LAYER,
    PLAIN,
    Guards,
    is_matrix,
    own_weight,
    require_paddle_layer,
)
from paddle_fusion.integrations.verify.source import LIBRARIES
from paddle_fusion.nn.frozen import FrozenWeight

T = TypeVar("T")

RECORD = Path(__file__).with_name("known.json")

# Paddle's layers and functions that a library's layer may hold. None has a threshold that probes could miss.
_PADDLE_LAYERS = (LayerNorm, Dropout, Identity, Embedding, Conv2D, Conv3D, LayerList)
_PADDLE_LAYERS += (Sequential, Silu, Swish, GELU, ReLU, Linear, Conv1D)  # type: ignore[assignment]
_HELD_FUNCTIONS = ("silu", "swish", "swiglu", "gelu", "relu")
# The attributes that are tensors in reviewed code, by their endings. Forms and the engine read these anew.
_TENSORS = ("weight", "bias", "A_log", "embed_scale", "inv_freq", "cos_cached", "sin_cached")
_ARITHMETIC = ("__float__", "__index__", "__add__", "__radd__", "__mul__", "__rmul__", "__rtruediv__")
# Reviewed code reaches a layer or a config only under these names.
_OWNERS = ("self", "cls", "module", "model", "layer", "super")
_LOOKUP = ("__call__", "__getattr__", "__getattribute__")
_ATTENTION_FUNCTIONS = ("eager", "sdpa", "flashmask", "paddle_fusion")
_FOLLOWED = ("paddle", "math", *LIBRARIES)
# The libraries' own names for what they import.
_RENAMED = {
    "np": "numpy",
    "origin_to_tensor": "to_tensor",
    "fused_swiglu": "swiglu",
    "fused_rope": "fused_rotary_position_embedding",
    "flash_attn_varlen_func": "flash_attn_unpadded",
}
# What PaddleFormers' `dispatch_to` holds: a GPU kernel for the decorated function, and when to use it.
_DISPATCH = ("dispatch_fn", "cond")
# What building and reading a `ModelOutput` runs. `dataclass` generates some, which so have no source.
_OUTPUT_METHODS = ("__init__", "__post_init__", "__getitem__", "__setitem__", "__setattr__", "to_tuple")
_FIELDS = (GetSetDescriptorType, MemberDescriptorType)  # such as `__dict__` and slots

_OF_EINOPS = ("reshape", "transpose", "unsqueeze", "expand")  # the tensor methods that it rearranges with


@cache
def recorded() -> dict[str, str]:
    """The fingerprint of each known function, and "class" for each known class, by module and name.

    A function that is also found elsewhere, such as where it is imported, has an entry "function as place".
    """
    return json.loads(RECORD.read_text("utf-8"))


def require(name: str, fingerprint: str) -> None:
    if recorded().get(name) != fingerprint:
        raise Declined(f"{name} {'has been changed' if name in recorded() else 'is not known code'}")


def require_stock_cache(guards: Guards) -> None:
    """Forms skip the `update` of a library's cache, which calls this."""
    guards.require_stock(guards.in_namespace(paddle, "concat"), "concat")


class _Names(NamedTuple):
    fingerprint: str
    dotted: set[tuple[str, ...]]  # such as paddle.nn.functional.silu
    attributes: set[str]  # of a layer or a config
    operations: set[str]  # that it may call as methods of a tensor
    from_einops: set[str]  # that it imports when it runs


class Walk:
    """Raises `Declined` at the first code that is not known, and guards all that known code reads.

    `is_apart(layer)` names the sublayers that are still called, or that are accounted for elsewhere.
    The attributes in `live` are read anew at each call, and need no guard.
    """

    def __init__(
        self, guards: Guards, is_apart: Callable[[nn.Layer], bool], live: Iterable[str] = ()
    ) -> None:
        self.guards, self.is_apart = guards, is_apart
        self.settings: dict[str, list[object]] = defaultdict(list)  # the plain values that were read, by name
        self.classes: set[type] = set()  # the libraries' classes that the code names, which are not followed
        self._live = {"training", "layer_idx", *OF_EVERY_LAYER, *live}
        self._objects: list[object] = []
        self.attributes: set[str] = set()  # that the code reads from a layer or a config
        self._functions: set[tuple[FunctionType, str]] = set()
        self._calls_super = False

    def run(self, layer: nn.Layer, *methods: str) -> None:
        self.guards.require_stock_operations()
        self.attributes.update(methods)
        self._layer(layer)
        done: set[tuple[int, str, bool]] = set()
        while todo := [
            (x, name)
            for x in self._objects
            for name in sorted(self.attributes - self._live)
            if (id(x), name, self._calls_super) not in done
        ]:
            for x, name in todo:
                done.add((id(x), name, self._calls_super))
                self._attribute(x, name)

    def method(self, cls: type, name: str) -> None:
        """Follows the globals that it uses, and not the attributes of an instance."""
        self._method(cls, name)

    def whole_class(self, cls: type) -> None:
        bases = [base for base in cls.__mro__ if package_of(base) in LIBRARIES]
        for name in sorted({name for base in bases for name in vars(base)} | set(_LOOKUP)):
            self._method(cls, name)

    def _layer(self, layer: nn.Layer) -> None:
        cls = self.guards.type_of(layer)
        if cls not in _PADDLE_LAYERS:
            require(_full_name(cls), "class")
        self._enter(layer)
        self._method(cls, "forward")
        if isinstance(layer, _PADDLE_LAYERS):  # Paddle's own forward is not walked
            require_paddle_layer(self.guards, next(x for x in cls.__mro__ if package_of(x) == "paddle"))
            if any(self.guards.in_class(cls, name) is not MISSING for name in ("weight", "bias")):
                raise Declined(f"{cls.__name__} overrides its weight or bias")
            for name, value in vars(layer).items():
                if name not in self._live and isinstance(value, (*PLAIN, list, tuple)):
                    self._held(name, self.guards.in_instance(layer, name))
        children = self.guards.in_instance(layer, "_sub_layers")
        for name in self.guards.members(children):
            if self.guards.has(layer, name):  # its code would find the attribute, and ours the sublayer
                raise Declined(f"an attribute hides its {name}")
            self._held(name, self.guards.item(children, name))

    def _enter(self, x: object) -> None:
        self._objects.append(x)
        for name in _LOOKUP[not isinstance(x, nn.Layer) :]:
            self._method(self.guards.type_of(x), name)

    def _attribute(self, x: object, name: str) -> None:
        cls = type(x)
        if hasattr(cls, "attribute_map"):
            name = self.guards.unaliased(x, name)
        if name != "forward" and not is_matrix(own_weight(x, name)):
            held = self.guards.in_instance(x, name)
            if held is not MISSING and isinstance(
                self.guards.in_class(cls, name), FunctionType | staticmethod
            ):
                raise Declined(f"its {name} is not its class's")
            self._held(name, held)
        if name != "forward" or isinstance(x, nn.Layer):
            self._method(cls, name)

    def _method(self, cls: type, name: str) -> None:
        if self._calls_super:
            self.guards.guard_super(cls, name)
        for base in cls.__mro__ if self._calls_super else (cls,):
            if base is cls or name in vars(base):
                owner = next((x for x in base.__mro__ if name in vars(x)), object)
                self._value(f"{_full_name(owner)}.{name}", self.guards.in_class(base, name))

    def _held(self, name: str, value: object) -> None:
        """An attribute of an instance."""
        if isinstance(value, nn.Layer):
            if not self.is_apart(value) and all(value is not x for x in self._objects):
                self.guards.skip(value)
                self._layer(value)
        elif isinstance(value, PLAIN) and (is_frameworks(type(value)) or isinstance(value, Enum)):
            self.settings[name].append(value)
        elif isinstance(value, list | tuple | set | dict):
            for member in self.guards.members(value):
                self._held(name, self.guards.item(value, member) if isinstance(value, dict) else member)
        elif isinstance(value, Tensor | FrozenWeight) and name.endswith(_TENSORS):
            return
        elif any(hasattr(type(value), x) for x in _ARITHMETIC):  # probes would take it for a constant
            raise Declined(f"its {name} is a {type(value).__name__}, where a plain setting is expected")
        elif callable(value):
            function = self.guards.fixed(value, "__func__") if isinstance(value, MethodType) else value
            if isinstance(value, MethodType) and all(value.__self__ is not x for x in self._objects):
                raise Declined(f"its {name} is a method of another object")
            if (
                package_of(function) not in LIBRARIES
                and getattr(value, "__name__", "") not in _HELD_FUNCTIONS
            ):
                raise Declined(f"its {name} is not known code")
            self._value(_full_name(function), function, is_global=package_of(function) == "paddle")
        elif all(value is not x for x in self._objects):
            self._enter(value)

    def _value(self, place: str, value: object, is_global: bool = False) -> None:
        """An attribute of a class, or a global that a function names. `place` is its full name."""
        name = place.rpartition(".")[2]
        if type(value) in (property, staticmethod, classmethod, MethodType):
            self._value(place, getattr(value, "fget" if type(value) is property else "__func__"), is_global)
        elif name == "ALL_ATTENTION_FUNCTIONS":
            self._attention_registry(value)
        elif is_rewrapped(value):
            raise Declined(f"{name} has been wrapped in a decorator")
        elif type(value) is FunctionType and package_of(value) in LIBRARIES:
            self._function(value, place)
        elif is_global and all(map(_is_paddles_function, unwrapped(value))):
            self.guards.require_stock(value, _RENAMED.get(name, name))
        elif is_frameworks(value) and (inner := unwrapped(value)[1:]):  # as under `paddle.no_grad()`
            self._value(place, inner[0], is_global)
        elif not _belongs(value, name, is_global):
            raise Declined(f"{name} has been replaced by code from {package_of(value)}")
        elif isinstance(value, type) and package_of(value) in LIBRARIES:
            self._class(value)

    def _class(self, cls: type) -> None:
        self.classes.add(cls)
        for name in (*_OUTPUT_METHODS, *_LOOKUP[1:]) if hasattr(cls, "to_tuple") else ():
            if not all(map(source.is_trusted, unwrapped(self.guards.in_class(cls, name)))):
                raise Declined(f"{cls.__name__}.{name} has been replaced")

    def _attention_registry(self, registry: object) -> None:
        require(_full_name(cls := self.guards.type_of(registry)), "class")
        self._method(cls, "__getitem__")
        local = self.guards.in_instance(registry, "_local_mapping")
        for entries in (local, self.guards.in_class(cls, "_global_mapping")):
            for name in _ATTENTION_FUNCTIONS:  # ours is named attention_forward
                self._value(f"{name}.attention_forward", self.guards.item(entries, name))

    def _function(self, function: FunctionType, place: str) -> None:
        if (function, place) in self._functions:
            return
        self._functions.add((function, place))
        names = _names_in(function, self.guards.attribute(function, "__code__"))
        require(defined := _full_name(function), names.fingerprint)
        if place != defined:
            require(f"{defined} as {place}", "place")
        for name in sorted(names.operations):
            self.guards.require_tensor_member(name)
        if "update" in function.__code__.co_names:
            require_stock_cache(self.guards)
        for name in sorted(names.from_einops):
            with suppress(ImportError):
                self._value(name, self.guards.in_namespace(import_module("einops"), name), is_global=True)
        self.attributes |= names.attributes
        self._calls_super |= "super" in function.__code__.co_names
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = self.guards.attribute(cell, "cell_contents")
            if name not in _DISPATCH:
                self._value(place, value)
        for first, *rest in sorted(names.dotted):
            where = f"{function.__globals__['__name__']}.{first}"
            value = self.guards.item(function.__globals__, first)
            while rest and (isinstance(value, type) or _is_followed(value)):
                name = rest.pop(0)
                where, value = f"{_full_name(value)}.{name}", self.guards.in_namespace(value, name)
            self._value(where, value, is_global=True)


class Known(Generic[T]):
    """The outcome of a walk, kept while its guards hold. A copy walks anew."""

    def __init__(self, walk: Callable[[nn.Layer, Guards], T]) -> None:
        self._walk = walk
        self._last: tuple[nn.Layer, Guards, T | Declined] | None = None

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Known, (self._walk,)

    def of(self, model: nn.Layer) -> T:
        """Raises `Declined` if the walk does."""
        if (last := self._last) is None or last[0] is not model or not last[1].hold():
            guards = Guards(model)
            try:
                last = model, guards, self._walk(model, guards)
            except Declined as reason:
                last = model, guards, Declined(str(reason))  # without the frames of this call
            self._last = last
        if isinstance(last[2], Declined):
            raise Declined(str(last[2]))
        return last[2]


def _belongs(value: object, name: str, is_global: bool) -> bool:
    """Whether a value whose code is not followed is one that reviewed code may find under this name."""
    if isinstance(value, ModuleType):
        return _is_followed(value) or value.__name__ == _RENAMED.get(name, name)
    if not callable(value):  # data, unless it stands in for a module or a method
        acts = type(value) is SimpleNamespace or hasattr(type(value), "__get__")
        return type(value) in _FIELDS or (source.is_trusted(type(value)) and not acts)
    is_namesake = is_named(value, _RENAMED.get(name, name))
    if package_of(value) in LIBRARIES:  # a class, or an object such as a logger
        return (is_namesake or not is_global) if isinstance(value, type) else not isinstance(value, nn.Layer)
    return is_namesake and (is_frameworks(value) or package_of(value) == "typing")


def _is_paddles_function(value: object) -> bool:
    return type(value) is FunctionType and package_of(value) == "paddle"


def _is_followed(value: object) -> TypeGuard[ModuleType]:
    """Whether it is a module whose members are checked."""
    is_module = isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _FOLLOWED
    return is_module or value is TENSOR_PROXY


def _full_name(thing: object) -> str:
    """Of a module, a function or a class, with the module that defines it."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    module = (
        thing.__globals__.get("__name__")
        if type(thing) is FunctionType
        else getattr(thing, "__module__", None)
    )
    return f"{module}.{getattr(thing, '__qualname__', type(thing).__name__)}"


@lru_cache(4096)
def _names_in(function: FunctionType, code: CodeType) -> _Names:
    node = source.current_definition(function, code)
    body = node.body if isinstance(node.body, list) else [node.body]
    local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    names = _Names(source.fingerprint(node), set(), set(), set(), set())
    for x in (x for statement in body for x in ast.walk(statement)):
        if isinstance(x, ast.Attribute) and x.attr[0] != "_" and callable(getattr(Tensor, x.attr, None)):
            names.operations.add(x.attr)
        if isinstance(x, ast.ImportFrom) and x.module == "einops":
            names.from_einops.update(alias.name for alias in x.names)
            names.operations.update(_OF_EINOPS)
        path = _path(x)
        if path and path[0] not in local and path[0] in function.__globals__:
            names.dotted.add(path)
        if len(path) > 1 and (path[-2] in _OWNERS or path[-2].endswith(("config", "model"))):
            names.attributes.add(path[-1])
        if isinstance(x, ast.Call) and _path(x.func)[-1:] in (("getattr",), ("hasattr",), ("get",)):
            keys = [key.value for key in x.args[:2] if isinstance(key, ast.Constant)]
            names.attributes.update(key for key in keys[:1] if isinstance(key, str))
    return names


def _path(node: ast.AST) -> tuple[str, ...]:
    """("a", "b", "c") for a.b.c, and ("super", "f") for super().f"""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        is_super = isinstance(node.value, ast.Call) and _path(node.value.func) == ("super",)
        owner = ("super",) if is_super else _path(node.value)
        return owner and (*owner, node.attr)
    return ()
