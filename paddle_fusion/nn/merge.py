"""Fuses projections that share an input, such as Q, K and V, without changing the model's forward."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import is_empty, needs_gradient, untraced
from paddle_fusion.nn.model_linears import PackedLinear, merged_operands, use_our_kernel, why_not_plain
from paddle_fusion.nn.packed import weight_of
from paddle_fusion.ops.linear import linear

Model = TypeVar("Model", bound=paddle.nn.Layer)

# Per group: (input, its version, outputs not yet asked for). It lives for one call of the parent's forward.
_pending: ContextVar[dict[_Group, tuple[Tensor, int, dict[int, Tensor]]] | None] = ContextVar(
    "pending", default=None
)


def merge_qkv(model: Model) -> Model:
    """Computes q_proj, k_proj and v_proj in one kernel call, in every layer that has all three.

    The model is changed in place and returned. Its parameters and checkpoints stay as they were, and it
    still trains. Projections that are not plain Linears, or that read different inputs, run one by one.
    """
    return _merge(model, ("q_proj", "k_proj", "v_proj"))


def merge_gate_up(model: Model) -> Model:
    """As `merge_qkv`, for gate_proj and up_proj."""
    return _merge(model, ("gate_proj", "up_proj"))


def is_merged(layer: paddle.nn.Layer) -> bool:
    return isinstance(layer, PackedLinear) and layer.merged_with is not None


class _Group:
    """The first projection called computes all; each other takes its share once, if its input is the same."""

    def __init__(self, parent: paddle.nn.Layer, names: tuple[str, ...]) -> None:
        self.layers = parent._sub_layers
        self.names = names
        self.worthwhile = True  # until outputs go unused, as in cross-attention

    @untraced
    def output(self, layer: PackedLinear, x: Tensor) -> Tensor | None:
        pending = _pending.get()
        if pending is None or not self.worthwhile or not isinstance(x, Tensor):
            return None
        if (operands := merged_operands([self.layers[name] for name in self.names])) is None:
            return None
        weights, biases = operands
        # The gradient kernels take one weight at a time, so merging would gain nothing.
        if is_empty(x) or needs_gradient(x, *[weight.data for weight in weights], *biases):
            return None
        if self in pending:
            source, version, outputs = pending[self]
            if source is x and version == x.inplace_version and id(layer) in outputs:
                return outputs.pop(id(layer))
            if outputs:
                return None
        members = [id(self.layers[name]) for name in self.names]
        if id(layer) not in members or len(weights) != len(members):
            return None
        parts = paddle.split(linear(x, operands), [weight.out_features for weight in weights], axis=-1)
        outputs = dict(zip(members, parts, strict=True))
        pending[self] = (x, x.inplace_version, outputs)
        return outputs.pop(id(layer))


def _scoped(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's unbound forward, with outputs shared for the length of each call and no longer."""

    @functools.wraps(forward)
    def scoped(self: paddle.nn.Layer, *args: object, **kwargs: object) -> Any:
        pending: dict[_Group, Any] = {}
        token = _pending.set(pending)
        try:
            result = type(self).forward(self, *args, **kwargs)
        finally:
            _pending.reset(token)
        for group, (_, _, unused) in pending.items():
            group.worthwhile = not unused
        return result

    scoped.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]  # to_static reads it
    return scoped


def _merge(model: Model, names: tuple[str, ...]) -> Model:
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is of type {type(model).__name__}; expected a paddle.nn.Layer")
    for parent in model.sublayers(include_self=True):
        layers = [parent._sub_layers.get(name) for name in names]
        if any(why_not_plain(layer) or is_merged(layer) for layer in layers):
            continue
        if len(set(layers)) < len(layers) or len({weight_of(x).shape[0] for x in layers}) > 1:
            continue
        if "forward" not in parent.__dict__:  # one that `patch` or `to_static` put there stays
            parent.forward = MethodType(_scoped(type(parent).forward), parent)
        group = _Group(parent, names)
        for layer in layers:
            use_our_kernel(layer)
            layer.merged_with = group
    return model
