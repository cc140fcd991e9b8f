"""Layers with frozen weights in the kernel's own form, whose checkpoints still hold them as [K, N]."""

from __future__ import annotations

import sys
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import FLOAT_DTYPES, dtype_name, untraced
from paddle_fusion.nn import watched
from paddle_fusion.nn.watched import PackedCopy, WatchedParameter
from paddle_fusion.ops.compute import compute_dtype_named
from paddle_fusion.ops.linear import Operands
from paddle_fusion.ops.weight import WEIGHT_DTYPES, row_major


def joined(parts: list[Operands]) -> Operands:
    """The operands of several layers side by side."""
    weights, biases = parts[0]
    for more_weights, more_biases in parts[1:]:
        weights, biases = weights + more_weights, biases + more_biases
    return weights, biases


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


def frozen_parameter(like: Tensor, packed: PackedCopy) -> WatchedParameter:
    """A new parameter for `packed`, with the name, shape and dtype of the weight that it was made from."""
    parameter = EagerParamBase(list(like.shape), like.dtype, trainable=False, name=like.name)
    packed.refuses_training = not like.stop_gradient
    watched.watch(parameter, packed)
    return parameter


def operands_of(packed: PackedCopy, bias: Tensor | None) -> Operands:
    parts = packed.exported_parts() if packed.compute_dtype and not paddle.in_dynamic_mode() else packed.parts
    if not packed.gated:
        return parts, (bias,)
    half = parts[0].out_features
    return parts, (None, None) if bias is None else (bias[:half], bias[half:])


class PackedLayer(paddle.nn.Layer):
    """A layer whose weights in `_packed` hold their own values only while something else refers to them.

    `_parameters` has each of them too, or None.
    """

    _packed: dict[str, WatchedParameter]

    def operands(self, weight_name: str, bias_name: str) -> Operands:
        weight, bias = PackedLayer._for_a_call(self, weight_name, bias_name)
        return (
            operands_of(weight, bias) if isinstance(weight, PackedCopy) else ((row_major(weight),), (bias,))
        )

    @untraced  # a static graph would take in every parameter that traced code sees
    def _for_a_call(self, name: str, bias_name: str) -> tuple[Tensor | PackedCopy, Tensor | None]:
        weights, bias = self.__dict__.get("_packed", ()), self._parameters.get(bias_name)
        if name not in weights:
            return self._parameters[name], bias
        if weights[name]._is_initialized() and paddle.in_dynamic_mode():
            self.settle(name)
        packed = weights[name].packed
        if paddle.is_grad_enabled() and (packed.refuses_training or not weights[name].stop_gradient):
            if self.training:
                raise watched.untrainable(packed)
            packed.missed_gradient = True
        return packed, bias

    def settle(self, name: str) -> None:
        """Takes in what was written to a weight, and frees its values unless something else refers to it."""
        with watched.LOCK:
            watched.follow_writes(self._packed[name])
            ours = 2 if self._parameters[name] is None else 3  # with the argument of `getrefcount`
            if self._packed[name]._is_initialized() and sys.getrefcount(self._packed[name]) == ours:
                watched.release(self._packed[name])

    def __getattr__(self, name: str) -> Any:
        weight = self.__dict__.get("_packed", {}).get(name)
        if weight is not None:
            watched.fill(weight)
        return super().__getattr__(name) if weight is None else weight

    def __setattr__(self, name: str, value: Any) -> None:
        weights = self.__dict__.get("_packed", {})
        if name in weights:
            weights[name].set_value(value)
            return
        if name == "_dtype" and (dtype := str(value).rpartition(".")[2].lower()) in FLOAT_DTYPES:
            for key in weights:  # `to` and `astype` both end here
                if dtype_name(weights[key]) != dtype:
                    watched.cast(weights[key], dtype)
                self.settle(key)
        super().__setattr__(name, value)

    def _apply(self, func: Any, device: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
        self._dtype = dtype
        for name in self._packed if device is not None else ():
            self.settle(name)
            packed = self._packed[name].packed
            packed.store(packed.unpacked()._copy_to(device, True))
        super()._apply(func, device, dtype, *args, **kwargs)

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        # A parent's state_dict and set_state_dict both collect their tensors through this method.
        entries: dict[str, Tensor | None] = {name: getattr(self, name) for name in self._packed}
        if not paddle.in_dynamic_mode():  # jit.save keeps the packed form alone, as the program reads it
            parts = [part for weight in self._packed.values() for part in weight.packed.exported_parts()]
            stored = [x for part in parts for x in (part.data, part.scales)]
            entries |= {f"packed_{index}": x for index, x in enumerate(stored)}
        plain = object.__new__(paddle.nn.Layer)
        plain.__dict__.update(self.__dict__, _parameters={**self._parameters, **entries})
        return plain._state_dict_impl(*args, **kwargs)
