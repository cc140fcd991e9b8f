"""One or several linear layers with their bias, activation and residual add, as one kernel."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import UNKNOWN
from paddle_fusion.native import loader
from paddle_fusion.nn.model_linears import activation_named, is_packed, why_not_plain
from paddle_fusion.nn.norm import is_customised, joinable
from paddle_fusion.nn.packed import (
    PackedLayer,
    as_parameter,
    dtypes_named,
    frozen_parameter,
    joined,
)
from paddle_fusion.nn.watched import PackedCopy
from paddle_fusion.ops.linear import GATED, Operands, linear, mlp


class FusedLinear(PackedLayer):
    """activation([x @ weight + bias for each weight, side by side]) + residual, summed in float32.

    Each weight is [in, out], as Paddle stores it. "swiglu" and "geglu" (with the tanh GELU) take (gate, up)
    or one [gate | up].

    With `weight_dtype=None` the layer shares the parameters it is given, and they train as usual. With
    "float32", "bfloat16", "float16" or "int8" (lossy) it keeps only a packed, frozen copy and starts in
    eval mode; gradients still reach its input. `state_dict` has `weight` and `bias`, or `weight_0`,
    `bias_0`, `weight_1`, ... for several, in their original shapes and dtypes.

    `compute_dtype` ("bfloat16" or "int8") packs the weights in that dtype, and lets a CPU's matrix unit
    round the input to it. A call that needs a gradient stays in float32.
    """

    def __init__(
        self,
        weights: Tensor | Sequence[Tensor],
        biases: Tensor | Sequence[Tensor | None] | None = None,
        *,
        weight_dtype: str | None = None,
        activation: str | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        super().__init__()
        self.weight_dtype, self.compute_dtype = dtypes_named(weight_dtype, compute_dtype)
        self.activation = activation_named(activation)
        weights = _listed(weights)
        biases = [None] * len(weights) if biases is None else _listed(biases)
        _check_parts(weights, biases, self.activation)
        gated = self.activation in GATED
        self.in_features = weights[0].shape[0]
        self.out_features = sum(weight.shape[1] for weight in weights) // (2 if gated else 1)

        suffixes = [""] if len(weights) == 1 else [f"_{index}" for index in range(len(weights))]
        self._names = [(f"weight{suffix}", f"bias{suffix}") for suffix in suffixes]
        self._packed = {}
        for (weight_name, bias_name), weight, bias in zip(self._names, weights, biases, strict=True):
            if self.weight_dtype is None:
                self._parameters[weight_name] = _shared(weight)
                self._parameters[bias_name] = None if bias is None else _shared(bias)
            else:
                packed = PackedCopy(
                    weight, self.weight_dtype, self.compute_dtype, gated and len(weights) == 1
                )
                self._packed[weight_name] = frozen_parameter(weight, packed)
                self._parameters[weight_name] = None
                self._parameters[bias_name] = None if bias is None else as_parameter(bias.clone(), False)
        if self._packed:
            self.training = False

    @classmethod
    def from_linear(
        cls,
        *linears: paddle.nn.Linear,
        weight_dtype: str | None = None,
        activation: str | None = None,
        compute_dtype: str | None = None,
    ) -> FusedLinear:
        """Merges Linears that read the same input. They are left as they are."""
        weight_dtype, compute_dtype = dtypes_named(weight_dtype, compute_dtype)
        for index, layer in enumerate(linears):
            if reason := why_not_plain(layer):
                raise TypeError(f"linears[{index}] cannot be fused: {reason}")
            if weight_dtype is None and is_packed(layer):
                raise ValueError(f"linears[{index}] is packed and cannot be shared; expected a weight_dtype")
        weights, biases = [layer.weight for layer in linears], [layer.bias for layer in linears]
        fused = cls(
            weights, biases, weight_dtype=weight_dtype, activation=activation, compute_dtype=compute_dtype
        )
        for weight in weights if weight_dtype else ():
            # The caller still holds the wide weights. As each goes, so does the memory of those before it.
            weakref.finalize(weight, loader.release_free_memory).atexit = False
        return fused

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        norm: paddle.nn.Layer | None = None,
        then: FusedLinear | None = None,
    ) -> Tensor:
        """`norm` is applied to `x` first. `then`, a second layer, reads the result and takes the residual.

        An `RMSNorm`, a `paddle.nn.LayerNorm` and a `then` with no activation join the same kernel call.
        """
        joined_norm = None if norm is None else joinable(norm, x)
        if norm is not None and joined_norm is None:
            x = norm(x)
        if then is None:
            return linear(x, self._operands(), residual, self.activation, joined_norm)
        if not isinstance(then, FusedLinear):
            raise TypeError(f"then is a {type(then).__name__}; expected a FusedLinear")
        if type(then) is not FusedLinear or then.activation or is_customised(then):
            return then(linear(x, self._operands(), None, self.activation, joined_norm), residual)
        return mlp(x, self._operands(), then._operands(), residual, self.activation, joined_norm)

    def _operands(self) -> Operands:
        names = self._names
        return self.operands(*names[0]) if len(names) == 1 else joined([self.operands(*n) for n in names])

    def extra_repr(self) -> str:
        names = (
            "in_features",
            "out_features",
            "weight_dtype",
            "activation",
            *["compute_dtype"] * bool(self.compute_dtype),
        )
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple) else [x]


def _shared(x: Tensor) -> Tensor:
    return x if isinstance(x, EagerParamBase) else as_parameter(x, not x.stop_gradient)


def _check_parts(weights: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str | None) -> None:
    if not weights:
        raise ValueError("weights is empty; expected at least one")
    if len(biases) != len(weights):
        raise ValueError(f"biases has {len(biases)} entries; expected {len(weights)}, one per weight")
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        checks.tensor(f"weights[{index}]", weight, ranks=(2,))
        checks.shape(f"weights[{index}]", weight, [weights[0].shape[0], UNKNOWN], "as all read one input")
        checks.per_channel(f"biases[{index}]", bias, weight.shape[1])
    widths = [weight.shape[1] for weight in weights]
    if activation in GATED and (len(widths) > 2 or len(set(widths)) > 1 or sum(widths) % 2):
        raise ValueError(
            f"weights have widths {widths}; expected, for {activation}, (gate, up) of one width or "
            "one [gate | up]"
        )
