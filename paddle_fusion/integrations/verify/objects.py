"""Tracing rules for objects: reading their attributes, and calling functions and sublayers."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodDescriptorType, ModuleType, SimpleNamespace, WrapperDescriptorType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_fusion.core.entries import MISSING
from paddle_fusion.core.origins import is_original, is_stock, package_of
from paddle_fusion.core.stock_layers import (
    GELU,
    Dropout,
    Identity,
    LayerList,
    LayerNorm,
    ReLU,
    Sequential,
    Sigmoid,
    Silu,
    Softmax,
    Swish,
    Tanh,
)
from paddle_fusion.core.tensors import TENSOR_TYPES
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.guards import (
    OF_EVERY_LAYER,
    PLAIN,
    is_matrix,
    own_weight,
    require_paddle_layer,
)
from paddle_fusion.integrations.verify.operations import OPERATIONS, sliced
from paddle_fusion.integrations.verify.source import LIBRARIES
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
from paddle_fusion.integrations.verify.values import (
    Bound,
    LayerIndex,
    Listed,
    T,
    Values,
    defined_in,
    evaluated,
)
from paddle_fusion.native.framework import from_numpy
from paddle_fusion.ops.norm import rms_norm

_USUAL_LOOKUP = (object, dict, list, tuple, SimpleNamespace)
_FINFO = type(paddle.finfo(paddle.float32))
_PURE = (abs, bool, float, int, max, min, pow, round, str, sum, np.sqrt, math.prod)
_PURE += (math.sqrt, math.pow, math.log, math.exp, math.ceil, math.floor)  # type: ignore[assignment]
_MAY_REALLY_BE: dict[type, type] = {Pair: list, list: type(from_numpy(np.zeros(1)).shape)}
_PADDLE_LAYERS = {Silu: "silu", Swish: "silu", GELU: "gelu", ReLU: "relu"}
_PADDLE_LAYERS |= {Sigmoid: "sigmoid", Tanh: "tanh"}


@dataclass
class Super:
    cls: type
    owner: Any


@dataclass
class Weight:
    """A matrix, of which only these may be read."""

    dtype: paddle.dtype
    shape: list[int]


@cache
def _operation_names() -> dict[object, str]:
    modules = paddle, paddle.tensor, nn.functional, paddle.incubate.nn.functional
    found = [(getattr(x, name, None), name) for x in modules for name in OPERATIONS if name != "rms_norm"]
    names = {x: name for x, name in found if inspect.isroutine(x) and is_stock(x, name)}
    return names | {rms_norm: "rms_norm"}


class Objects(Values):
    interpret: Callable[[Any, list[Any], dict[str, Any]], Any]  # calls any function

    def is_apart(self, layer: nn.Layer) -> bool:
        """Whether the sublayer is not followed, since a form still calls it or has its own account of it."""
        raise NotImplementedError

    def is_called(self, layer: nn.Layer) -> bool:
        """Whether it is a projection or rotary tables, which probes replace with stand-ins."""
        raise NotImplementedError

    def call_apart(self, layer: nn.Layer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def update_cache(self, cache: Cache, *args: object, **kwargs: object) -> object:
        raise NotImplementedError

    def gather(self, table: Traced, ids: Argument) -> Traced:
        raise NotImplementedError

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Cache):  # it takes a pair, so calls with a cache object stay its own
            raise Raised(TypeError)
        if isinstance(owner, Traced):
            self.operations += 1
            if isinstance(key, Argument):
                return self.gather(owner, key)
            if (result := sliced(owner, index := self._symbolic(key))) is not owner:
                self.note_step("index", [owner, index], result)
            return result
        if isinstance(owner, list | tuple | LayerList | Sequential | Updated):
            found = evaluated(operator.getitem, self.members(owner), self.plain(key))
            is_list = isinstance(found, list) and isinstance(key, slice)
            return tuple(found) if is_list and isinstance(owner, tuple) else found
        if isinstance(self._used(owner), PLAIN):
            return evaluated(operator.getitem, self._used(owner), self.plain(key))
        return self.interpret(self._of_class(owner, "__getitem__"), [key], {})

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Traced):
            return self._of_tensor(owner, name)
        if isinstance(owner, Cache) and name == "update":
            return Listed(partial(self.update_cache, owner))
        if isinstance(owner, (Weight, _FINFO)) and not name.startswith("_") and hasattr(owner, name):
            self.reads_dtype = True
            return getattr(owner, name)
        if isinstance(owner, Super):
            self.guards.guard_super(cls := self.guards.type_of(owner.owner), name)
            mro = cls.__mro__
            rest = (self.guards.in_class(x, name) for x in mro[mro.index(owner.cls) + 1 :] if name in vars(x))
            return self._bound(next(rest, MISSING), owner.owner)
        if isinstance(owner, ModuleType | type):
            value = self.guards.in_namespace(owner, name)
            if value is MISSING:  # a metaclass or a module's `__getattr__` may still have it
                raise NotPlain(f"it reads {name}, which {owner.__name__} does not define")
            if isinstance(owner, ModuleType) or isinstance(value, FunctionType | MethodDescriptorType):
                return self._found(value)
            return self._bound(value, owner)  # which refuses a property of the class
        if isinstance(owner, list) and name == "append" and self._is_own(owner):
            return Listed(owner.append)
        if isinstance(owner, Keywords) and name in ("get", "pop"):
            return Listed(partial(self._keyword, owner, name == "pop"))
        if isinstance(
            owner,
            Cache | Length | Argument | LayerIndex | Weight | Keywords | Bound | Listed | Unknown | Lazy,
        ):
            raise NotPlain(f"it reads {name} of an argument or a weight")
        if isinstance(owner, nn.Layer) and self.is_called(owner):
            if name != "weight" or not is_matrix(own_weight(owner, name)):
                raise NotPlain(f"it reads {name} of a projection")
            return Weight(self.dtype, list(self.guards.shape(owner, name)))
        if isinstance(owner, nn.Layer) and name == "training" and not self.is_apart(owner):
            self.guards.skip(owner)
            self.reads_training = True
            return self.training
        if isinstance(owner, nn.Layer) and name == "layer_idx" and name in vars(owner):
            self.guards.has(owner, name)
            return LayerIndex(owner)
        return self._of_instance(owner, name)

    def _keyword(self, keywords: Keywords, pops: bool, name: str, default: object = None) -> object:
        value = self._lookup(keywords, name, default)
        keywords.pop(name, None) if pops else None
        return value

    def _of_tensor(self, x: Traced, name: str) -> object:
        self.reads_dtype |= name == "dtype"
        facts = {
            "shape": x.shape_as_read,
            "ndim": len(x.shape),
            "dtype": x.dtype,
            "stop_gradient": Unknown(),
            "size": Listed(lambda axis=slice(None): x.shape_as_read[self.plain(axis)]),
            "dim": Listed(lambda: len(x.shape)),
        }
        if name not in (*facts, "mT", *OPERATIONS) or not self.guards.require_tensor_member(name):
            raise NotPlain(f"it uses Tensor.{name}")
        if name == "mT":
            return self.operate("swapaxes", [x, -1, -2], {})
        if name in facts:
            return facts[name]
        return Listed(lambda *args, **kwargs: self.operate(name, [x, *args], kwargs))

    def _of_instance(self, owner: Any, name: str) -> object:
        """As Python finds an attribute."""
        if isinstance(owner, PLAIN):
            raise (
                Raised(AttributeError)
                if owner is None
                else NotPlain(f"it uses {type(owner).__name__}.{name}")
            )
        real = _MAY_REALLY_BE.get(type(owner))  # an attribute that this lacks too is just missing
        if hasattr(real, name) if real else _is_stand_in(owner):
            raise NotPlain(f"it reads {name} of an argument, a shape or a local function")
        cls = self.guards.type_of(owner)
        lookup = self.guards.in_class(cls, "__getattribute__")
        if getattr(lookup, "__objclass__", None) not in _USUAL_LOOKUP and package_of(lookup) not in LIBRARIES:
            raise NotPlain(f"{cls.__name__} has a __getattribute__ of its own")
        if isinstance(owner, nn.Layer) and not is_original(
            self.guards.in_class(cls, "__getattr__"), "__getattr__"
        ):
            raise NotPlain(f"{cls.__name__} has a __getattr__ of its own")  # which finds its sublayers
        if isinstance(lookup, FunctionType):  # the libraries' configs have aliases
            name = self.guards.unaliased(owner, name)
        if name.startswith("__") or (isinstance(owner, nn.Layer) and name in OF_EVERY_LAYER):
            raise NotPlain(f"it reads {name}")
        in_class = self.guards.in_class(cls, name)
        if type(in_class) is property:
            return self.interpret(self.guards.fixed(in_class, "fget"), [owner], {})
        if name in getattr(cls, "_fields", ()) and isinstance(owner, tuple):
            return self._found(self.guards.fixed(owner, cls._fields.index(name)))  # type: ignore[attr-defined]
        if inspect.isdatadescriptor(in_class) and not inspect.ismemberdescriptor(in_class):
            raise NotPlain(f"it reads {name} through a {type(in_class).__name__}")
        if isinstance(owner, nn.Layer) and is_matrix(own_weight(owner, name)):
            return Weight(self.dtype, list(self.guards.shape(owner, name)))
        if (value := self.guards.in_instance(owner, name)) is not MISSING:
            return self._found(value, name)
        if in_class is not MISSING:
            return self._bound(in_class, owner)
        fallback = self.guards.in_class(cls, "__getattr__")
        if fallback is MISSING or isinstance(owner, nn.Layer):
            raise Raised(AttributeError)
        return self.interpret(Bound(fallback, owner), [name], {})

    def _of_class(self, owner: object, name: str) -> object:
        return self._bound(self.guards.in_class(self.guards.type_of(owner), name), owner)

    def _bound(self, value: object, owner: object) -> object:
        if type(value) is staticmethod:
            return self.guards.fixed(value, "__func__")
        if isinstance(value, FunctionType | MethodDescriptorType | WrapperDescriptorType):
            return Bound(value, owner)
        if value is MISSING or hasattr(type(value), "__get__"):
            raise NotPlain(f"it uses a {type(owner).__name__} in a way that cannot be traced")
        return self._found(value)

    def require_neutral(self, manager: object, args: list[Any], kwargs: dict[str, Any]) -> None:
        if not _is_paddles(manager, paddle.amp, "auto_cast") or self.plain([*args, *kwargs.values()]) != [
            False
        ]:
            raise NotPlain(f"it runs under {getattr(manager, '__name__', 'a context manager')}")

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Of anything but a Python function that can be read."""
        if isinstance(function, Listed):
            return _followed(function.function, *args, **kwargs)
        if isinstance(function, nn.Layer):
            return self._call_layer(function, args, kwargs)
        if type(function) is partial:
            inner, given, named = (self.guards.attribute(function, x) for x in ("func", "args", "keywords"))
            self.check_defaults(defaults := self.entries(named), kwargs)
            return self.interpret(inner, [*self.members(given), *args], defaults | kwargs)
        if not (inspect.isroutine(function) or isinstance(function, type | np.ufunc)):
            raise Raised(TypeError) if function is None else NotPlain(f"it calls a {type(function).__name__}")
        if (
            _is_paddles(function, nn.functional, "embedding")
            and len(args) == 2
            and isinstance(args[0], Argument)
        ):
            if kwargs:
                raise NotPlain(f"it calls embedding with {', '.join(kwargs)}")
            self.guards.require_stock(function, "embedding")
            return self.gather(args[1], args[0])
        if name := _operation_names().get(function):
            self.guards.require_stock(function, name)
            return self.operate(name, args, kwargs)
        if function is bool and len(args) == 1:
            return self.truth(args[0])
        if _is_paddles(function, paddle, "finfo"):
            return evaluated(function, *self._symbolic(args))
        if function in _PURE:
            if function in (sum, max, min, math.prod):
                args = [self.members(x) if isinstance(x, Lazy | range) else x for x in args]
            return evaluated(
                function, *map(self.plain, args), **{k: self.plain(x) for k, x in kwargs.items()}
            )
        if (
            args
            and isinstance(args[0], nn.Layer)
            and function is defined_in(_paddle_base(args[0]), "forward")
        ):
            return _followed(self._paddle_layer, *args, **kwargs)
        builtin = self._builtins().get(function)
        if builtin is None:
            raise NotPlain(f"it calls {getattr(function, '__name__', function)}")
        return _followed(builtin, *args, **kwargs)

    def _builtins(self) -> dict[object, Callable[..., Any]]:
        members, iterate = self.members, self.iterate
        return {
            len: lambda x: x.shape_as_read[0] if isinstance(x, Traced) else len(members(x)),
            tuple: lambda x=(): tuple(members(x)),
            list: lambda x=(): members(x),
            dict: lambda **entries: (
                Keywords(entries) if any(map(may_be_absent, entries.values())) else entries
            ),
            range: lambda *bounds: range(*map(self.plain, bounds)),
            zip: lambda *each, strict=False: Lazy(zip(*map(iterate, each), strict=False)),
            enumerate: lambda x: Lazy(enumerate(iterate(x))),
            reversed: lambda x: Lazy(reversed(self.live_members(x))),
            map: lambda function, x: Lazy(self.interpret(function, [y], {}) for y in iterate(x)),
            any: lambda x: any(map(self.truth, iterate(x))),
            all: lambda x: all(map(self.truth, iterate(x))),
            getattr: self._getattr,
            hasattr: lambda owner, name: self._getattr(owner, name, MISSING, True) is not MISSING,
            isinstance: self._isinstance,
            type: lambda x: {tuple: tuple, Traced: TensorClass()}.get(type(x)) or self._isinstance(x, None),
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
        is_opaque = classes is None or (_is_stand_in(x) and not candidates)
        is_opaque |= type(x) is list and any(  # a shape is traced as a list
            cls is not list and list in getattr(cls, "__mro__", ()) for cls in paddle.utils.flatten([classes])
        )
        is_opaque |= isinstance(x, nn.Layer) and self.is_called(x)
        is_opaque |= isinstance(x, Traced) and _tells_tensors_apart(paddle.utils.flatten([classes]))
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
        require_paddle_layer(self.guards, cls)
        for name, value in vars(layer).items():
            if name not in OF_EVERY_LAYER and isinstance(value, PLAIN):
                setting(name)
        if cls is Sequential:
            for part in self.entries(self.guards.in_instance(layer, "_sub_layers")).values():
                x = self._call_layer(part, [x], {})
            return x
        if cls is Dropout:
            self.guards.skip(layer)  # which also ties its mode to the traced layer's
            self.reads_training = True
            return self.operate("dropout", [x, setting("p"), None, self.training, setting("mode")], {})
        if cls is Softmax:
            return self.operate("softmax", [x, setting("_axis")], {})
        if cls is LayerNorm:
            return self.operate("layer_norm", [x, *map(setting, ("_normalized_shape", "weight", "bias"))], {})
        if cls is not Identity and cls not in _PADDLE_LAYERS:
            raise NotPlain(f"it calls a {cls.__name__}")
        options = {"inplace": True} if vars(layer).get("_inplace") else {}
        return x if cls is Identity else self.operate(_PADDLE_LAYERS[cls], [x], options)


def _is_stand_in(x: object) -> bool:
    """Whether it is one of the tracer's own objects, whose class and attributes are not the real value's."""
    return type(x).__module__.startswith(f"{__package__}.")


def _is_paddles(function: object, module: ModuleType, name: str) -> bool:
    return function is getattr(module, name) and is_original(function, name)


def _tells_tensors_apart(classes: list[type]) -> bool:
    """A traced tensor may be a parameter, or a value of a static graph."""
    return Tensor not in classes and any(isinstance(x, type) and issubclass(x, TENSOR_TYPES) for x in classes)


def _paddle_base(layer: nn.Layer) -> type:
    return next(cls for cls in type(layer).__mro__ if package_of(cls) == "paddle")


def _followed(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    try:
        return function(*args, **kwargs)
    except TypeError:  # the tracer's functions take only the usual arguments
        raise NotPlain("it makes a call in a way that cannot be traced") from None
