"""Methods replaced on one instance. All that undoing them takes is kept in the instance itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

Arguments = dict[str, Any]


class Override:
    """Stands in for `owner`'s method `name`, and calls `function(owner, original method, ...)`.

    Unlike a closure it follows its owner through `copy.deepcopy`, and it has the original signature.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self.owner = owner
        self.function = function
        self.shadowed = name in vars(owner)
        self.__wrapped__ = getattr(owner, name)
        self.__name__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner, self.__wrapped__, *args, **kwargs)


def override_of(owner: Any, name: str = "forward") -> Override | None:
    method = vars(owner).get(name)
    return method if isinstance(method, Override) else None


def install(owner: Any, name: str, function: Callable[..., Any]) -> None:
    if present := override_of(owner, name):
        _remove(present)
    vars(owner)[name] = Override(owner, name, function)


def remove_all(owner: Any) -> None:
    for method in list(vars(owner).values()):
        if isinstance(method, Override) and method.owner is owner:
            _remove(method)


def _remove(method: Override) -> None:
    if method.shadowed:
        vars(method.owner)[method.__name__] = method.__wrapped__
    else:
        del vars(method.owner)[method.__name__]


@cache
def _parameter_names(layer_type: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(layer_type.forward).parameters)[1:]


def named(layer: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """The arguments given to `layer.forward`, by name and in the order of its signature."""
    names = _parameter_names(layer.__class__)
    return dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in names if name in kwargs}


def unhooked(layer: Any) -> Any:
    """The function that `layer` is patched with, if calling the layer does nothing besides."""
    override = override_of(layer)
    hooked = layer._forward_pre_hooks or layer._forward_post_hooks
    return None if override is None or hooked else override.function
