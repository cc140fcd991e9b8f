"""Runs a model's own `nn.Linear` layers on the fused kernel, leaving its tree and checkpoints as they are.

`pack_linear` and `restore_linear` change how one Linear keeps its weight. A `FusedView` computes
several of them in one call, whether or not they are packed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import untraced
from paddle_fusion.native import loader
from paddle_fusion.nn import watched
from paddle_fusion.nn.norm import is_customised, joinable
from paddle_fusion.nn.packed import PackedLayer, dtypes_named, joined
from paddle_fusion.nn.watched import PackedCopy
from paddle_fusion.ops import linear as ops
from paddle_fusion.ops.activation import ACTIVATIONS

_Linear = paddle.nn.Linear


class PackedLinear(PackedLayer, paddle.nn.Linear):
    """What `pack_linear` turns a Linear into. Reading `weight` unpacks it, which is slow."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.operands("weight", "bias"))

    def extra_repr(self) -> str:
        if (weight := self._packed.get("weight")) is None:
            return super().extra_repr()
        k, n = weight.shape
        return f"in_features={k}, out_features={n}, weight_dtype={weight.packed.weight_dtype}"


def why_not_plain(layer: Any) -> str | None:
    """None if calling `layer` is exactly x @ weight + bias; otherwise, what it may do besides."""
    if type(layer) is not _Linear and not isinstance(layer, PackedLinear):
        return f"it is a {type(layer).__name__}, not a plain paddle.nn.Linear"
    return "it has hooks or a forward of its own" if is_customised(layer) else None


def tied_weights(model: paddle.nn.Layer) -> set[Tensor]:
    """The parameters that several layers of `model` share. A packed copy cannot replace one."""
    layers = model.sublayers(include_self=True)
    owners = Counter(x for layer in layers for x in layer._parameters.values() if x is not None)
    return {parameter for parameter, count in owners.items() if count > 1}


@untraced
def packed_weight(layer: Any) -> PackedCopy | None:
    weight = vars(layer).get("_packed", {}).get("weight")
    return None if weight is None else weight.packed


def is_packed(layer: Any) -> bool:
    return packed_weight(layer) is not None


def pack_linear(
    linear: paddle.nn.Linear,
    weight_dtype: str | None,
    compute_dtype: str | None = None,
    *,
    gated: bool = False,
) -> None:
    """Packs `linear`'s weight in place and lets go of the wide one; None only moves it to our kernel.

    The layer stays callable, and `state_dict` and `set_state_dict`, on it or any parent, keep their
    keys, order, shapes and dtypes. The weight stays the same object, and writes to it take effect. Unless
    it is frozen, a call in training mode with gradients enabled is an error. Pass `gated` for a [gate | up]
    weight. An error leaves the layer as it was. Callers skip `tied_weights`.
    """
    pack_linears([linear], weight_dtype, compute_dtype, gated=gated)


def pack_linears(
    linears: Sequence[paddle.nn.Linear],
    weight_dtype: str | None,
    compute_dtype: str | None = None,
    *,
    gated: bool = False,
) -> None:
    """`pack_linear` on all of them or, after an error, on none."""
    for linear in linears:
        if reason := why_not_plain(linear):
            raise TypeError(f"linear cannot be packed: {reason}")
    copies = [packed_copy(linear, weight_dtype, compute_dtype, gated=gated) for linear in linears]
    for linear, copy in zip(linears, copies, strict=True):
        install_packed(linear, copy)
    drop_wide_weights([linear for linear, copy in zip(linears, copies, strict=True) if copy])


def packed_copy(
    linear: paddle.nn.Linear, weight_dtype: str | None, compute_dtype: str | None, *, gated: bool = False
) -> PackedCopy | None:
    """The step of `pack_linear` that can fail, and changes nothing. None if the weight stays as it is."""
    dtypes, previous = dtypes_named(weight_dtype, compute_dtype), packed_weight(linear)
    if dtypes[0] is None or (previous and (previous.weight_dtype, previous.compute_dtype) == dtypes):
        return None
    return PackedCopy(linear.weight, dtypes[0], dtypes[1], gated)


