"""Paddle's CUTLASS attention, for what FlashAttention cannot run: a V100 or T4, or float32."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.incubate.nn.attn_bias import LowerTriangularMask
from paddle.incubate.nn.memory_efficient_attention import memory_efficient_attention

from paddle_fusion.backends.vendor import constraints
from paddle_fusion.backends.vendor.attention import DenseKernel, dense_attention, join, zeros
from paddle_fusion.backends.vendor.ops import BuiltIn
from paddle_fusion.backends.vendor.packed import packed_attention
from paddle_fusion.core.kernel import Backend
from paddle_fusion.core.tensors import KERNEL_DTYPES, needs_gradient

_OP = BuiltIn("memory_efficient_attention", KERNEL_DTYPES, ("memory_efficient_attention_grad",))
_ALIGNMENT = 8  # of the head size, and of a mask's rows


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    if mask is not None and (spare := -k.shape[1] % _ALIGNMENT):
        k, v = (join([x, zeros(spare, 1, x)], 1) for x in (k, v))
        mask = join([mask, paddle.full_like(zeros(spare, 3, mask), -math.inf)], 3)
    bias = LowerTriangularMask() if causal else mask
    return memory_efficient_attention(q, k, v, bias, scale=scale, training=needs_gradient(q, k, v))


def _capable(call: Any) -> str | None:
    return constraints.compute_capability(8 if call.q.dtype == paddle.bfloat16 else 5, 0)(call)


# A first tile of keys that is all -inf makes its row NaN.
_DENSE = DenseKernel(
    _OP, _attend, mask="additive", mask_heads="all", lowest_bias=-3e4, grouped_heads=False, any_scale=True
)
_CONSTRAINTS = (_capable, constraints.FITS_GRID, constraints.head_dim(_ALIGNMENT))

_KERNELS = dense_attention(_DENSE, *_CONSTRAINTS) | packed_attention(_DENSE, None, *_CONSTRAINTS)
BACKEND = Backend("memory_efficient", ("gpu",), _KERNELS)
