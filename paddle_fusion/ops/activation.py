"""Gated activations, and an activation after a bias."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator, untraced
from paddle_fusion.core.tensors import UNKNOWN

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu")


def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """silu(x) * y. With one input, its last axis is [gate | up]."""
    return _SWIGLU.run(x, y)


@untraced
def geglu(x: Tensor, y: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """gelu(x) * y, with `approximate` "tanh" or "none". With one input, its last axis is [gate | up]."""
    return _GEGLU.run(x, y, checks.lowered(approximate))


def bias_act(x: Tensor, bias: Tensor | None = None, activation: str = "gelu_tanh") -> Tensor:
    """activation(x + bias), for "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu"."""
    return _BIAS_ACT.run(x, bias, checks.lowered(activation))


def _check_swiglu(x: Tensor, y: Tensor | None) -> None:
    checks.tensor("x", x)
    if y is not None:
        checks.like("y", y, "x", x)
    elif x.shape[-1] != UNKNOWN and x.shape[-1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected an even last axis, [gate | up]")


def _check_geglu(x: Tensor, y: Tensor | None, approximate: str) -> None:
    _check_swiglu(x, y)
    checks.choice("approximate", approximate, ("tanh", "none"))


def _check_bias_act(x: Tensor, bias: Tensor | None, activation: str) -> None:
    checks.tensor("x", x)
    checks.per_channel("bias", bias, x.shape[-1])
    checks.choice("activation", activation, ACTIVATIONS)


_SWIGLU = Operator(_check_swiglu)
_GEGLU = Operator(_check_geglu)
_BIAS_ACT = Operator(_check_bias_act)
