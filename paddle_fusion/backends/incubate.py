"""Paddle's own fused ops, on NVIDIA GPUs, ROCm and Kunlunxin XPUs."""

from __future__ import annotations

from typing import Any

from paddle_fusion.backends.vendor import constraints
from paddle_fusion.backends.vendor.gpu_ops import gpu_kernels
from paddle_fusion.core.kernel import Backend, require
from paddle_fusion.core.tensors import needs_gradient


def _wide_backward_fits(call: Any) -> bool:
    wide = call.q.shape[-1] > 192 and needs_gradient(call.q, call.k, call.v)
    return not wide or constraints.capability_of(call.q) not in ((8, 6), (8, 9))


_KERNELS = gpu_kernels(
    constraints.on("gpu", constraints.compute_capability(8, 0)),
    constraints.on("gpu", constraints.head_dim(8, at_most=256)),
    constraints.on("gpu", require(_wide_backward_fits, "this card has no backward for head sizes above 192")),
    constraints.on("rocm", constraints.head_dim(8, at_most=256)),
    mask_heads="any",
)
BACKEND = Backend("incubate", ("gpu", "rocm", "xpu"), _KERNELS)
