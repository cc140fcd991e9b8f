"""Tracing rules for operations on settings, containers, symbolic lengths and tensors."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_fusion.core.entries import MISSING
from paddle_fusion.core.origins import is_frameworks
from paddle_fusion.core.stock_layers import LayerList, Sequential
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.guards import (
    PLAIN,
    Guards,
    require_paddle_layer,
)
from paddle_fusion.integrations.verify.operations import OPERATIONS, WEAKEST_FILL
from paddle_fusion.integrations.verify.reshapes import Reshapes
from paddle_fusion.integrations.verify.symbols import (
    Argument,
    Cache,
    Keywords,
    Lazy,
    Length,
    NotPlain,
    Pair,
    Raised,
    TensorClass,
    Traced,
    Unknown,
    Updated,
    may_be_absent,
    traced,
)

T = TypeVar("T")
MOST_OPERATIONS = 400
_TENSOR_OPERATORS = {
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "eq": "equal",
    "ne": "not_equal",
}
_CASTS = ("astype", "cast", "to", "type_as", "float")
_RESHAPES = ("reshape", "view", "flatten")
_FLAGS = ("use_cache", "output_attentions")  # each kind of call has one truth value of these
_KEYWORD_SPELLINGS = {"dim": "axis", "keepdims": "keepdim"}


@dataclass
class Bound:
    function: Any
    owner: Any


@dataclass
class Listed:
    """A function of the tracer's own."""

    function: Callable[..., Any]


class LayerIndex:
    """`self.layer_idx`, until it is used: a form reads it anew for the cache, so layers may differ in it."""

    def __init__(self, owner: nn.Layer) -> None:
        self.owner = owner


