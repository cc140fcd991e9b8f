"""Guards, as in `torch.compile`: every value that verified code read, rechecked before each fused call."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.call_graph import TENSOR_MODULE, TENSOR_PROXY, CallGraph, call_graph, tensor_classes
from paddle_fusion.core.entries import MISSING, Entry, located
from paddle_fusion.core.origins import is_frameworks, is_original
from paddle_fusion.core.used_operations import used_operations
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.overrides import is_ours
from paddle_fusion.native import loader
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.instance_method import InstanceMethod
from paddle_fusion.nn.packed import weight_of

PLAIN = (bool, int, float, str, bytes, type(None), type(...), np.number, np.bool_, enum.Enum, paddle.dtype)
OF_EVERY_LAYER = frozenset(vars(Layer()))
_STORES = ("_parameters", "_sub_layers", "_buffers")  # in the order of Layer.__getattr__
# Code reaches their contents only through guarded reads, which compare those in turn.
_TRANSPARENT = {object, SimpleNamespace, dict, OrderedDict, list, tuple, set, partial, MethodType, CellType}
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag

Reader = Callable[[Any, Any], Any]


def own_weight(owner: object, name: str) -> object:
    return (
        owner._parameters.get(name)
        if isinstance(owner, Layer) and name not in vars(owner)
        else getattr(owner, "__dict__", {}).get(name)
    )


def is_matrix(value: object) -> bool:
    """Forms read these anew at each call, and packing replaces them, so only their shapes are guarded."""
    return isinstance(value, FrozenWeight | paddle.base.framework.EagerParamBase) and value.ndim > 1


def _item(entries: dict[Any, object], key: Hashable) -> object:
    value = dict.get(entries, key, MISSING)
    return MISSING if isinstance(value, InstanceMethod) and is_ours(entries, str(key)) else value


def _has(entries: dict[str, object], key: str) -> bool:
    return key in entries


def _attribute(owner: object, name: str) -> object:
    return getattr(owner, name, MISSING)


def _own_dict(owner: object, name: str) -> object:
    return object.__getattribute__(owner, name)


def _in_class(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def _shape(layer: Layer, name: str) -> tuple[int, ...]:
    return tuple(getattr(weight_of(layer, name), "shape", ()))


def _width(layer: Layer, name: str) -> int | None:
    return (None, *getattr(layer._buffers.get(name), "shape", ()))[-1]


def _type(owner: object, _: None) -> type:
    return type(owner)


def _members(container: Iterable[object], _: None) -> tuple[object, ...]:
    return tuple(container)


def _is_current(graph: CallGraph, _: None) -> bool:
    return graph.is_current()


def _fixed(owner: Any, key: int | str | None) -> object:
    """What cannot change: a member of a tuple, a bound method's parts, or the object."""
    if key is None:
        return owner
    return owner[key] if isinstance(key, int) else object.__getattribute__(owner, key)


def _refuse_proxy(value: object) -> None:
    """One such as a wrapt decorator passes `isinstance` and `==` for the thing whose behaviour it changes."""
    if value.__class__ is not type(value):
        raise Declined(f"it uses a {value.__class__.__name__} through a {type(value).__name__}")


class _Read(NamedTuple):
    reader: Reader
    owner: Any
    key: Any
    value: Any


