"""Runs a model's own `nn.Linear` layers on the fused kernel, keeping its structure and checkpoint keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core import checks
from paddle_fusion.core.call_graph import has_stock_forward
from paddle_fusion.core.origins import is_original
from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.core.tensors import TENSOR_TYPES, is_auto_parallel, untraced
from paddle_fusion.core.used_operations import replaced_operation
from paddle_fusion.native import loader
from paddle_fusion.native.framework import ONLY_CPU_EXISTS
from paddle_fusion.nn.conversions import paddle_would_convert
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.instance_method import InstanceMethod
from paddle_fusion.nn.norm import is_customised, join_norm
from paddle_fusion.nn.packed import (
    PackedLayer,
    bias_of,
    dtypes_named,
    freeze,
    hides_a_parameter,
    joined,
    operands_of,
    weight_of,
)
from paddle_fusion.ops import linear as ops
from paddle_fusion.ops.activation import ACTIVATIONS

_CALL = Linear.__call__ if is_original(Linear.__call__, "__call__") else None


def is_complex(x: Tensor | FrozenWeight) -> bool:
    """Paddle's layers take such an input, and our operators do not."""
    return isinstance(x, TENSOR_TYPES) and x.dtype in (paddle.complex64, paddle.complex128)


@untraced
def _is_irregular(linear: Linear) -> bool:
    """Whether Paddle would broadcast the weight or the bias, or promote the result to its dtype."""
    weight, bias = weight_of(linear), bias_of(linear)
    if weight.ndim != 2 or is_complex(weight):
        return True
    return bias is not None and (bias_promotes(weight, bias) or bias.shape != [weight.shape[1]])


def bias_promotes(weight: Tensor | FrozenWeight, bias: Tensor) -> bool:
    """Whether Paddle would promote the product's dtype when it adds this bias."""
    return bias.dtype != weight.dtype and not isinstance(weight, FrozenWeight)


def mixes_dtypes(linear: Layer, x: Tensor) -> bool:
    """Our operators would compute in the dtype of `x`. On a CPU, Paddle's matmul refuses such a pair."""
    if ONLY_CPU_EXISTS:
        return False
    weight = weight_of(linear)
    return not isinstance(weight, FrozenWeight) and weight.dtype != x.dtype


@untraced
def _would_convert(linear: Linear, x: Tensor) -> bool:
    if isinstance(weight := weight_of(linear), FrozenWeight):
        return False
    return mixes_dtypes(linear, x) or paddle_would_convert(x, (weight, bias_of(linear)))


@untraced
def _is_overridden(linear: Linear) -> bool:
    """Whether `linear.weight` or `linear.bias` bypasses the parameter, as a parametrisation's do."""
    return hasattr(type(linear), "weight") or hasattr(type(linear), "bias") or hides_a_parameter(linear)


def _needs_paddle(linear: Linear, x: Tensor) -> bool:
    if not has_stock_forward(Linear) or _is_overridden(linear) or _is_irregular(linear) or is_complex(x):
        return True
    if is_auto_parallel(x, *linear._parameters.values()):
        return not isinstance(weight_of(linear), FrozenWeight)  # for which the operator names the cause
    return not ONLY_CPU_EXISTS and _would_convert(linear, x)


