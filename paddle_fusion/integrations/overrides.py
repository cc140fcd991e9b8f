"""Methods and values replaced on one instance. All that undoing them takes is kept in the instance itself."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import paddle

from paddle_fusion.nn.packed import InstanceMethod

T = TypeVar("T")
_BEFORE = "_before_patch"


class Override(InstanceMethod):
    """Takes the place of `owner`'s method `name`, and calls `function(owner, original method, ...)`."""

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self.owner = owner
        self.function = function
        self.shadowed = name in vars(owner)
        self.__wrapped__ = getattr(owner, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        if not paddle.in_dynamic_mode():  # `to_static` rewrites the model's own code, and not ours
            original = paddle.jit.dy2static.Call(original)
        return self.function(self.owner, original, *args, **kwargs)


def install(owner: Any, name: str, function: Callable[..., Any]) -> None:
    vars(owner)[name] = Override(owner, name, function)


def installed(owner: Any, name: str, kind: type[T]) -> T | None:
    """The function that overrides `owner`'s method, if it is of this kind."""
    function = getattr(vars(owner).get(name), "function", None)
    return function if isinstance(function, kind) else None


def assign(owner: Any, name: str, value: Any) -> None:
    vars(owner)[_BEFORE] = {name: vars(owner)[name], **vars(owner).get(_BEFORE, {})}
    vars(owner)[name] = value


def remove_all(owner: Any) -> None:
    vars(owner).update(vars(owner).pop(_BEFORE, {}))
    for name, method in list(vars(owner).items()):
        if isinstance(method, Override) and method.owner is owner:
            del vars(owner)[name]
            if method.shadowed:
                vars(owner)[name] = method.__wrapped__


def shallow_copy(x: T, cls: type | None = None) -> T:
    """A new object with x's attributes. Its dicts and lists, such as a layer's sublayers, are its own."""
    cls = cls or type(x)
    other = cls.__new__(cls)  # type: ignore[call-overload]
    vars(other).update({k: copy.copy(v) if isinstance(v, dict | list) else v for k, v in vars(x).items()})
    return other


def with_replaced(root: T, replacements: Mapping[str, Any]) -> T:
    """A shallow copy of `root` with other sublayers at these paths, and copies of the layers above them."""
    other: Any = shallow_copy(root)
    inner: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, layer in replacements.items():
        name, _, rest = path.partition(".")
        if rest:
            inner[name][rest] = layer
        else:
            other._sub_layers[name] = layer
    for name, own in inner.items():
        other._sub_layers[name] = with_replaced(other._sub_layers[name], own)
    return other


def with_forward(layer: T, forward: Callable[..., Any]) -> T:
    """A shallow copy of `layer` that runs `forward`, and no hook."""
    other = shallow_copy(layer)
    vars(other).update(forward=forward, _forward_pre_hooks=OrderedDict(), _forward_post_hooks=OrderedDict())
    return other
