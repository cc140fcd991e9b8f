"""What plain code may do with each kind of value: read a setting, call a sublayer, or compute."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.guards import (
    MISSING,
    OF_EVERY_LAYER,
    PLAIN,
    Guards,
    is_matrix,
    own_weight,
)
from paddle_fusion.integrations.verify.operations import HIDDEN, OPERATIONS, sliced
from paddle_fusion.integrations.verify.source import LIBRARIES, is_frameworks, package_of
from paddle_fusion.integrations.verify.symbols import (
    Argument,
    Cache,
    Keywords,
    Length,
    NotPlain,
    Pair,
    Raised,
    Traced,
    traced,
)
from paddle_fusion.ops.norm import rms_norm

T = TypeVar("T")

_MOST_OPERATIONS = 400
_FINFO = type(paddle.finfo(paddle.float32))
_PURE = (abs, bool, float, int, max, min, pow, round, str, sum, np.sqrt, paddle.finfo, math.prod)
_PURE += (math.sqrt, math.pow, math.log, math.exp, math.ceil, math.floor)  # type: ignore[assignment]
_TENSOR_OPERATORS = {
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "eq": "equal",
    "ne": "not_equal",
}
_PADDLE_LAYERS = {nn.Silu: "silu", nn.Swish: "silu", nn.GELU: "gelu", nn.ReLU: "relu"}
_PADDLE_LAYERS |= {nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_CASTS = ("astype", "cast", "to", "type_as", "float")
_FLAGS = ("use_cache", "output_attentions")  # each kind of call has one truth value of these
_KEYWORD_SPELLINGS = {"dim": "axis", "input": "x", "keepdims": "keepdim"}


@dataclass
class Bound:
    function: Any
    owner: Any


@dataclass
class Super:
    cls: type
    owner: Any


@dataclass
class Listed:
    """A function of the tracer's own."""

    function: Callable[..., Any]


@dataclass
class Weight:
    """A matrix, of which only these may be read."""

    dtype: paddle.dtype
    shape: tuple[int, ...]


class LayerIndex:
    """`self.layer_idx`, until it is used: a form reads it anew for the cache, so layers may differ in it."""

    def __init__(self, owner: nn.Layer) -> None:
        self.owner = owner


@cache
def _operation_names() -> dict[object, str]:
    modules = paddle, paddle.tensor, nn.functional, paddle.incubate.nn.functional
    found = {
        getattr(module, name, None): name for module in modules for name in OPERATIONS if name != "rms_norm"
    }
    return {x: name for x, name in found.items() if inspect.isroutine(x) and _is_stock(x)} | {
        rms_norm: "rms_norm"
    }


def _is_stock(function: object) -> bool:
    return is_frameworks(function) or package_of(function) in LIBRARIES


