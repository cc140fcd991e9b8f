"""`FrozenWeight`: a packed weight. It is not a tensor, so Paddle can neither misread nor overwrite it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fusion.core import checks
from paddle_fusion.core.amp import amp_off
from paddle_fusion.core.dispatch import in_scope
from paddle_fusion.core.tensors import eagerly, to_device_of
from paddle_fusion.ops.linear import linear
from paddle_fusion.ops.weight import PackedWeight, as_panels, pack, row_major, unpack

Parts = tuple[PackedWeight, ...]  # of one matrix: the whole, or gate and up

_KEEP_VALUES = ("detach_", "requires_grad_")  # unlike the other methods that end in an underscore
_ADVICE = "read a copy with unpack(), write with set_value(), or call paddle_fusion.unpatch(model) first"


class FrozenWeight:
    """A weight in the kernels' layout, with the name, shape and dtype that checkpoints know it by.

    It is [in, out], or [out, in] if `transposed`, or a stack of experts [count, in, out]. A `gated` one is
    [gate | up]. With `keep_values` the unrounded values are kept too, for an embedding that shares them.
    """

    __slots__ = (
        *("name", "shape", "dtype", "stop_gradient", "weight_dtype", "compute_dtype", "gated", "transposed"),
        *("_matrices", "_exported", "_values", "_source", "_checksum", "_retired", "__weakref__"),
    )

    def __init__(
        self,
        weight: Tensor | FrozenWeight,
        weight_dtype: str,
        compute_dtype: str | None = None,
        *,
        gated: bool = False,
        transposed: bool = False,
        keep_values: bool = False,
    ) -> None:
        self.name: str = weight.name
        self.shape: list[int] = list(weight.shape)
        self.dtype: paddle.dtype = weight.dtype
        self.stop_gradient: bool = weight.stop_gradient
        self.weight_dtype, self.compute_dtype = weight_dtype, compute_dtype
        self.gated, self.transposed = gated, transposed
        values = weight.unpack() if isinstance(weight, FrozenWeight) else weight.detach()
        self._matrices = self._packed(values, "weight")
        self._values = values.clone() if keep_values else None
        self._exported: Parts = ()
        self._source: Callable[[], Tensor | None] | None = None  # the parameter that this replaced
        self._checksum, self._retired = b"", False

    @property
    def place(self) -> paddle.base.core.Place:
        return self._matrices[0][0].data.place

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def unpack(self) -> Tensor:
        """A new tensor of the values, as packing rounded them."""
        if self._values is not None:
            return self._values.clone()
        return self._rounded().astype(self.dtype)

    def numpy(self) -> np.ndarray:
        return self.unpack().numpy()

    def set_value(self, value: Tensor | np.ndarray | FrozenWeight) -> None:
        """Packs `value`, which rounds it to `weight_dtype`."""
        value = value.unpack() if isinstance(value, FrozenWeight) else value
        values = (value.detach() if isinstance(value, Tensor) else paddle.to_tensor(value)).to(self.place)
        checks.tensor("value", values)
        checks.shape("value", values, self.shape, "the shape of the weight")
        self._matrices = self._packed(values, "value")
        if self._values is not None:
            paddle.assign(values.astype(self.dtype), self._values)
        for old, new in zip(self._exported, map(as_panels, self._matrices[0]), strict=False):
            paddle.assign(new.data, old.data)  # a static graph holds these tensors
            if old.scales is not None:
                paddle.assign(new.scales, old.scales)

    def parts(self, index: int = 0) -> Parts:
        """What the kernels read, for the matrix of that index in a stack."""
        source = self._source and self._source()
        if self._retired or (source is not None and _checksum(source) != self._checksum):
            raise RuntimeError(
                f"the parameter {self.name} was written to or restored apart from its packed copy; "
                "expected writes by layer.weight.set_value(), and unpatch on the whole model"
            )
        return self._matrices[index] if paddle.in_dynamic_mode() else self.exported_parts()

    def exported_parts(self) -> Parts:
        """The parts for a static graph: the same tensors each time, since saving matches them by name."""
        self._exported = self._exported or tuple(map(as_panels, self._matrices[0]))
        return self._exported

    def for_reading(self) -> Tensor:
        """The values, for code that only reads them. They are not copied if they are kept."""
        self.parts()
        return as_parameter(self.unpack() if self._values is None else self._values, False)

    def cast(self, dtype: paddle.dtype | str) -> None:
        """The packed values stay as they are."""
        self.dtype = paddle.empty([0], dtype).dtype
        self._values = None if self._values is None else self._values.astype(dtype)

    def move(self, place: paddle.base.core.Place) -> None:
        values = (self._rounded() if self._values is None else self._values).to(place)
        if not values.place._equals(self.place):
            self._matrices, self._exported = self._packed(values, "weight"), ()
            self._values = None if self._values is None else values

    def state_entry(self) -> Tensor:
        entry = as_parameter(self.unpack(), not self.stop_gradient, self.name, _StateEntry)
        entry.origin = weakref.ref(self)
        return entry

    def replace(self, old: Tensor | FrozenWeight) -> None:
        """Takes `old`'s place. Whoever still holds the parameter can read it, but not write to it unseen."""
        source = (old._source and old._source()) if isinstance(old, FrozenWeight) else old
        if source is not None:
            self._source, self._checksum = weakref.ref(source), _checksum(source)
            vars(source).update(
                set_value=partial(_set_both, weakref.ref(self), weakref.ref(source)),
                _grad_ivar=refuse_training,
            )

    def restored(self, values: Tensor) -> Tensor:
        """The parameter to take this weight's place for good: the first one, if anything still holds it."""
        parameter = self._source and self._source()
        if parameter is None:
            parameter = as_parameter(values, True, self.name)
        elif not self._retired:
            values._share_underline_tensor_to(parameter)
            for name in ("set_value", "_grad_ivar"):
                vars(parameter).pop(name, None)
        parameter.stop_gradient = self.stop_gradient
        self._source, self._retired = weakref.ref(parameter), True
        return parameter

    def _packed(self, values: Tensor, name: str) -> list[Parts]:
        matrices = []
        for matrix in values if values.ndim == 3 else [values.T if self.transposed else values]:
            half = matrix.shape[1] // 2
            pieces = (matrix[:, :half], matrix[:, half:]) if self.gated else (matrix,)
            for_unit = self.compute_dtype is not None
            matrices.append(tuple(pack(x, self.weight_dtype, name, for_unit=for_unit) for x in pieces))
        return matrices

    def _rounded(self) -> Tensor:
        matrices = [
            paddle.concat(list(map(unpack, parts)), axis=1) if self.gated else unpack(parts[0])
            for parts in self._matrices
        ]
        if self.ndim == 3:
            return paddle.stack(matrices)
        return matrices[0].T.contiguous() if self.transposed else matrices[0]

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        state = {name: getattr(self, name) for name in self.__slots__ if name != "__weakref__"}
        return None, state | {"_source": None, "_exported": ()}

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.unpack().astype("float32").numpy(), dtype)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a packed weight is not a tensor, and has no {name!r}; {_ADVICE}")

    def __repr__(self) -> str:
        return f"FrozenWeight(shape={self.shape}, weight_dtype={self.weight_dtype!r})"