class Guards:
    """Every method that takes an object reads it, records the read, and returns what it found."""

    def __init__(self, root: object) -> None:
        self._reads = [_Read(_fixed, root, None, root)]
        self._seen: dict[tuple[Reader, int, Hashable], object] = {}
        self._found = {id(root)}
        self._graphs: dict[tuple[int, str], CallGraph] = {}
        self._quick: Callable[[], bool] | None = None

    def item(self, entries: dict[Any, Any], key: Hashable) -> Any:
        return self._read(_item, entries, key)

    def has(self, owner: object, name: str) -> bool:
        """Whether it has such an attribute of its own, of any value."""
        return self._read(_has, self._read(_own_dict, owner, "__dict__"), name)

    def attribute(self, owner: object, name: str) -> Any:
        """Of a function, a cell or the like, where reading runs no Python code."""
        _refuse_proxy(owner)
        return self._read(_attribute, owner, name)

    def fixed(self, owner: object, key: int | str) -> Any:
        return self._read(_fixed, owner, key)

    def shape(self, layer: Layer, name: str) -> tuple[int, ...]:
        return self._read(_shape, layer, name)

    def width(self, layer: Layer, name: str) -> int | None:
        """The last axis of a buffer, which may be replaced by a longer one."""
        return self._read(_width, layer, name)

    def type_of(self, owner: object) -> type:
        return self._read(_type, owner, None)

    def members(self, container: Iterable[object]) -> list[Any]:
        """Of a list, tuple or set, or the keys of a dict."""
        held = container if isinstance(container, tuple) else self._read(_members, container, None)
        return [self.fixed(held, index) for index in range(len(held))]

    def in_namespace(self, owner: type | ModuleType, name: str) -> object:
        if isinstance(owner, type):
            return self.in_class(owner, name)
        value = self.item(vars(owner), name)
        return self.item(vars(TENSOR_MODULE), name) if value is MISSING and owner is TENSOR_PROXY else value

    def in_class(self, cls: type, name: str) -> Any:
        """As it is defined, so a function, a property or the like is not bound."""
        value = _in_class(cls, name)
        self._read(_attribute if _attribute(cls, name) is value else _in_class, cls, name)
        return value

    def guard_super(self, cls: type, name: str) -> None:
        """Guards each class between two that define the name: `super()` would find a new definition there."""
        defining = [index for index, base in enumerate(cls.__mro__) if name in vars(base)]
        for base in cls.__mro__[min(defining, default=0) : max(defining, default=0)]:
            self.in_class(base, name)

    def unaliased(self, config: object, name: str) -> str:
        """The attribute that a library's config reads for this name."""
        aliases = self.in_instance(config, "attribute_map")
        if aliases is MISSING:
            aliases = self.in_class(type(config), "attribute_map")
        return self.item(aliases, name) if name in self.members(aliases) else name

    def in_instance(self, owner: object, name: str) -> Any:
        """From its dict or slot or, for a layer, its parameters, sublayers and buffers."""
        if isinstance(_in_class(type(owner), name), MemberDescriptorType):
            return self.attribute(owner, name)
        if _in_class(type(owner), "__dict__") is MISSING:
            return MISSING
        own = self._read(_own_dict, owner, "__dict__")
        if (value := self.item(own, name)) is not MISSING or not isinstance(owner, Layer):
            return value
        if _in_class(type(owner), name) is not MISSING:
            return MISSING  # the class's attribute wins, even over a sublayer
        stores = [store for store in _STORES if name in own[store]]
        found = [self.item(self.item(own, store), name) for store in stores[:1] or _STORES]
        return found[0]

    def require_stock(self, function: object, name: str) -> None:
        """Declines unless it is Paddle's function of this name, and all that it calls is Paddle's too."""
        if (key := (id(function), name)) not in self._graphs:
            self._graphs[key] = call_graph(function, name)
        self._require(self._graphs[key])

    def require_tensor_member(self, name: str) -> bool:
        """The same for a method or property of tensors and parameters. False if they have none."""
        found = [x for cls in tensor_classes(name) if (x := self.in_class(cls, name)) is not MISSING]
        for member in found:
            self.require_stock(member, name)
        return bool(found)

    def require_stock_operations(self) -> None:
        """The same for Tensor's operators, and for all that a fused implementation may call."""
        self._require(used_operations())

    def _require(self, graph: CallGraph) -> None:
        self._read(_is_current, graph, None)
        if graph.replaced:
            raise Declined(f"Paddle's {graph.replaced} has been replaced")

    def has_found(self, value: object) -> bool:
        return id(value) in self._found

    def skip(self, layer: Layer) -> None:
        """A form does this layer's work, so a hook on it would not run."""
        self._read(_fixed, layer, None)

    @property
    def skipped(self) -> list[Layer]:
        return [read.value for read in self._reads[1:] if read.reader is _fixed and read.key is None]

    @property
    def aliased(self) -> list[Layer]:
        """The layers that were found in another way than as a sublayer, such as in a plain list."""
        found = [read for read in self._reads if isinstance(read.value, Layer)]
        stores = {id(read.value._sub_layers) for read in found}
        return [read.value for read in found if read.key is not None and id(read.owner) not in stores]

    def _read(self, reader: Reader, owner: object, key: Hashable) -> Any:
        if (reader, id(owner), key) not in self._seen:
            self._reads.append(read := _Read(reader, owner, key, reader(owner, key)))
            self._seen[reader, id(owner), key], self._quick = read.value, None
            self._found.add(id(read.value))
        _refuse_proxy(value := self._seen[reader, id(owner), key])
        return value

    def include(self, other: Guards) -> None:
        for read in other._reads[1:]:
            if (key := (read.reader, id(read.owner), read.key)) not in self._seen:
                self._reads.append(read)
                self._seen[key], self._quick = read.value, None

    def moved_to(self, root: object) -> Guards | None:
        """The same reads, starting from another layer; None if they find anything different there."""
        moved, counterparts = Guards(root), {id(self._reads[0].value): root}
        for reader, owner, key, value in self._reads[1:]:
            if reader is _is_current:  # alike for every layer, and slow to read. `hold` checks it.
                moved._reads.append(_Read(reader, owner, key, value))
                continue
            found = moved._read(reader, counterparts.get(id(owner), owner), key)
            if found is not value and _likeness(found) != _likeness(value):
                return None
            if not isinstance(value, PLAIN) and counterparts.setdefault(id(value), found) is not found:
                return None
        return moved

    def hold(self) -> bool:
        if self._quick is not None and self._quick():
            return True
        if not all(_is_same(reader(owner, key), value) for reader, owner, key, value in self._reads):
            return False
        self._quick = None if loader.failure() else _quick_test(self._reads)
        return True