def install_packed(linear: paddle.nn.Linear, copy: PackedCopy | None) -> None:
    """The next step, which changes only classes and attributes. A subclass of Linear keeps its forward."""
    if not isinstance(linear, PackedLayer):
        vars(linear)["_packed"] = {}
        object.__setattr__(linear, "__class__", _packed_class(linear.__class__))
    if copy is not None:
        watched.watch(linear._parameters["weight"], copy)
        vars(linear)["_packed"] = {"weight": linear._parameters["weight"]}


def drop_wide_weights(linears: Sequence[paddle.nn.Linear]) -> None:
    """The last step. A weight that something else refers to keeps its memory, with the rounded values."""
    for linear in linears:
        linear.settle("weight")
        watched.round_to_copy(linear._packed["weight"])
    if linears:
        loader.release_free_memory()


@cache
def _packed_class(cls: type) -> type:
    return PackedLinear if cls is _Linear else type(cls.__name__, (PackedLayer, cls), {})


def restore_linear(linear: paddle.nn.Layer) -> None:
    """Undoes `pack_linear`. The weight holds its values as packing rounded them."""
    for weight in linear._packed.values():
        watched.unwatch(weight)
    vars(linear)["_packed"] = {}
    packed_layer, *original = type(linear).__bases__
    if packed_layer is PackedLayer:  # a merged projection stays merged
        del vars(linear)["_packed"]
        object.__setattr__(linear, "__class__", *original)


def activation_named(activation: Any) -> str | None:
    name = checks.lowered(activation)
    checks.choice("activation", name, (None, *ops.GATED, *ACTIVATIONS))
    return name


class FusedView:
    """activation([layer(x) for each named sublayer of `parent`, side by side]) + residual, in one call.

        qkv = FusedView(attention, "q_proj", "k_proj", "v_proj")(x)
        gated = FusedView(mlp, "gate_proj", "up_proj", activation="swiglu")(x)   # or one [gate | up]
        y = FusedView(mlp, "down_proj")(gated, residual)

    It is no Layer and owns nothing: each call finds the sublayers and their weights afresh, so it is
    never stale and gradients reach the model's parameters. If a sublayer is not a plain Linear (LoRA,
    tensor-parallel, hooked), even one put there later, each is called by itself.
    """

    __slots__ = ("_activation", "_layers", "_names")

    def __init__(self, parent: paddle.nn.Layer, *names: str, activation: str | None = None) -> None:
        self._layers = parent._sub_layers
        self._names = names
        self._activation = activation_named(activation)
        if not names or any(self._layers.get(name) is None for name in names):
            raise ValueError(f"names is {names}; expected sublayers among {', '.join(self._layers)}")

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, norm: paddle.nn.Layer | ops.Norm | None = None
    ) -> Tensor:
        """`norm` is applied to `x` first."""
        if isinstance(norm, paddle.nn.Layer):
            joined_norm = joinable(norm, x)
            x, norm = (norm(x), None) if joined_norm is None else (x, joined_norm)
        if (operands := self.operands()) is not None:
            return ops.linear(x, operands, residual, self._activation, norm)
        x = ops.normalised(x, norm)
        return ops.epilogue([self._layers[name](x) for name in self._names], self._activation, residual)

    def compute_dtype(self) -> str | None:
        """That of the first sublayer. The attention after a projection computes as the projection does."""
        packed = packed_weight(self._layers[self._names[0]])
        return packed.compute_dtype if packed else None

    def operands(self) -> ops.Operands | None:
        """What `ops.linear` needs to stand in for the sublayers, or None if it cannot."""
        parts = []
        for name in self._names:
            layer = self._layers[name]
            if why_not_plain(layer):
                return None
            parts.append(PackedLayer.operands(layer, "weight", "bias"))
        operands = parts[0] if len(parts) == 1 else joined(parts)
        if self._activation in ops.GATED and len(operands[0]) == 1 and is_packed(layer):
            return None  # packed without `gated`, so that gate and up may share a panel
        return operands
