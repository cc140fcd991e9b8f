"""Frozen weights in the kernel's own form, in layers whose checkpoints still hold them as [K, N]."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import FLOAT_DTYPES, dtype_name
from paddle_fusion.ops.compute import compute_dtype_named
from paddle_fusion.ops.linear import Operands
from paddle_fusion.ops.weight import WEIGHT_DTYPES, PackedWeight, as_panels, pack, row_major, unpack


def joined(parts: list[Operands]) -> Operands:
    """The operands of several layers side by side."""
    weights, biases = parts[0]
    for more_weights, more_biases in parts[1:]:
        weights, biases = weights + more_weights, biases + more_biases
    return weights, biases


def _name_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2].lower()


def dtypes_named(weight_dtype: Any, compute_dtype: Any) -> tuple[str | None, str | None]:
    """The clean spellings of the two arguments. `compute_dtype` alone picks the weights' dtype too."""
    stored, computed = checks.dtype_spelt(weight_dtype), compute_dtype_named(compute_dtype)
    checks.choice("weight_dtype", stored, (None, *WEIGHT_DTYPES))
    if stored and computed and stored != computed:
        raise ValueError(
            f"compute_dtype is {computed!r} and weight_dtype is {stored!r}; expected the same for both, "
            "or only one of them"
        )
    return stored or computed, computed


def as_parameter(x: Tensor, trainable: bool) -> Tensor:
    """A Parameter on `x`'s memory."""
    parameter = EagerParamBase(x.shape, x.dtype, trainable=trainable)
    parameter.get_tensor()._share_data_with(x.contiguous().get_tensor())
    return parameter


class PackedParameter:
    """One [K, N] weight kept as `weight_dtype`. A `gated` one is [gate | up], kept as two parts.

    It is no Tensor, so that casting the layer which holds it cannot reach its contents.
    """

    def __init__(
        self, weight: Tensor, weight_dtype: str, compute_dtype: str | None, gated: bool = False
    ) -> None:
        checks.tensor("weight", weight, ranks=(2,))
        self.weight_dtype, self.compute_dtype = weight_dtype, compute_dtype
        self.shape = list(weight.shape)
        self.dtype = dtype_name(weight)  # in checkpoints
        self.name = weight.name
        self.trainable = not weight.stop_gradient  # what the user asked for; it is frozen regardless
        self.gated = gated
        self.store(weight.detach())

    def store(self, weight: Tensor, name: str = "weight") -> None:
        half = self.shape[1] // 2
        pieces = (weight[:, :half], weight[:, half:]) if self.gated else (weight,)
        for_unit = self.compute_dtype is not None
        self.parts = tuple([pack(piece, self.weight_dtype, name, for_unit=for_unit) for piece in pieces])
        self._panels: tuple[PackedWeight, ...] = ()

    def exported_parts(self) -> tuple[PackedWeight, ...]:
        """The parts for a static graph: the same tensors each time, since saving matches them by name."""
        self._panels = self._panels or tuple([as_panels(part) for part in self.parts])
        return self._panels

    def load(self, value: Tensor | np.ndarray) -> None:
        weight = (value.detach() if isinstance(value, Tensor) else paddle.to_tensor(value)).to(
            self.parts[0].data.place
        )
        checks.tensor("value", weight, ranks=(2,))
        checks.shape("value", weight, self.shape, "the shape of the weight")
        self.store(weight, "value")

    def unpacked(self) -> Tensor:
        """A new float32 [K, N] tensor of the values that the kernel computes with."""
        pieces = [unpack(part) for part in self.parts]
        return paddle.concat(pieces, axis=1) if self.gated else pieces[0]

    def parameter(self) -> Tensor:
        """A frozen copy with the original's name, shape and dtype."""
        parameter = as_parameter(self.unpacked().astype(self.dtype), trainable=False)
        parameter.name = self.name
        return parameter

    def checkpoint_entry(self) -> Tensor:
        """`parameter()`, whose `set_value` also writes through to this weight."""
        entry = self.parameter()
        weak_entry = weakref.ref(entry)  # a cycle would keep the wide copy in memory

        def set_value(value: Tensor | np.ndarray) -> None:
            self.load(value)
            if (alive := weak_entry()) is not None:
                paddle.assign(self.parameter(), alive)

        entry.set_value = set_value
        return entry

    def operands(self, bias: Tensor | None, training: bool) -> Operands:
        if training and self.trainable and paddle.is_grad_enabled():
            raise ValueError(
                f"weight_dtype is {self.weight_dtype!r}, and a packed weight cannot be trained; expected "
                "weight_dtype=None to train it, stop_gradient=True on it before packing to train other "
                "layers, or eval() for inference"
            )
        parts = self.exported_parts() if self.compute_dtype and not paddle.in_dynamic_mode() else self.parts
        if not self.gated:
            return parts, (bias,)
        half = self.shape[1] // 2
        return parts, (None, None) if bias is None else (bias[:half], bias[half:])


class PackedLayer(paddle.nn.Layer):
    """A layer in which the parameters named in `_packed` are packed; `_parameters` has None for them."""

    _packed: dict[str, PackedParameter]

    def operands(self, weight_name: str, bias_name: str) -> Operands:
        parameters = self._parameters
        weight, bias = parameters[weight_name], parameters.get(bias_name)
        if weight is None:
            return self._packed[weight_name].operands(bias, self.training)
        return (row_major(weight),), (bias,)

    def __getattr__(self, name: str) -> Any:
        packed = self.__dict__.get("_packed", {}).get(name)
        return super().__getattr__(name) if packed is None else packed.checkpoint_entry()

    def __setattr__(self, name: str, value: Any) -> None:
        packed = self.__dict__.get("_packed", {})
        if name in packed:
            packed[name].load(value)
            return
        if name == "_dtype" and _name_of(value) in FLOAT_DTYPES:  # `to` and `astype` both end here
            for weight in packed.values():
                weight.dtype = _name_of(value)
        super().__setattr__(name, value)

    def _apply(self, func: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        if device is not None:
            for weight in self._packed.values():
                weight.store(weight.unpacked()._copy_to(device, True))
        super()._apply(func, device, *args, **kwargs)

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        # A parent's state_dict and set_state_dict both collect their tensors through this method.
        stand_in = object.__new__(paddle.nn.Layer)
        if paddle.in_dynamic_mode():
            entries = {name: weight.checkpoint_entry() for name, weight in self._packed.items()}
        else:  # jit.save, whose program reads the packed form
            parts = [part for weight in self._packed.values() for part in weight.exported_parts()]
            stored = [x for part in parts for x in (part.data, part.scales)]
            entries = {f"packed_{index}": x for index, x in enumerate(stored)}
        stand_in.__dict__.update(self.__dict__, _parameters={**self._parameters, **entries})
        return stand_in._state_dict_impl(*args, **kwargs)
