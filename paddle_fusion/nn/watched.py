"""A parameter with a packed copy, which follows every write to it.

One that the copy replaces gives its memory up, and gets its values back whenever it is used.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fusion.core import checks
from paddle_fusion.ops.weight import PackedWeight, as_panels, pack, unpack

LOCK = threading.RLock()
_METADATA = {"__class__", "__dict__", "packed", "name", "shape", "ndim", "dim", "size", "numel", "dtype"}
_METADATA |= {"element_size", "place", "is_dense", "is_dist", "is_distributed", "_is_initialized"}
_METADATA |= {"stop_gradient", "trainable", "grad", "clear_grad", "clear_gradient", "_grad_ivar", "need_clip"}
_METADATA |= {"optimize_attr", "regularizer", "color", "inplace_version", "_inplace_version", "set_value"}
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul")
_COMPARED_WHOLE, _SAMPLES = 2**16, 1021  # elements


class PackedCopy:
    """A [K, N] weight as `weight_dtype`, in the kernel's form. A `gated` one is two parts, [gate | up]."""

    rank = 2

    def __init__(
        self, weight: Tensor, weight_dtype: str, compute_dtype: str | None, gated: bool = False
    ) -> None:
        checks.tensor("weight", weight, ranks=(self.rank,))
        self.weight_dtype, self.compute_dtype, self.gated = weight_dtype, compute_dtype, gated
        self.replaces_source = True  # else the parameter keeps its own values, as a tied embedding must
        self.transposed = False  # the parameter is [N, K]
        self.refuses_training = False  # though the parameter is frozen
        self.missed_gradient = False  # a call would have given the parameter one
        self.touched = False  # a method of the parameter has run, which may have written
        self.stamp: Any = None  # of the parameter's values when they last agreed with the copy
        self.store(weight.detach())

    def store(self, weight: Tensor, name: str = "weight") -> None:
        half = weight.shape[1] // 2
        pieces = (weight[:, :half], weight[:, half:]) if self.gated else (weight,)
        for_unit = self.compute_dtype is not None
        self.parts = tuple([pack(piece, self.weight_dtype, name, for_unit=for_unit) for piece in pieces])
        self._panels: tuple[PackedWeight, ...] = ()

    def exported_parts(self) -> tuple[PackedWeight, ...]:
        """The parts for a static graph: the same tensors each time, since saving matches them by name."""
        self._panels = self._panels or tuple([as_panels(part) for part in self.parts])
        return self._panels

    def unpacked(self) -> Tensor:
        """A new float32 [K, N] tensor of the values that the kernel computes with."""
        pieces = [unpack(part) for part in self.parts]
        return paddle.concat(pieces, axis=1) if self.gated else pieces[0]


class WatchedParameter(EagerParamBase):
    """What `watch` turns a parameter into."""

    packed: PackedCopy

    def __getattribute__(self, name: str) -> Any:
        if name not in _METADATA:
            fill(self)
            self.packed.touched = True
        value = super().__getattribute__(name)
        return _held_by(value, self) if name == "data" else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.set_value(value)
        else:
            super().__setattr__(name, value)

    @property
    def place(self) -> Any:
        return super().place if self._is_initialized() else self.packed.parts[0].data.place

    def numel(self) -> Tensor:
        return paddle.full([], self.size, "int64")

    def set_value(self, value: Tensor | np.ndarray) -> None:
        packed = self.packed
        if not packed.replaces_source:
            return super().set_value(value)
        weight = (value.detach() if isinstance(value, Tensor) else paddle.to_tensor(value)).to(self.place)
        checks.tensor("value", weight, ranks=(2,))
        checks.shape("value", weight, self.shape, "the shape of the weight")
        with LOCK:
            packed.store(weight, "value")
            if self._is_initialized():
                paddle.assign(packed.unpacked().astype(self.dtype), values_of(self))
                _agree(self)

    def _grad_ivar(self) -> Tensor | None:
        """An optimiser asks for this just before it steps."""
        gradient = super()._grad_ivar()
        if gradient is not None:
            fill(self)
            self.packed.touched = True
        elif self.packed.missed_gradient and not self.stop_gradient:
            raise untrainable(self.packed)
        return gradient

    if "__reduce_ex__" not in vars(Tensor):

        def __reduce_ex__(self, protocol: Any) -> Any:
            """Paddle 3.0's `save` writes a tensor so, but knows it only by its exact class."""
            return tuple, ((self.name, self.numpy()),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = EagerParamBase(list(self.shape), self.dtype, trainable=self.trainable)
        if self._is_initialized():
            values_of(self).clone()._share_underline_tensor_to(twin)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        watch(twin, twin.packed)
        twin.packed.touched = True
        return twin


def _held_by(view: Any, parameter: WatchedParameter) -> Any:
    """While a view lives, so does the parameter's memory, and writes through the view are seen."""
    if isinstance(view, Tensor) and view is not parameter:
        view._viewed_parameter = parameter
    return view


def _filling(name: str, makes_view: bool = False) -> Callable[..., Any]:
    """Python finds operators on the class, without `__getattribute__`."""

    def method(self: WatchedParameter, *args: Any, **kwargs: Any) -> Any:
        for x in (self, *args):
            if isinstance(x, WatchedParameter):
                fill(x)
                x.packed.touched = True
        result = getattr(EagerParamBase, name)(self, *args, **kwargs)
        return _held_by(result, self) if makes_view else result

    return method


for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "setitem", *_OPERATORS):
    setattr(WatchedParameter, f"__{_name}__", _filling(f"__{_name}__"))
