"""Stores a `FrozenWeight` on a layer: as an attribute, with None in its slot among the parameters.

As a result, `parameters()` never lists it, checkpoints keep their key order, and assigning a Parameter
replaces it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from types import MethodType

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import TENSOR_TYPES, untraced
from paddle_fusion.nn.frozen import FrozenWeight, Parts, refuse_training
from paddle_fusion.nn.instance_method import InstanceMethod
from paddle_fusion.ops.compute import compute_dtype_named
from paddle_fusion.ops.linear import Operands
from paddle_fusion.ops.weight import WEIGHT_DTYPES, row_major

_BORROWED_METHODS = ("_apply", "_state_dict_impl")


def dtypes_named(weight_dtype: object, compute_dtype: object) -> tuple[str | None, str | None]:
    """The clean spellings of the two arguments. `compute_dtype` alone picks the weights' dtype too."""
    stored, computed = checks.dtype_spelt(weight_dtype), compute_dtype_named(compute_dtype)
    checks.choice("weight_dtype", stored, (None, *WEIGHT_DTYPES))
    if stored and computed and stored != computed:
        raise ValueError(
            f"compute_dtype is {computed!r} and weight_dtype is {stored!r}; expected the same for both, "
            "or only one of them"
        )
    return stored or computed, computed


@untraced
def weight_of(layer: Layer, name: str = "weight") -> Tensor | FrozenWeight:
    weight = layer._parameters.get(name)  # past Layer.__getattr__, which is slow
    return getattr(layer, name, None) if weight is None else weight


def bias_of(layer: Layer, name: str = "bias") -> Tensor | None:
    """A parameter, or else a plain tensor or a buffer, as a steering vector is."""
    for store in (vars(layer), layer._parameters, layer._buffers):
        if (bias := store.get(name)) is not None and isinstance(bias, TENSOR_TYPES):
            return bias
    return None


def hides_a_parameter(layer: Layer) -> bool:
    """Whether an attribute has a parameter's name. The layer's own code then reads the attribute."""
    shared = layer._parameters.keys() & vars(layer).keys()  # a frozen weight's name is in both
    return bool(shared) and any(layer._parameters[name] is not None for name in shared)


def weights_in(layer: Layer) -> dict[str, Tensor | FrozenWeight]:
    """As `named_parameters`, with the frozen weights too."""
    layers = layer.named_sublayers(include_self=True)
    named = {f"{path}.{name}".lstrip("."): weight_of(x, name) for path, x in layers for name in x._parameters}
    return {name: weight for name, weight in named.items() if weight is not None}


def frozen_weights(layer: Layer) -> dict[str, FrozenWeight]:
    weights = {name: x for name in layer._parameters if isinstance(x := vars(layer).get(name), FrozenWeight)}
    if weights and layer._dtype is not None:  # the only trace that `astype` leaves on such a layer
        for weight in weights.values():
            weight.cast(layer._dtype)
        layer._dtype = None
    return weights


@untraced
def compute_dtype_of(layer: Layer, name: str = "weight") -> str | None:
    weight = vars(layer).get(name)
    return weight.compute_dtype if isinstance(weight, FrozenWeight) else None


def operands_of(layer: Layer, name: str = "weight", bias_name: str = "bias", index: int = 0) -> Operands:
    """What the operator `linear` takes, for one of the layer's weights or one matrix of a stack."""
    weight, bias = _for_a_call(layer, name, bias_name, index)
    if not isinstance(weight, tuple):
        return (row_major(weight if weight.ndim == 2 else weight[index]),), (bias,)
    if len(weight) == 1:
        return weight, (bias,)
    half = weight[0].out_features
    return weight, (None, None) if bias is None else (bias[:half], bias[half:])


@untraced  # a static graph would take in every parameter that traced code sees
def _for_a_call(layer: Layer, name: str, bias_name: str, index: int) -> tuple[Tensor | Parts, Tensor | None]:
    weight, bias = weight_of(layer, name), bias_of(layer, bias_name)
    if not isinstance(weight, FrozenWeight):
        return weight, bias
    _check_not_trained(layer, weight)
    return weight.parts(index), bias


def _check_not_trained(layer: Layer, weight: FrozenWeight) -> None:
    if layer.training and not weight.stop_gradient and paddle.is_grad_enabled():
        refuse_training(weight.weight_dtype)


def joined(parts: list[Operands]) -> Operands:
    """The operands of several layers side by side."""
    weights, biases = parts[0]
    for more_weights, more_biases in parts[1:]:
        weights, biases = weights + more_weights, biases + more_biases
    return weights, biases


class PackedLayer(Layer):
    """A layer of ours that may hold frozen weights. `freeze` lends these methods to any other."""

    def _apply(self, func: Callable[..., Tensor], device: object, *args: object, **kwargs: object) -> None:
        for weight in frozen_weights(self).values() if device is not None else ():
            weight.move(device)
        Layer._apply(self, func, device, *args, **kwargs)
        frozen_weights(self)

    def _state_dict_impl(self, *args: object, **kwargs: object) -> dict[str, Tensor]:
        # A parent's state_dict and set_state_dict both collect their tensors through this method.
        weights = frozen_weights(self)
        if paddle.in_dynamic_mode():
            entries = {name: weight.state_entry() for name, weight in weights.items()}
        else:  # jit.save keeps the packed form alone, as the program reads it
            parts = [part for weight in weights.values() for part in weight.exported_parts()]
            stored = [x for part in parts for x in (part.data, part.scales)]
            entries = {f"packed_{index}": x for index, x in enumerate(stored)}
        return Layer._state_dict_impl(_with_parameters(self, entries), *args, **kwargs)


class UnpackedForward(InstanceMethod):
    """The forward of a class that knows nothing of packing, run on a copy of the layer that has tensors."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.__wrapped__ = layer, MethodType(type(layer).forward, layer)

    owner = property(attrgetter("layer"))

    def run(self, /, *args: object, **kwargs: object) -> object:
        weights = frozen_weights(self.layer)
        for weight in weights.values():
            _check_not_trained(self.layer, weight)
        plain = _with_parameters(self.layer, {name: x.for_reading() for name, x in weights.items()})
        return type(plain).forward(plain, *args, **kwargs)


def _with_parameters(layer: Layer, tensors: Mapping[str, Tensor | None]) -> Layer:
    other = object.__new__(type(layer))
    vars(other).update({name: x for name, x in vars(layer).items() if name not in tensors})
    vars(other)["_parameters"] = {**layer._parameters, **tensors}
    return other


def freeze(layer: Layer, name: str, weight: FrozenWeight) -> None:
    """Puts `weight` in the place of the layer's parameter of that name."""
    frozen_weights(layer)
    layer._parameters[name] = None
    vars(layer).update({name: weight, "_dtype": None})
    if not isinstance(layer, PackedLayer):
        vars(layer).update({x: partial(getattr(PackedLayer, x), layer) for x in _BORROWED_METHODS})
        vars(layer).setdefault("forward", UnpackedForward(layer))


def thaw(layers: Iterable[Layer]) -> None:
    """Gives the layers ordinary parameters again, with the rounded values. An error changes none."""
    held = [(layer, frozen_weights(layer)) for layer in layers]
    values = {weight: weight.unpack() for _, weights in held for weight in weights.values()}
    for layer, weights in held:
        for name, weight in weights.items():
            setattr(layer, name, weight.restored(values[weight]))
            layer._dtype = weight.dtype
        for name in _BORROWED_METHODS:
            vars(layer).pop(name, None)
        if isinstance(vars(layer).get("forward"), UnpackedForward):
            del vars(layer)["forward"]
