"""Overrides methods and attributes on one instance, which itself stores what is needed to undo that."""

from __future__ import annotations

import dis
import inspect
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType, FunctionType, MemberDescriptorType
from typing import TypeGuard, TypeVar

import paddle
from paddle.base.core import set_eval_frame
from paddle.nn import Layer

from paddle_fusion.core.origins import nested
from paddle_fusion.nn.instance_method import InstanceMethod, models_code
from paddle_fusion.nn.packed import UnpackedForward

T = TypeVar("T")
_BEFORE = "_before_patch"
# Where Paddle calls `forward`. With a hook or the profiler, that is in a nested function.
_LAYER_CALLS = [
    code for x in (Layer.__call__, Layer._dygraph_call_func) for code in nested(inspect.unwrap(x).__code__)
]


class Override(InstanceMethod):
    """Takes the place of `owner`'s method `name`, and calls `function(owner, original method, ...)`."""

    def __init__(self, owner: object, name: str, function: Callable[..., object]) -> None:
        self.owner = owner
        self.function = function
        self.name, self.shadowed = name, vars(owner).get(name)
        self._first = self._of_class()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_first": None}  # pickle cannot name every function

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._first = self._of_class()

    def _of_class(self) -> FunctionType:
        return inspect.getattr_static(type(self.owner), self.name)

    @property
    def __wrapped__(self) -> Callable[..., object]:  # type: ignore[override]
        """The class's method is looked up at each call, since it may have been replaced."""
        return self.shadowed or self._of_class().__get__(self.owner, type(self.owner))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        frame = sys._getframe(1)
        layer = frame.f_locals["self"] if frame.f_code in _LAYER_CALLS else None
        if layer is not self.owner:
            if layer is not None and vars(layer).get("forward") is self and _source(layer) is self.owner:
                return type(layer).forward(layer, *args, **kwargs)
            if self._is_ambiguous(frame):
                raise RuntimeError(
                    f"{type(self.owner).__name__}.{self.name} has changed since `patch`, so a saved "
                    f"`{self.name}` may mean the old code or the new. Change the class before `patch`."
                )
        return self.run(*args, **kwargs)

    def run(self, /, *args: object, **kwargs: object) -> object:
        tracer = set_eval_frame(None)  # `to_static` would trace what the fused code calls
        try:
            return self.function(self.owner, Original(self), *args, **kwargs)
        finally:
            set_eval_frame(tracer)

    def _is_ambiguous(self, caller: FrameType) -> bool:
        """A bound method keeps the code that its class had when it was read. We cannot tell when that was,
        unless the caller has just read it, as in `layer.forward(x)`."""
        if self.shadowed or not paddle.in_dynamic_mode() or self._of_class() is self._first:
            return False
        if vars(self.owner).get(self.name) is not self or caller.f_code in _LAYER_CALLS:
            return True
        return not (_reads(caller, self.name) or self._is_handed_down(caller.f_back))

    def _is_handed_down(self, frame: FrameType | None) -> bool:
        """Whether the owner's running method passes it to a helper, as decoders do with their mask method."""
        if frame is None or self.name == "forward":
            return False
        return frame.f_locals.get("self") is self.owner and self.name in frame.f_code.co_names


def _reads(frame: FrameType, attribute: str) -> bool:
    """Whether the line that the frame is running names the attribute."""
    line = [range(start, end) for start, end, number in frame.f_code.co_lines() if number == frame.f_lineno]
    named = [
        x for x in dis.get_instructions(frame.f_code) if x.opcode in dis.hasname and x.argval == attribute
    ]
    return any(x.offset in offsets for x in named for offsets in line)


def _source(x: object) -> object:
    """Whose overrides `x` has: its own, or those of an object whose `__dict__` it copied.

    A wrapper may also borrow one, as in `self.forward = self.model.forward`, which stays the model's.
    """
    reduce = vars(x).get("__reduce_ex__")
    return vars(reduce).get("owner", x) if isinstance(reduce, Override) else x


class Original:
    """The method that an `Override` stands in for."""

    def __init__(self, override: Override) -> None:
        self._override, self.__name__ = override, override.name

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return models_code(self._override.__wrapped__)(*args, **kwargs)


def _is_installed(method: object, name: str) -> TypeGuard[Override]:
    """A wrapper may have saved an override under a name of its own, such as `_old_forward`."""
    return isinstance(method, Override) and vars(method).get("name") == name