class Values:
    """`dtype` is that of the input and the weights. `conditions` gathers what was asked of the arguments."""

    def __init__(self, guards: Guards, dtype: paddle.dtype, training: bool) -> None:
        self.guards, self.dtype, self.training = guards, dtype, training
        self.conditions: dict[str, object] = {}
        self.operations = 0  # steps that may raise in some calls only, so that code must not catch them
        self.reads_dtype = self.compares_dtypes = self.reads_mode = self.reads_training = False
        self.steps: list[str] = []  # the operations that are no casts, with their settings
        self._reshapes = Reshapes()

    def _is_own(self, container: object) -> bool:
        """Whether the traced code has made it."""
        return not self.guards.has_found(container)

    def _used(self, x: object) -> Any:
        if isinstance(x, LayerIndex):
            x = self._found(self.guards.in_instance(x.owner, "layer_idx"))
        is_subclass = isinstance(x, int | float | str) and type(x) not in (bool, int, float, str)
        if is_subclass and not (is_frameworks(type(x)) or isinstance(x, Enum)):
            raise NotPlain(f"it reads a {type(x).__name__}, whose operators may be its own")
        if isinstance(x, Enum):
            self._require_stock_methods(x, "__bool__", "__eq__")
        if isinstance(x, Argument):
            self._depend_on(x)
            if x.value is Tensor or x.value is int:
                raise NotPlain(f"it uses {x.name}, which no fused implementation reads")
            return x.value
        return x

    def _require_stock_methods(self, x: object, *names: str) -> None:
        for name in names:
            method = self.guards.in_class(type(x), name)
            if type(method) is FunctionType and not is_frameworks(method):
                raise NotPlain(f"{type(x).__name__} has a {name} of its own")

    def _depend_on(self, x: Argument) -> None:
        if x.value is None and x.has_default:  # a call does not tell None from absent, and this code does
            raise Raised(TypeError)
        self.conditions[x.name] = x.value

    def _found(self, value: object, name: str = "") -> object:
        """A value from outside the function."""
        if isinstance(value, MethodType):
            return Bound(*(self.guards.fixed(value, part) for part in ("__func__", "__self__")))
        if not isinstance(value, Tensor | np.ndarray):
            return value
        if not (name and isinstance(value, paddle.base.framework.EagerParamBase) and value.ndim == 1):
            raise NotPlain(f"it reads a tensor{name and f', {name},'} that no fused implementation has")
        return traced(list(value.shape), f.Formula.named(name), self.dtype)

    def plain(self, x: Any) -> Any:
        """A copy of a setting, or of a container of settings."""
        x = self._used(x)
        if isinstance(x, slice):
            return slice(*map(self.plain, (x.start, x.stop, x.step)))
        if type(x) in (list, tuple, set, frozenset):
            return type(x)(map(self.plain, self.members(x)))
        self.compares_dtypes |= isinstance(x, paddle.dtype)
        if not isinstance(x, (*PLAIN, type)):
            kind = (
                "length" if isinstance(x, Length) else "tensor" if isinstance(x, Traced) else type(x).__name__
            )
            raise NotPlain(f"it computes with, or compares, a {kind}")
        return x

    def _symbolic(self, x: Any) -> Any:
        """An argument of a tensor operation."""
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(self._symbolic, self.members(x)))
        if isinstance(x, slice):
            return slice(*map(self._symbolic, (x.start, x.stop, x.step)))
        return x if isinstance(x, Traced | Length | paddle.dtype) else self.plain(x)

    def iterate(self, x: object) -> Iterator[object]:
        return x.items if isinstance(x, Lazy) else iter(self.live_members(x))

    def live_members(self, x: object) -> list[object]:
        """The code's own list is not copied, so a loop sees what is appended to it meanwhile."""
        return x if type(x) is list and self._is_own(x) else self.members(x)

    def members(self, x: Any) -> list[Any]:
        if isinstance(x, Lazy):
            return list(x.items)
        if isinstance(x, range):
            if len(x) > MOST_OPERATIONS:
                raise NotPlain("it is longer than any fused implementation")
            return list(x)
        if isinstance(x, Traced):
            return self.operate("unbind", [x, 0], {})
        if isinstance(x, Updated):
            raise NotPlain("it takes the result of the cache's update in another way than `k, v = ...`")
        if type(x) in (LayerList, Sequential):
            require_paddle_layer(self.guards, type(x))
            return list(self.entries(self.guards.in_instance(x, "_sub_layers")).values())
        if isinstance(x, Keywords) or not (type(x) in (list, dict, set, frozenset) or isinstance(x, tuple)):
            raise (
                Raised(TypeError)
                if x is None or isinstance(x, Cache)
                else NotPlain(f"it goes through a {type(x).__name__}")
            )
        if isinstance(x, tuple) and type(x) not in (tuple, Pair):
            self._require_stock_methods(x, "__getitem__", "__iter__", "__len__", "__bool__", "__contains__")
        if self._is_own(x):
            return list(x)
        return [self._found(member) for member in self.guards.members(x)]

    def entries(self, x: Any) -> dict[str, Any]:
        if not isinstance(x, dict):
            raise NotPlain(f"it unpacks a {type(x).__name__}")
        self.operations += isinstance(x, Keywords)
        if self._is_own(x):
            return dict(x)
        return {key: self._found(self.guards.item(x, key)) for key in self.guards.members(x)}

    def store(self, container: Any, key: object, value: object) -> None:
        if not self._is_own(container):
            raise NotPlain("it stores a value")
        evaluated(operator.setitem, container, self.plain(key), value)

    def _lookup(self, entries: dict[Any, Any], key: object, default: object = MISSING) -> object:
        key = self.plain(key)
        self.operations += isinstance(entries, Keywords)
        if isinstance(entries, Keywords) and default not in (None, False, MISSING):
            raise NotPlain(f"it gives {key} a default of its own")
        value = (
            entries.get(key, MISSING)
            if self._is_own(entries)
            else self._found(self.guards.item(entries, key))
        )
        if value is MISSING and (default is MISSING):
            raise NotPlain("it makes up an entry") if hasattr(entries, "__missing__") else Raised(KeyError)
        if may_be_absent(value):
            value.has_default |= default is not None and default is not MISSING
        return default if value is MISSING else value

    def contains(self, container: object, key: object) -> bool:
        if not isinstance(container, dict):
            container, key = self.plain(container), self.plain(key)
            for member in container if isinstance(container, list | tuple) else ():
                _require_comparable(member, key)
            return evaluated(operator.contains, container, key)
        if defined_in(self.guards.type_of(container), "__contains__") is not dict.__contains__:
            raise NotPlain(f"it searches a {type(container).__name__}")
        if isinstance(container, Keywords) and self.plain(key) in container:
            raise NotPlain(f"it asks whether {key} is a keyword")
        return self._lookup(container, key, None) is not None or self.plain(key) in container

    def truth(self, x: Any) -> bool:
        if isinstance(x, Argument) and x.name in _FLAGS:
            return bool(x.value)
        if isinstance(x, Argument) and x.value is None:  # as false as any default that it may have
            self.conditions[x.name] = None
            return False
        x = self._used(x)
        if isinstance(x, Length | Traced | Cache | Keywords | Unknown):
            raise NotPlain(
                f"it branches on a {'tensor' if isinstance(x, Traced) else type(x).__name__.lower()}"
            )
        if isinstance(x, Listed):  # `x.size` is also a number
            raise NotPlain("it branches on a tensor's size or method")
        if isinstance(x, PLAIN):
            return bool(x)
        if all(
            self.guards.in_class(self.guards.type_of(x), name) is MISSING for name in ("__bool__", "__len__")
        ):
            return True
        return bool(self.members(x))

    def are_identical(self, left: object, right: object) -> bool:
        for x, other in ((left, right), (right, left)):
            if isinstance(x, Argument) and other is None:
                self._depend_on(x)
                return x.value is None
            if isinstance(x, TensorClass) and (other is tuple or other is list):
                return False
        left, right = self._used(left), self._used(right)
        if any(isinstance(x, Unknown) for x in (left, right)) or not any(
            x is None or isinstance(x, bool | type) for x in (left, right)
        ):
            raise NotPlain("it asks whether two objects are one")
        return left is right

    def are_equal(self, left: object, right: object) -> bool:
        """For a check that only raises. Lengths must be equal by their making."""

        def sizes(x: object) -> object:
            if isinstance(x, list | tuple):
                return [sizes(member) for member in self.members(x)]
            return (x.at(0), x.at(1)) if isinstance(x, Length) else self.plain(x)

        has_lengths = any(isinstance(x, Length) for x in paddle.utils.flatten([left, right]))
        self.operations += has_lengths
        if has_lengths and sizes(left) != sizes(right):
            raise NotPlain("it compares a length")
        return sizes(left) == sizes(right)

    def binary(self, name: str, left: Any, right: Any) -> object:
        if isinstance(left, Traced) or isinstance(right, Traced):
            return self.operate(_TENSOR_OPERATORS.get(name, name), [left, right], {})
        if isinstance(left, Length) or isinstance(right, Length):
            if (
                name not in ("add", "sub", "mul")
                or isinstance(left, list | tuple)
                or isinstance(right, list | tuple)
            ):
                raise NotPlain("it computes with, or compares, a length")
            first, second = (Length.of(self._used(x)) for x in (left, right))
            return first.times(second) if name == "mul" else first.plus(second, 1 if name == "add" else -1)
        if name in ("add", "mul") and isinstance(left, list | tuple):
            other = self.members(right) if name == "add" else self._repeats(right)
            joined = evaluated(getattr(operator, name), self.members(left), other)
            return joined if isinstance(left, list) else tuple(joined)
        _require_comparable(left, right)
        return evaluated(getattr(operator, name), self.plain(left), self.plain(right))

    def _repeats(self, count: Any) -> int:
        return (
            self.truth(count) if isinstance(count, Argument) and count.name in _FLAGS else self.plain(count)
        )

    def operate(self, name: str, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        self.operations += 1
        if name not in OPERATIONS or self.operations > MOST_OPERATIONS:
            raise NotPlain(f"it uses {name} on a tensor" if name not in OPERATIONS else "it is too long")
        kwargs = dict(kwargs)
        given = self._symbolic(args or [kwargs.pop(key) for key in ("x", "input") if key in kwargs])
        named = {
            _KEYWORD_SPELLINGS.get(key, key): self._symbolic(x) for key, x in kwargs.items() if key != "name"
        }
        try:
            result = OPERATIONS[name](*given, **named)
        except (TypeError, AttributeError):  # the table's functions take only the usual arguments
            raise NotPlain(f"it calls {name} in a way that cannot be traced") from None
        if name in _RESHAPES:
            self._reshapes.check(given[0], result)
        if name in _CASTS:
            self.reads_dtype, result.origin = True, given[0].origin
        else:
            self.note_step(name, [given, named], result)
        if isinstance(result, Traced) and result.formula is not None:
            self.reads_dtype |= "dtype" in named or (name == "softmax" and len(given) > 2)
            if result.dtype not in (self.dtype, paddle.float32):
                raise NotPlain(f"it computes in {result.dtype}")
        elif isinstance(result, Traced):  # a constant has a dtype of its own, which may promote 16 bits
            self.reads_dtype = True
        return result

    def note_step(self, name: str, arguments: object, result: Traced | list[Traced]) -> None:
        self.steps.append(f"{name}{step_of(arguments)}")
        for index, x in enumerate(result if isinstance(result, list) else [result]):
            x.origin = x.origin or f"#{len(self.steps)}.{index}"

    def check_defaults(self, defaults: Mapping[str, object], given: Mapping[str, object]) -> None:
        """Where a keyword that is handed on is absent, the callee's own default takes its place."""
        for name, x in given.items():
            if may_be_absent(x) and defaults.get(name) is not None:
                x.has_default = True
                if defaults[name] is not False:
                    self._depend_on(x)


def _require_comparable(left: object, right: object) -> None:
    """A shape is traced as a list, and in some releases of Paddle it equals a tuple too."""
    if {type(left), type(right)} == {list, tuple}:
        raise NotPlain("it compares a list with a tuple")


def step_of(x: object) -> str:
    """To tell whether the code takes the same steps in every dtype. A mask's lowest value may differ."""
    if isinstance(x, list | tuple | dict):
        return f"({', '.join(map(step_of, x.values() if isinstance(x, dict) else x))})"
    if isinstance(x, Cache):
        return "cache"
    is_dtype = isinstance(x, paddle.dtype) or (isinstance(x, str) and "float" in x)
    return (
        ""
        if is_dtype or (isinstance(x, float) and x <= WEAKEST_FILL)
        else str(x.origin or x.formula if isinstance(x, Traced) else x)
    )


def defined_in(cls: type, name: str) -> object:
    return inspect.getattr_static(cls, name, MISSING)


def evaluated(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Raised(error) from error
