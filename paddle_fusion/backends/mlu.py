"""The backend for Cambricon MLUs. It has no SwiGLU kernel."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.backends.vendor.attention import DenseKernel, dense_attention
from paddle_fusion.backends.vendor.constraints import head_dim
from paddle_fusion.backends.vendor.gpu_ops import flash_attn
from paddle_fusion.backends.vendor.norm import custom_norm
from paddle_fusion.backends.vendor.ops import BuiltIn, CustomOp
from paddle_fusion.backends.vendor.packed import packed_attention
from paddle_fusion.backends.vendor.rope import HALF_SPLIT, rope_kernels
from paddle_fusion.core.kernel import Backend

_DTYPES = ("float32", "float16")
_ROPE = CustomOp("fused_rope", _DTYPES, ("tensor tensor tensor",))
_FLASH = BuiltIn("flash_attn", ("float16",), ("flash_attn_grad",))


def _rotate(cos: Tensor, sin: Tensor, interleaved: bool, *heads: Tensor) -> list[Tensor]:
    cos, sin = cos.clone(), sin.clone()  # the op reshapes them in place, to [S, D], which it also accepts
    return [_ROPE(x, cos, sin)[0] for x in heads]


# The kernel accepts a mask and ignores it. Its unpadded form needs equal lengths, which are a dense batch.
_DENSE = DenseKernel(_FLASH, flash_attn, mask=None, grouped_heads=False)
_HEAD_DIM = head_dim(8, at_most=128)

_KERNELS = {
    **custom_norm("rms_norm_mlu", _DTYPES),
    **rope_kernels(_ROPE, _rotate, HALF_SPLIT),
    **dense_attention(_DENSE, _HEAD_DIM),
    **packed_attention(_DENSE, None, _HEAD_DIM),
}
BACKEND = Backend("mlu", ("mlu",), _KERNELS)