# Python's and Paddle's own errors quote the name of a type that they refuse, so the name says what to do.
FrozenWeight.__name__ = f"FrozenWeight (a packed weight, not a tensor: {_ADVICE})"


class _StateEntry(EagerParamBase):
    """A copy in a `state_dict`. Paddle loads, and PaddleFormers freezes, a model through these entries."""

    origin: weakref.ref[FrozenWeight]

    def set_value(self, value: Tensor | np.ndarray) -> None:
        _set_both(self.origin, weakref.ref(self), value)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "stop_gradient" and "origin" in vars(self) and (weight := self.origin()) is not None:
            weight.stop_gradient = bool(value)

    if "__reduce_ex__" not in vars(Tensor):

        def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[tuple[str, np.ndarray]]]:
            """Paddle 3.0's `save` writes a tensor so, but knows it only by its exact class."""
            return tuple, ((self.name, self.numpy()),)


def _writing_through(name: str) -> Callable[..., object]:
    """The in-place method of that name, which on an entry also changes the layer's weight."""

    def method(entry: _StateEntry, *args: object, **kwargs: object) -> object:
        if weight := "origin" in vars(entry) and entry.origin():
            weight.unpack()._share_underline_tensor_to(entry)  # the weight may have changed since
        result = getattr(EagerParamBase, name)(entry, *args, **kwargs)
        if weight:
            weight.set_value(entry)
        return result

    return method


for _name in (
    "__setitem__",
    *(x for x in dir(Tensor) if x.endswith("_") and not x.startswith("_") and x not in _KEEP_VALUES),
):
    setattr(_StateEntry, _name, _writing_through(_name))


def _checksum(weight: Tensor) -> bytes:
    """The bits of a random row times `weight` (Freivalds' check), which reads every value once.

    Paddle's own count of writes misses `copy_`, initialisers, and `assign` of an array.
    """
    if not weight._is_initialized():  # `pf.load` packs a checkpoint's values without making the parameter's
        return b""
    with eagerly(), paddle.no_grad(), amp_off(), in_scope((None, ())):
        matrix = weight.detach().flatten(0, -2)
        row = to_device_of(matrix, np.random.default_rng(0).uniform(1, 2, (1, len(matrix))).astype("float32"))
        return linear(row, ((row_major(matrix),), (None,))).numpy().tobytes()


def _set_both(
    origin: weakref.ref[FrozenWeight], copy: weakref.ref[Tensor], value: Tensor | np.ndarray
) -> None:
    weight, tensor = origin(), copy()
    if weight is not None:
        weight.set_value(value)
    if tensor is not None:
        values = value.detach() if isinstance(value, Tensor) else paddle.to_tensor(value)
        values.to(tensor.place).astype(tensor.dtype).clone()._share_underline_tensor_to(tensor)
        if weight is not None and weight._source and weight._source() is tensor:
            weight.replace(tensor)


def refuse_training(weight_dtype: str = "") -> NoReturn:
    raise ValueError(
        f"weight_dtype is {repr(weight_dtype) if weight_dtype else 'set'}, and a packed weight cannot be "
        "trained; expected weight_dtype=None to train it, eval() for inference, or, to train other layers, "
        "stop_gradient=True on it before packing (afterwards, on layer.weight or its state_dict entry)"
    )


def as_parameter(
    x: Tensor, trainable: bool, name: str | None = None, cls: type[Tensor] = EagerParamBase
) -> Tensor:
    """A Parameter on `x`'s memory."""
    parameter = cls(x.shape, x.dtype, trainable=trainable, **({"name": name} if name else {}))
    parameter.get_tensor()._share_data_with(x.get_tensor())
    return parameter
