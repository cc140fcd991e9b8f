"""RMSNorm and LayerNorm over the last axis, alone or after a residual add."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator, untraced


@untraced
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """x / sqrt(mean(x²) + eps) * (weight + weight_offset). An absent weight is 1."""
    return _RMS_NORM.run(x, weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(x + residual), x + residual). The sum is normalised before it is rounded."""
    return _ADD_RMS_NORM.run(x, residual, weight, eps)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    return _LAYER_NORM.run(x, weight, bias, eps)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Returns (layer_norm(x + residual), x + residual). The sum is normalised before it is rounded."""
    return _ADD_LAYER_NORM.run(x, residual, weight, bias, eps)


def _check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    checks.tensor("x", x)
    checks.per_channel("weight", weight, x.shape[-1])
    checks.per_channel("bias", bias, x.shape[-1])
    checks.number("eps", eps, 0)


def _check_add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    _check_layer_norm(x, weight, bias, eps)
    checks.like("residual", residual, "x", x)


def _check_rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    _check_layer_norm(x, weight, None, eps)
    checks.number("weight_offset", weight_offset)


def _check_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    _check_add_layer_norm(x, residual, weight, None, eps)


_RMS_NORM = Operator(_check_rms_norm)
_ADD_RMS_NORM = Operator(_check_add_rms_norm)
_LAYER_NORM = Operator(_check_layer_norm)
_ADD_LAYER_NORM = Operator(_check_add_layer_norm)