def forward_on_our_kernel(
    linear: Linear, original: Callable[..., Tensor], /, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    """Overrides the forward of one Linear, which so keeps its class: a model may ask `type(x) is Linear`."""
    if type(linear) is not Linear or len(args) != 1 or kwargs or _needs_paddle(linear, args[0]):
        return original(*args, **kwargs)
    return original(*args) if replaced_operation() else ops.linear(args[0], operands_of(linear))


def _is_customised(linear: Linear) -> bool:
    """Whether calling it may do more than Linear's forward. One borrowed from another Linear runs that."""
    forward = vars(linear).get("forward")
    if isinstance(forward, InstanceMethod) and vars(forward).get("function") is forward_on_our_kernel:
        return bool(linear._forward_pre_hooks or linear._forward_post_hooks) or forward.owner is not linear
    return is_customised(linear)


class PackedLinear(PackedLayer, Linear):
    """A model's Linear on our kernel, with its own parameter or a `FrozenWeight`."""

    merged_with = None  # the group that `merge_qkv` has put it in

    def forward(self, input: Tensor) -> Tensor:
        if _needs_paddle(self, input):
            return super().forward(input)
        y = None if self.merged_with is None else self.merged_with.output(self, input)
        return ops.linear(input, operands_of(self)) if y is None else y

    def extra_repr(self) -> str:
        weight = weight_of(self)
        weight_dtype = weight.weight_dtype if isinstance(weight, FrozenWeight) else None
        return f"in_features={weight.shape[0]}, out_features={weight.shape[1]}, weight_dtype={weight_dtype}"


def why_not_plain(layer: object) -> str | None:
    """None if calling `layer` is exactly x @ weight + bias; otherwise, what it may do besides."""
    if not has_stock_forward(Linear) or Linear.__call__ is not _CALL:
        return "Paddle's Linear has been monkey-patched"
    return why_unusual(layer)


def why_unusual(layer: object) -> str | None:
    """The same, for a caller whose guards have just found Paddle's own code unchanged."""
    if type(layer) is not Linear and type(layer) is not PackedLinear:
        return f"it is a {type(layer).__name__}, not a plain paddle.nn.Linear"
    if _is_overridden(layer):
        return "its weight or bias is overridden"
    if _is_irregular(layer):
        return "its weight is not a real matrix, or its bias not one value of that dtype for each output"
    return "it has hooks or a forward of its own" if _is_customised(layer) else None


def holders_of(layers: Iterable[Layer]) -> dict[Tensor | FrozenWeight, list[tuple[Layer, str]]]:
    """For each weight, the layers that hold it and its name there. A tied one has several."""
    holders = defaultdict(list)
    for layer in dict.fromkeys(layers):
        for name in layer._parameters:
            if (weight := weight_of(layer, name)) is not None:
                holders[weight].append((layer, name))
    return holders


def use_our_kernel(linear: Linear) -> None:
    object.__setattr__(linear, "__class__", PackedLinear)


def pack_linears(
    linears: Sequence[Linear], weight_dtype: str | None, compute_dtype: str | None = None
) -> None:
    """Packs the weights of all the layers in place or, after an error, of none."""
    for linear in linears:
        if reason := why_not_plain(linear):
            raise TypeError(f"linear cannot be packed: {reason}")
    stored, computed = dtypes_named(weight_dtype, compute_dtype)
    weights = {old: FrozenWeight(old, stored, computed) for old in map(weight_of, linears) if stored}
    for linear in linears:
        use_our_kernel(linear)
        if weight := weights.get(weight_of(linear)):
            weight.replace(weight_of(linear))
            freeze(linear, "weight", weight)
    weights.clear()
    loader.release_free_memory()


def activation_named(activation: object) -> str | None:
    name = checks.lowered(activation)
    checks.choice("activation", name, (None, *ops.GATED, *ACTIVATIONS))
    return name


def merged_operands(
    layers: Sequence[Layer], activation: str | None = None, are_plain: bool = False
) -> ops.Operands | None:
    """What the operator `linear` needs to stand in for the layers, or None if it cannot.

    `are_plain` says that the caller has just asked `why_not_plain` of each.
    """
    if not are_plain and any(map(why_not_plain, layers)):
        return None
    operands = joined([operands_of(layer) for layer in layers])
    if activation in ops.GATED and len(operands[0]) == 1 and isinstance(weight_of(layers[0]), FrozenWeight):
        return None  # packed without `gated`, so that gate and up may share a panel
    return operands


def project(
    layers: Sequence[Layer],
    x: Tensor,
    residual: Tensor | None = None,
    norm: Layer | ops.Norm | None = None,
    activation: str | None = None,
    are_plain: bool = False,
) -> Tensor:
    """activation([layer(norm(x)) for each layer, side by side]) + residual, in one call.

    If a layer is not a plain Linear (LoRA, tensor-parallel, hooked), each is called by itself.
    """
    x, norm = join_norm(x, norm)
    if (operands := merged_operands(layers, activation, are_plain)) is not None:
        return ops.linear(x, operands, residual, activation, norm)
    x = ops.normalised(x, norm)
    return ops.epilogue([layer(x) for layer in layers], activation, residual)
