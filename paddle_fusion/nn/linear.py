"""One or several linear layers with their bias, activation and residual add, as one kernel."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fusion.core import checks
from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.native import loader
from paddle_fusion.nn.frozen import FrozenWeight, as_parameter
from paddle_fusion.nn.model_linears import activation_named, why_not_plain
from paddle_fusion.nn.norm import is_customised, join_norm
from paddle_fusion.nn.packed import (
    PackedLayer,
    compute_dtype_of,
    dtypes_named,
    freeze,
    joined,
    operands_of,
    weight_of,
)
from paddle_fusion.ops.linear import GATED, Operands, linear, mlp

T = TypeVar("T")
Weight: TypeAlias = Tensor | FrozenWeight


class FusedLinear(PackedLayer):
    """activation([x @ weight + bias for each weight, side by side]) + residual, summed in float32.

    Each weight is [in, out], as Paddle stores it. "swiglu" and "geglu" (with the tanh GELU) take (gate, up)
    or one [gate | up].

    With `weight_dtype=None` the layer shares the weights it is given, and parameters train as usual. With
    "float32", "bfloat16", "float16" or "int8" (lossy) it keeps only a packed copy, a `FrozenWeight`, and
    starts in eval mode; gradients still reach its input. `state_dict` has `weight` and `bias`, or
    `weight_0`, `bias_0`, `weight_1`, ... for several, in their original shapes and dtypes.

    `compute_dtype` ("bfloat16" or "int8") packs the weights in that dtype, and lets a CPU's matrix unit
    round the input to it. A call that needs a gradient stays in float32.
    """

    def __init__(
        self,
        weights: Weight | Sequence[Weight],
        biases: Tensor | Sequence[Tensor | None] | None = None,
        *,
        weight_dtype: str | None = None,
        activation: str | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        super().__init__()
        self.weight_dtype, compute_dtype = dtypes_named(weight_dtype, compute_dtype)
        self.activation = activation_named(activation)
        weights = _listed(weights)
        biases = [None] * len(weights) if biases is None else _listed(biases)
        _check_parts(weights, biases, self.activation)
        gated = self.activation in GATED
        self.in_features = _shape(weights[0])[0]
        self.out_features = sum(_shape(weight)[1] for weight in weights) // (2 if gated else 1)

        suffixes = [""] if len(weights) == 1 else [f"_{index}" for index in range(len(weights))]
        self._names = [(f"weight{suffix}", f"bias{suffix}") for suffix in suffixes]
        for (weight_name, bias_name), weight, bias in zip(self._names, weights, biases, strict=True):
            if self.weight_dtype:
                halves, turned = gated and len(weights) == 1, getattr(weight, "transposed", False)
                weight = FrozenWeight(
                    weight, self.weight_dtype, compute_dtype, gated=halves, transposed=turned
                )
                bias = None if bias is None else bias.detach().clone()
            if isinstance(weight, FrozenWeight):
                freeze(self, weight_name, weight)
                self.training = False
            else:
                self._parameters[weight_name] = _shared(weight_name, weight)
            self._parameters[bias_name] = None if bias is None else _shared(bias_name, bias)

    @property
    def compute_dtype(self) -> str | None:
        return compute_dtype_of(self, self._names[0][0])

    @classmethod
    def from_linear(
        cls,
        *linears: Linear,
        weight_dtype: str | None = None,
        activation: str | None = None,
        compute_dtype: str | None = None,
    ) -> FusedLinear:
        """Merges Linears that read the same input. They are left as they are."""
        weight_dtype, compute_dtype = dtypes_named(weight_dtype, compute_dtype)
        for index, layer in enumerate(linears):
            if reason := why_not_plain(layer):
                raise TypeError(f"linears[{index}] cannot be fused: {reason}")
        weights, biases = [weight_of(layer) for layer in linears], [layer.bias for layer in linears]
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
        x, joined_norm = join_norm(x, norm)
        if then is None:
            return linear(x, self.operands(), residual, self.activation, joined_norm)
        if not isinstance(then, FusedLinear):
            raise TypeError(f"then is a {type(then).__name__}; expected a FusedLinear")
        if type(then) is not FusedLinear or then.activation or is_customised(then):
            return then(linear(x, self.operands(), None, self.activation, joined_norm), residual)
        return mlp(x, self.operands(), then.operands(), residual, self.activation, joined_norm)

    def operands(self) -> Operands:
        """What the operator `linear` takes."""
        names = self._names
        return (
            operands_of(self, *names[0])
            if len(names) == 1
            else joined([operands_of(self, *x) for x in names])
        )

    def extra_repr(self) -> str:
        names = (
            "in_features",
            "out_features",
            "weight_dtype",
            "activation",
            *["compute_dtype"] * bool(self.compute_dtype),
        )
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _listed(x: T | Sequence[T]) -> list[T]:
    return list(x) if isinstance(x, list | tuple) else [x]  # type: ignore[list-item]


def _shape(weight: Weight) -> list[int]:
    return list(weight.shape)[:: -1 if isinstance(weight, FrozenWeight) and weight.transposed else 1]


def _shared(name: str, x: Tensor) -> Tensor:
    if isinstance(x, EagerParamBase):
        return x
    if not (x.stop_gradient or (x.is_leaf and x.is_contiguous())):
        raise ValueError(
            f"{name} is a view or a function of a trainable tensor, which this layer could not train; "
            "expected a Parameter to share, a detached tensor, or a weight_dtype"
        )
    return as_parameter(x, not x.stop_gradient)


def _check_parts(weights: Sequence[Weight], biases: Sequence[Tensor | None], activation: str | None) -> None:
    if not weights:
        raise ValueError("weights is empty; expected at least one")
    if len(biases) != len(weights):
        raise ValueError(f"biases has {len(biases)} entries; expected {len(weights)}, one per weight")
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        if not isinstance(weight, FrozenWeight):
            checks.tensor(f"weights[{index}]", weight, ranks=(2,))
        if _shape(weight)[:-1] != (inputs := _shape(weights[0])[:1]):
            raise ValueError(
                f"weights[{index}] has shape {_shape(weight)}; expected {inputs[0]} rows, "
                "as all read one input"
            )
        checks.per_channel(f"biases[{index}]", bias, _shape(weight)[1])
    widths = [_shape(weight)[1] for weight in weights]
    if activation in GATED and (len(widths) > 2 or len(set(widths)) > 1 or sum(widths) % 2):
        raise ValueError(
            f"weights have widths {widths}; expected, for {activation}, (gate, up) of one width or "
            "one [gate | up]"
        )