def _quick_test(reads: list[_Read]) -> Callable[[], bool]:
    """A native test of whether each read would find the very same object as now."""
    entries: list[Entry] = []
    attributes: list[object] = []
    containers: dict[int, Iterable[object]] = {}
    shapes: list[object] = []
    classes: set[type] = set()
    for reader, owner, key, value in reads:
        if reader is _members or (reader is _item and type(owner) in (dict, OrderedDict) and not owner):
            containers[id(owner)] = owner  # while a dict stays empty, it lacks every key
        elif reader in (_item, _has):
            entries.append((owner, key, dict.get(owner, key, MISSING)))
        elif reader is _is_current:
            entries += owner.bindings
        elif reader is _shape:  # not the weight itself, which packing must be able to free
            stores = owner._parameters, vars(owner), owner._buffers
            if store := next((x for x in stores if x.get(key) is not None), None):
                shapes += store, key, getattr(store[key], "shape", MISSING)
            else:  # it may appear in any of them
                entries += ((x, key, x.get(key, MISSING)) for x in stores)
        elif reader is _width:
            shapes += owner._buffers, key, getattr(owner._buffers.get(key), "shape", MISSING)
        elif reader is _in_class or (reader is _attribute and value is MISSING and isinstance(owner, type)):
            classes.add(owner)
            for base in owner.__mro__:  # a `getattr` that fails is slow
                if base is not object:  # which cannot change
                    entries.append((vars(base), key, vars(base).get(key, MISSING)))
                if key in vars(base):
                    break
        elif reader in (_attribute, _own_dict, _type):
            attributes += owner, key or "__class__", _attribute(owner, key or "__class__")
    attributes += (x for cls in classes for x in (cls, "__mro__", cls.__mro__))  # `__bases__` may be assigned
    members = tuple(x for container in containers.values() for x in (container, tuple(container)))
    # A key stays missing from a dict that keeps the same keys.
    entries = [x for x in entries if x[2] is not MISSING or id(x[0]) not in containers]
    rows = *located(entries), tuple(attributes), members, tuple(shapes)
    return partial(loader.kernels.is_unchanged, *rows, MISSING)


def _is_same(found: object, value: object) -> bool:
    if found is value:
        return True
    if type(found) is type(value) is tuple:
        return len(found) == len(value) and all(map(_is_same, found, value))
    return isinstance(value, PLAIN) and _likeness(found) == _likeness(value)


def _likeness(value: object) -> object:
    """What two layers must share. Only an object that is known to hide no state may be another one."""
    if isinstance(value, PLAIN):
        return type(value), value
    if isinstance(value, Tensor):
        return Tensor, tuple(value.shape)
    if isinstance(value, FunctionType) and not is_frameworks(value):  # each layer may make its own lambda
        return value.__code__, id(value.__globals__)
    if _native_base(type(value)) not in _TRANSPARENT:  # such as a class, a slice or a ufunc
        return id(value)
    return (type(value), len(value)) if isinstance(value, tuple) else type(value)


def _native_base(cls: type) -> type:
    """The nearest of its classes that is written in C."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )


def require_usual_call(guards: Guards, cls: type) -> None:
    """Declines unless calling such a layer runs only Paddle's code around its `forward`."""
    for name in ("__call__", "_dygraph_call_func", "_build_once"):
        if not is_original(guards.in_class(cls, name), name):
            raise Declined(f"{cls.__name__} has a {name} of its own")


def require_paddle_layer(guards: Guards, cls: type) -> None:
    """Declines unless the code that runs one of Paddle's layers, or goes through a list of them, is stock."""
    require_usual_call(guards, cls)
    for name in ("forward", "__getitem__", "__iter__", "__len__"):
        if (method := guards.in_class(cls, name)) is not MISSING:
            owner = next(base for base in cls.__mro__ if name in vars(base))
            guards.require_stock(method, f"{owner.__name__}.{name}")