for _name in _OPERATORS:
    setattr(WatchedParameter, f"__r{_name}__", _filling(f"__r{_name}__"))
for _name in ("detach", "__getitem__"):
    setattr(WatchedParameter, _name, _filling(_name, makes_view=True))


def untrainable(packed: PackedCopy) -> ValueError:
    return ValueError(
        f"weight_dtype is {packed.weight_dtype!r}, and a packed weight cannot be trained; expected "
        "weight_dtype=None to train it, stop_gradient=True on it to train other layers, "
        "or eval() for inference"
    )


def watch(parameter: Tensor, packed: PackedCopy) -> None:
    """`packed` was made from the parameter's present values."""
    vars(parameter)["packed"] = packed
    object.__setattr__(parameter, "__class__", WatchedParameter)
    if parameter._is_initialized():
        _agree(parameter)


def unwatch(parameter: Tensor) -> None:
    if isinstance(parameter, WatchedParameter):
        fill(parameter)
        object.__setattr__(parameter, "__class__", EagerParamBase)
        del parameter.packed


def values_of(x: Tensor) -> Tensor:
    """A plain tensor on x's memory. Making it does not count as a use of a watched parameter."""
    alias = Tensor()
    alias.get_tensor()._share_data_with(Tensor.get_tensor(x))
    return alias


def fill(parameter: WatchedParameter) -> None:
    with LOCK:
        if not parameter._is_initialized():
            with paddle.base.dygraph.guard(parameter.place):  # a graph may be under construction
                values = parameter.packed.unpacked().astype(parameter.dtype)
                values._share_underline_tensor_to(parameter)
                _agree(parameter)


def cast(parameter: WatchedParameter, dtype: str) -> None:
    """The copy stays as it is."""
    follow_writes(parameter)
    parameter.packed.unpacked().astype(dtype)._share_underline_tensor_to(parameter)
    _agree(parameter)


def release(parameter: WatchedParameter) -> None:
    """Lets go of the memory, which stays with any view or recorded graph that shares it."""
    empty = values_of(parameter)
    empty._share_underline_tensor_to(parameter)
    empty.get_tensor()._clear()
    parameter.packed.stamp = None


def round_to_copy(parameter: WatchedParameter) -> None:
    """Gives the parameter the values that the kernel computes with."""
    if parameter._is_initialized():
        release(parameter)
        fill(parameter)


def follow_writes(parameter: WatchedParameter) -> None:
    """Remakes the copy if the parameter may have changed."""
    packed = parameter.packed
    with LOCK:
        if not parameter._is_initialized() or not (packed.touched or _stamp(parameter) != packed.stamp):
            return
        values = values_of(parameter)
        # Rounding what is already rounded could move int8's scales.
        if not (packed.replaces_source and _same(values, packed.unpacked().astype(values.dtype))):
            packed.store(values.t() if packed.transposed else values)
        _agree(parameter)


def _agree(parameter: WatchedParameter) -> None:
    parameter.packed.touched, parameter.packed.stamp = False, _stamp(parameter)


def _stamp(parameter: WatchedParameter) -> tuple[int, bytes]:
    """Paddle counts in-place operations but not `assign` from NumPy, so values are compared as well."""
    values = values_of(parameter).flatten()
    stride = 1 if len(values) <= _COMPARED_WHOLE else len(values) // _SAMPLES | 1
    return parameter.inplace_version, values[::stride].contiguous().numpy().tobytes()


def _same(x: Tensor, y: Tensor) -> bool:
    return np.array_equal(x.numpy(), y.numpy())  # Paddle's == allows a difference of 1e-8
