"""RMSNorm under PaddleX's two names. Dispatch picks the kernel, so `use_fast_ln` changes no result."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.ops.norm import rms_norm


def fusion_rms_norm(
    hidden_states: Tensor, weight: Tensor, variance_epsilon: float, use_fast_ln: bool = False
) -> Tensor:
    """`rms_norm` over the last axis, in the dtype of `hidden_states`."""
    return rms_norm(hidden_states, weight, variance_epsilon)


def rms_norm_fused(x_in: Tensor, w: Tensor, eps: float, use_fast_ln: bool = False) -> Tensor:
    """`rms_norm` over the last axis, in the dtype of `x_in`. Needs neither `fused_ln` nor `fast_ln`."""
    return rms_norm(x_in, w, eps)