def is_ours(attributes: Mapping[str, object], name: str) -> bool:
    """Whether we put this method in an object's `__dict__`. A borrowed one runs its first owner."""
    method, reduce = attributes.get(name), attributes.get("__reduce_ex__")
    if isinstance(method, UnpackedForward):
        return name == "forward" and vars(method.layer) is attributes
    return _is_installed(method, name) and isinstance(reduce, Override) and method.owner is reduce.owner


def is_hooked(layer: Layer) -> bool:
    """Whether calling the layer may do more than its class's forward, or our form of it."""
    attributes = vars(layer)
    is_foreign = attributes.get("forward") is not None and not is_ours(attributes, "forward")
    return bool(is_foreign or attributes["_forward_pre_hooks"] or attributes["_forward_post_hooks"])


def install(owner: object, name: str, function: Callable[..., object]) -> None:
    vars(owner)[name] = Override(owner, name, function)
    vars(owner).setdefault("__reduce_ex__", Override(owner, "__reduce_ex__", _reduce))


def _reduce(
    owner: object, original: Callable[[int], tuple[object, ...]], protocol: int
) -> tuple[object, ...]:
    """`copy.copy` would hand a copy the overrides of `owner`, and so it would run `owner` and not itself."""
    create, arguments, *state = original(protocol)
    return _created, (create, arguments), *state


def _created(create: Callable[..., T], arguments: tuple[object, ...]) -> T:
    other = create(*arguments)
    vars(other)["__setstate__"] = partial(_set_state, other)
    return other


def _set_state(other: object, state: dict[str, object]) -> None:
    """A deep copy's overrides have been copied too, and are its own."""
    del vars(other)["__setstate__"]
    getattr(other, "__setstate__", vars(other).update)(state)
    source = _source(other)
    for name, method in list(vars(other).items()) if source is not other else ():
        if _is_installed(method, name) and vars(method).get("owner") is source:
            del vars(other)[name]
            if name != "forward":  # which was verified for the first layer alone
                vars(other)[name] = Override(other, name, method.function)


def installed(owner: object, name: str, kind: type[T]) -> T | None:
    """The function that overrides `owner`'s method, if it is of this kind."""
    function = getattr(vars(owner).get(name), "function", None)
    return function if isinstance(function, kind) and is_ours(vars(owner), name) else None


def assign(owner: object, name: str, value: object) -> None:
    vars(owner)[_BEFORE] = {name: vars(owner)[name], **vars(owner).get(_BEFORE, {})}
    vars(owner)[name] = value


def remove_all(owner: object) -> None:
    vars(owner).update(vars(owner).pop(_BEFORE, {}))
    source = _source(owner)
    for name, method in list(vars(owner).items()):
        if _is_installed(method, name) and (method.owner is owner or method.owner is source):
            del vars(owner)[name]
            if method.shadowed and method.owner is owner:
                vars(owner)[name] = method.shadowed


def shallow_copy(x: T) -> T:
    """A new object with x's attributes. Plain containers, such as a layer's sublayers, are copied."""
    other = object.__new__(type(x))
    vars(other).update(
        {k: v.copy() if type(v) in (dict, OrderedDict, list, set) else v for k, v in vars(x).items()}
    )
    slotted = (cls for cls in type(x).__mro__ if "__slots__" in vars(cls))
    for slot in (v for cls in slotted for v in vars(cls).values() if isinstance(v, MemberDescriptorType)):
        with suppress(AttributeError):  # it is not set
            slot.__set__(other, slot.__get__(x))
    return other


def with_replaced(root: Layer, replacements: Mapping[str, Layer]) -> Layer:
    """A shallow copy of `root` with other sublayers at these paths, and copies of the layers above them."""
    other = shallow_copy(root)
    inner: dict[str, dict[str, Layer]] = defaultdict(dict)
    for path, layer in replacements.items():
        name, _, rest = path.partition(".")
        if rest:
            inner[name][rest] = layer
        else:
            other._sub_layers[name] = layer
    for name, own in inner.items():
        other._sub_layers[name] = with_replaced(other._sub_layers[name], own)
    return other


def unhooked_copy(layer: T) -> T:
    """A shallow copy of `layer` that runs its class's forward, and no hook."""
    other = shallow_copy(layer)
    vars(other).pop("forward", None)
    vars(other).update(_forward_pre_hooks=OrderedDict(), _forward_post_hooks=OrderedDict())
    return other


def with_forward(layer: T, forward: Callable[..., object]) -> T:
    """A shallow copy of `layer` that runs `forward`, and no hook."""
    other = unhooked_copy(layer)
    vars(other)["forward"] = forward
    return other