class Objects:
    """`dtype` is that of the input and the weights. `conditions` gathers what was asked of the arguments."""

    interpret: Callable[[Any, list[Any], dict[str, Any]], Any]

    def __init__(self, guards: Guards, dtype: paddle.dtype, training: bool) -> None:
        self.guards, self.dtype, self.training = guards, dtype, training
        self.conditions: dict[str, object] = {}
        self.operations = 0
        self.reads_dtype = self.reads_mode = self.reads_training = False
        self.steps: list[str] = []  # the operations that are no casts, with their settings

    def is_apart(self, layer: nn.Layer) -> bool:
        """Whether the sublayer is not followed, since a form still calls it or has its own account of it."""
        raise NotImplementedError

    def call_apart(self, layer: nn.Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def update_cache(self, cache: Cache, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def gather(self, table: Traced, ids: Argument) -> Traced:
        raise NotImplementedError

    # Plain values and containers

    def _is_own(self, container: object) -> bool:
        """Whether the traced code has made it."""
        return not self.guards.has_found(container)

    def _used(self, x: Any) -> Any:
        if isinstance(x, LayerIndex):
            return self._used(self._of_instance(x.owner, "layer_idx"))
        if isinstance(x, Argument):
            self.conditions[x.name] = x.value
            if x.value is Tensor or x.value is int:
                raise NotPlain(f"it uses {x.name}, which no fused form reads")
            return x.value
        return x

    def plain(self, x: Any) -> Any:
        """A copy of a setting, or of a container of settings."""
        x = self._used(x)
        if isinstance(x, slice):
            return slice(*map(self.plain, (x.start, x.stop, x.step)))
        if type(x) in (list, tuple, set, frozenset):
            return type(x)(map(self.plain, self.members(x)))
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
        return x if isinstance(x, Traced | Length) else self.plain(x)

    def members(self, x: Any) -> list[Any]:
        if isinstance(x, Traced):
            return self.operate("unbind", [x, 0], {})
        if type(x) in (nn.LayerList, nn.Sequential):
            return list(self.entries(self.guards.in_instance(x, "_sub_layers")).values())
        if isinstance(x, Keywords) or not (type(x) in (list, dict, set, frozenset) or isinstance(x, tuple)):
            raise (
                Raised(TypeError)
                if x is None or isinstance(x, Cache)
                else NotPlain(f"it goes through a {type(x).__name__}")
            )
        if self._is_own(x):
            return list(x)
        return [self._found(member) for member in self.guards.members(x)]

    def entries(self, x: Any) -> dict[str, Any]:
        if not isinstance(x, dict):
            raise NotPlain(f"it unpacks a {type(x).__name__}")
        if self._is_own(x):
            return dict(x)
        return {key: self._found(self.guards.item(x, key)) for key in self.guards.members(x)}

    def store(self, container: Any, key: object, value: object) -> None:
        if not self._is_own(container):
            raise NotPlain("it stores a value")
        _evaluated(operator.setitem, container, self.plain(key), value)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Cache):  # it takes a pair, so calls with a cache object stay its own
            raise Raised(TypeError)
        if isinstance(owner, Traced):
            self.operations += 1
            self.steps.append(
                f"index{_settings(self._symbolic(key) if not isinstance(key, Argument) else 0)}"
            )
            return (
                self.gather(owner, key) if isinstance(key, Argument) else sliced(owner, self._symbolic(key))
            )
        if isinstance(owner, list | tuple | nn.LayerList | nn.Sequential):
            found = _evaluated(operator.getitem, self.members(owner), self.plain(key))
            is_list = isinstance(found, list) and isinstance(key, slice)
            return tuple(found) if is_list and isinstance(owner, tuple) else found
        if isinstance(self._used(owner), PLAIN):
            return _evaluated(operator.getitem, self._used(owner), self.plain(key))
        return self.interpret(self._of_class(owner, "__getitem__"), [key], {})

    def _lookup(self, entries: dict[Any, Any], key: object, default: object = MISSING) -> Any:
        key = self.plain(key)
        if isinstance(entries, Keywords) and default not in (None, False, MISSING):
            raise NotPlain(f"it gives {key} a default of its own")
        value = (
            entries.get(key, MISSING)
            if self._is_own(entries)
            else self._found(self.guards.item(entries, key))
        )
        if value is MISSING and (default is MISSING):
            raise NotPlain("it makes up an entry") if hasattr(entries, "__missing__") else Raised(KeyError)
        return default if value is MISSING else value

    def contains(self, container: Any, key: object) -> bool:
        if not isinstance(container, dict):
            return _evaluated(operator.contains, self.plain(container), self.plain(key))
        if _in_class(self.guards.type_of(container), "__contains__") is not dict.__contains__:
            raise NotPlain(f"it searches a {type(container).__name__}")
        if isinstance(container, Keywords) and self.plain(key) in container:
            raise NotPlain(f"it asks whether {key} is a keyword")
        return self._lookup(container, key, None) is not None or self.plain(key) in container

    def truth(self, x: Any) -> bool:
        if isinstance(x, Argument) and x.name in _FLAGS:
            return bool(x.value)
        x = self._used(x)
        if isinstance(x, Length | Traced | Cache | Keywords):
            raise NotPlain(
                f"it branches on a {'tensor' if isinstance(x, Traced) else type(x).__name__.lower()}"
            )
        if isinstance(x, PLAIN):
            return bool(x)
        if all(
            self.guards.in_class(self.guards.type_of(x), name) is MISSING for name in ("__bool__", "__len__")
        ):
            return True
        return bool(self.members(x))

    def are_identical(self, left: Any, right: Any) -> bool:
        for x, other in ((left, right), (right, left)):
            if isinstance(x, Argument) and other is None:
                self.conditions[x.name] = x.value
                return x.value is None
        left, right = self._used(left), self._used(right)
        if not any(x is None or isinstance(x, bool | type) for x in (left, right)):
            raise NotPlain("it asks whether two objects are one")
        return left is right

    def are_equal(self, left: Any, right: Any) -> bool:
        """For a check that only raises."""

        def sizes(x: Any) -> object:
            if isinstance(x, list | tuple):
                return [sizes(member) for member in self.members(x)]
            return (x.at(0), x.at(1)) if isinstance(x, Length) else self.plain(x)

        return sizes(left) == sizes(right)

    def binary(self, name: str, left: Any, right: Any) -> Any:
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
            joined = _evaluated(getattr(operator, name), self.members(left), other)
            return joined if isinstance(left, list) else tuple(joined)
        return _evaluated(getattr(operator, name), self.plain(left), self.plain(right))

    def _repeats(self, count: Any) -> int:
        return (
            self.truth(count) if isinstance(count, Argument) and count.name in _FLAGS else self.plain(count)
        )

    # Attributes

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Traced):
            return self._of_tensor(owner, name)
        if isinstance(owner, Cache) and name == "update":
            return Listed(partial(self.update_cache, owner))
        if isinstance(owner, (Weight, _FINFO)) and name in ("dtype", "shape", "min", "max", "eps"):
            self.reads_dtype = True
            return getattr(owner, name)
        if isinstance(owner, Super):
            mro = type(owner.owner).__mro__
            rest = (self.guards.in_class(x, name) for x in mro[mro.index(owner.cls) + 1 :] if name in vars(x))
            return self._bound(next(rest, MISSING), owner.owner)
        if isinstance(owner, ModuleType | type):
            is_class = isinstance(owner, type)
            value = self.guards.in_class(owner, name) if is_class else self.guards.item(vars(owner), name)
            if value is MISSING:
                raise Raised(AttributeError)
            return self._bound(value, owner) if isinstance(value, staticmethod) else self._found(value)
        if isinstance(owner, list) and name == "append" and self._is_own(owner):
            return Listed(owner.append)
        if isinstance(owner, Keywords) and name in ("get", "pop"):
            return Listed(partial(self._keyword, owner, name == "pop"))
        if isinstance(owner, Cache | Length | Argument | LayerIndex | Weight | Keywords | Bound | Listed):
            raise NotPlain(f"it reads {name} of an argument or a weight")
        if isinstance(owner, nn.Layer) and name == "training" and not self.is_apart(owner):
            self.guards.skip(owner)
            self.reads_training = True
            return self.training
        if isinstance(owner, nn.Layer) and name == "layer_idx" and name in vars(owner):
            return LayerIndex(owner)
        return self._of_instance(owner, name)

    def _keyword(self, keywords: Keywords, pops: bool, name: str, default: object = None) -> object:
        value = self._lookup(keywords, name, default)
        keywords.pop(name, None) if pops else None
        return value

    def _of_tensor(self, x: Traced, name: str) -> Any:
        self.reads_dtype |= name == "dtype"
        facts = {
            "shape": x.shape,
            "ndim": len(x.shape),
            "dtype": x.dtype,
            "dim": Listed(lambda: len(x.shape)),
        }
        if name in facts:
            return facts[name]
        if name not in OPERATIONS or not _is_stock(self.guards.in_class(Tensor, name)):
            raise NotPlain(f"it uses Tensor.{name}")
        return Listed(lambda *args, **kwargs: self.operate(name, [x, *args], kwargs))

    def _of_instance(self, owner: Any, name: str) -> Any:
        """As Python finds an attribute."""
        if isinstance(owner, PLAIN):
            raise (
                Raised(AttributeError)
                if owner is None
                else NotPlain(f"it uses {type(owner).__name__}.{name}")
            )
        cls = self.guards.type_of(owner)
        lookup = self.guards.in_class(cls, "__getattribute__")
        if isinstance(lookup, FunctionType) and package_of(lookup) not in LIBRARIES:
            raise NotPlain(f"{cls.__name__} has a __getattribute__ of its own")
        if isinstance(lookup, FunctionType):  # the libraries' configs have aliases
            name = (
                self.guards.item(self.guards.in_class(cls, "attribute_map"), name)
                if name in cls.attribute_map
                else name
            )
        if name.startswith("__") or (isinstance(owner, nn.Layer) and name in OF_EVERY_LAYER):
            raise NotPlain(f"it reads {name}")
        in_class = self.guards.in_class(cls, name)
        if isinstance(in_class, property):
            return self.interpret(in_class.fget, [owner], {})
        if name in getattr(cls, "_fields", ()) and isinstance(owner, tuple):
            return self._found(self.guards.fixed(owner, cls._fields.index(name)))  # type: ignore[attr-defined]
        if isinstance(owner, nn.Layer) and is_matrix(weight := own_weight(owner, name)):
            return Weight(self.dtype, tuple(weight.shape))
        if (value := self.guards.in_instance(owner, name)) is not MISSING:
            return self._found(value, name)
        if in_class is not MISSING:
            return self._bound(in_class, owner)
        fallback = self.guards.in_class(cls, "__getattr__")
        if fallback is MISSING or (isinstance(owner, nn.Layer) and is_frameworks(fallback)):
            raise Raised(AttributeError)
        return self.interpret(Bound(fallback, owner), [name], {})

    def _of_class(self, owner: object, name: str) -> Any:
        return self._bound(self.guards.in_class(self.guards.type_of(owner), name), owner)

    def _bound(self, value: Any, owner: object) -> Any:
        if isinstance(value, staticmethod):
            return value.__func__
        if isinstance(value, FunctionType | MethodDescriptorType | WrapperDescriptorType):
            return Bound(value, owner)
        if value is MISSING or hasattr(type(value), "__get__"):
            raise NotPlain(f"it uses a {type(owner).__name__} in a way that is not followed")
        return self._found(value)

    def _found(self, value: Any, name: str = "") -> Any:
        """A value from outside the function."""
        if isinstance(value, MethodType):
            return Bound(*(self.guards.fixed(value, part) for part in ("__func__", "__self__")))
        if not isinstance(value, Tensor | np.ndarray):
            return value
        if not (name and isinstance(value, paddle.base.framework.EagerParamBase) and value.ndim == 1):
            raise NotPlain(f"it reads a tensor{name and f', {name},'} that no fused form has")
        return traced(list(value.shape), f.Formula.named(name), self.dtype)

    # Calls

    def operate(self, name: str, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        self.operations += 1
        if name not in OPERATIONS or self.operations > _MOST_OPERATIONS:
            raise NotPlain(f"it uses {name} on a tensor" if name not in OPERATIONS else "it is too long")
        given = self._symbolic(args)
        named = {
            _KEYWORD_SPELLINGS.get(key, key): self._symbolic(x) for key, x in kwargs.items() if key != "name"
        }
        try:
            result = OPERATIONS[name](*given, **named)
        except (TypeError, AttributeError):  # the table's functions take only the usual arguments
            raise NotPlain(f"it calls {name} in a way that is not followed") from None
        if name in _CASTS:
            self.reads_dtype = True
        else:
            self.steps.append(f"{name}{_settings([given, named])}")
        if isinstance(result, Traced) and result.formula is not None:
            self.reads_dtype |= "dtype" in named or (name == "softmax" and len(given) > 2)
            if result.dtype not in (self.dtype, paddle.float32, paddle.float64):
                raise NotPlain(f"it rounds to {result.dtype}")
        return result

    def require_neutral(self, manager: object, args: list[Any], kwargs: dict[str, Any]) -> None:
        if manager is not paddle.amp.auto_cast or self.plain([*args, *kwargs.values()]) != [False]:
            raise NotPlain(f"it runs under {getattr(manager, '__name__', 'a context manager')}")

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Of anything but a Python function that can be read."""
        if isinstance(function, Listed):
            return _followed(function.function, *args, **kwargs)
        if isinstance(function, nn.Layer):
            return self._call_layer(function, args, kwargs)
        if type(function) is partial:
            inner, given, named = (self.guards.attribute(function, x) for x in ("func", "args", "keywords"))
            return self.interpret(inner, [*self.members(given), *args], self.entries(named) | kwargs)
        if not (inspect.isroutine(function) or isinstance(function, type | np.ufunc)):
            raise Raised(TypeError) if function is None else NotPlain(f"it calls a {type(function).__name__}")
        if function is nn.functional.embedding and len(args) == 2 and isinstance(args[0], Argument):
            return self.gather(args[1], args[0])
        if function in _operation_names():
            return self.operate(_operation_names()[function], args, kwargs)
        if function is bool and len(args) == 1:
            return self.truth(args[0])
        if function in _PURE:
            return _evaluated(
                function, *map(self.plain, args), **{k: self.plain(x) for k, x in kwargs.items()}
            )
        if args and isinstance(args[0], nn.Layer) and function is _in_class(_paddle_base(args[0]), "forward"):
            return _followed(self._paddle_layer, *args, **kwargs)
        builtin = self._builtins().get(function)
        if builtin is None:
            raise NotPlain(f"it calls {getattr(function, '__name__', function)}")
        return _followed(builtin, *args, **kwargs)

    def _builtins(self) -> dict[object, Callable[..., Any]]:
        members = self.members
        return {
            len: lambda x: x.shape[0] if isinstance(x, Traced) else len(members(x)),
            tuple: lambda x=(): tuple(members(x)),
            list: lambda x=(): members(x),
            dict: lambda **entries: entries,
            range: lambda *bounds: list(range(*map(self.plain, bounds))[:_MOST_OPERATIONS]),
            zip: lambda *each, strict=False: list(zip(*map(members, each), strict=False)),
            enumerate: lambda x: list(enumerate(members(x))),
            reversed: lambda x: members(x)[::-1],
            map: lambda function, x: [self.interpret(function, [member], {}) for member in members(x)],
            any: lambda x: any(map(self.truth, members(x))),
            all: lambda x: all(map(self.truth, members(x))),
            getattr: self._getattr,
            hasattr: lambda owner, name: self._getattr(owner, name, MISSING, True) is not MISSING,
            isinstance: self._isinstance,
            type: lambda x: tuple if type(x) is tuple else self._isinstance(x, None),
            dict.get: lambda entries, key, default=None: self._lookup(entries, key, default),
            dict.__getitem__: self._lookup,
            paddle.in_dynamic_mode: self._in_dynamic_mode,
        }

    def _getattr(self, owner: object, name: str, default: object = MISSING, catches: bool = False) -> object:
        if isinstance(owner, Traced):
            raise NotPlain(f"it asks a tensor for {name}")
        try:
            return self.attribute(owner, self.plain(name))
        except Raised as raised:
            if (default is MISSING and not catches) or not issubclass(raised.type, AttributeError):
                raise
            return default

    def _isinstance(self, x: Any, classes: Any) -> bool:
        if isinstance(x, Argument) and x.value is Tensor:
            self.conditions[x.name] = Tensor
            x = traced([], f.INPUT, self.dtype)
        x, classes = self._used(x), self.plain(classes)
        candidates = {Traced: [Tensor], Length: [int], Pair: [tuple, list]}.get(type(x))
        if isinstance(x, Cache) and set(paddle.utils.flatten([classes])) <= {tuple, list}:
            return False
        is_opaque = classes is None or isinstance(x, Cache | Keywords | Weight | Bound | Listed)
        answers = (
            set()
            if is_opaque
            else {issubclass(cls, classes) for cls in candidates or [self.guards.type_of(x)]}
        )
        if len(answers) != 1:
            raise NotPlain("it branches on the class of an argument")
        return answers.pop()

    def _in_dynamic_mode(self) -> bool:
        self.reads_mode = True
        return True

    def _call_layer(self, layer: nn.Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_apart(layer):
            self.operations += 1
            return self.call_apart(layer, args, kwargs)
        self.guards.skip(layer)
        return self.forward(layer, args, kwargs)

    def forward(self, layer: nn.Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.interpret(self._of_class(layer, "forward"), args, kwargs)

    def _paddle_layer(self, layer: nn.Layer, x: Traced) -> Traced:
        """Paddle's own forward."""
        cls, setting = _paddle_base(layer), partial(self._of_instance, layer)
        for name, value in vars(layer).items():
            if name not in OF_EVERY_LAYER and isinstance(value, PLAIN):
                setting(name)
        if cls is nn.Sequential:
            for part in self.members(layer):
                x = self._call_layer(part, [x], {})
            return x
        if cls is nn.Dropout:
            self.reads_training = True
            return self.operate("dropout", [x, setting("p")], {"training": self.training})
        if cls is nn.Softmax:
            return self.operate("softmax", [x, setting("_axis")], {})
        if cls is nn.LayerNorm:
            return self.operate("layer_norm", [x, *map(setting, ("_normalized_shape", "weight", "bias"))], {})
        if cls is not nn.Identity and cls not in _PADDLE_LAYERS:
            raise NotPlain(f"it calls a {cls.__name__}")
        return x if cls is nn.Identity else self.operate(_PADDLE_LAYERS[cls], [x], {})


def _settings(x: object) -> str:
    """To tell whether the code takes the same steps in every dtype. A mask's lowest value may differ."""
    if isinstance(x, list | tuple | dict):
        return f"({', '.join(map(_settings, x.values() if isinstance(x, dict) else x))})"
    is_dtype = isinstance(x, paddle.dtype) or (isinstance(x, str) and "float" in x)
    return (
        ""
        if is_dtype or (isinstance(x, float) and x <= HIDDEN)
        else str(x.formula if isinstance(x, Traced) else x)
    )


def _paddle_base(layer: nn.Layer) -> type:
    return next(cls for cls in type(layer).__mro__ if package_of(cls) == "paddle")


def _in_class(cls: type, name: str) -> object:
    return inspect.getattr_static(cls, name, MISSING)


def _evaluated(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Raised(error) from error


def _followed(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise NotPlain("it makes a call in a way that is not followed") from None
    return function(*args, **kwargs)
