"""The backend for Enflame GCUs. None of its ops has a gradient."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.backends.vendor.attention import DenseKernel, count, dense_attention
from paddle_fusion.backends.vendor.norm import custom_norm
from paddle_fusion.backends.vendor.ops import CustomOp
from paddle_fusion.backends.vendor.packed import packed_attention
from paddle_fusion.backends.vendor.rope import HALF_SPLIT, rope_kernels
from paddle_fusion.backends.vendor.swiglu import swiglu_kernels
from paddle_fusion.core.kernel import Backend, no_gradient
from paddle_fusion.core.portable import copy

_DTYPES = ("float32", "float16")
_OLD_ROPE = "tensor tensor tensor tensor bool"  # newer plugins also take the head size
_ROPE = CustomOp("fused_rotary_embedding_gcu", _DTYPES, (_OLD_ROPE, f"{_OLD_ROPE} long"))
_FLASH = CustomOp(
    "fused_sdp_flash_attention_gcu", ("float16",), ("tensor tensor tensor tensor? float bool bool",)
)


def _rotate(cos: Tensor, sin: Tensor, interleaved: bool, *heads: Tensor) -> list[Tensor]:
    """The op's table has one angle for a pair of channels, and ours one for each: a call for each half."""
    batch, length, _, width = heads[0].shape
    positions = count(0, length, cos).expand([batch, length])
    q, k = heads if len(heads) == 2 else (heads[0], heads[0])
    head_size = () if _ROPE.signature == _OLD_ROPE else (width,)
    halves = []
    for half in (slice(width // 2), slice(width // 2, width)):
        table = paddle.concat([cos[0, :, 0, half], sin[0, :, 0, half]], axis=1)
        is_neox = True  # half-split
        # It overwrites its inputs.
        rotated = _ROPE(copy(q), copy(k), table, positions, is_neox, *head_size)
        halves.append([x[:, :, :, half] for x in rotated[: len(heads)]])
    return [paddle.concat(pair, axis=3) for pair in zip(*halves, strict=True)]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    dropout, is_test = 0.0, True
    return _FLASH(q, k, v, mask, dropout, causal, is_test)[0]


_DENSE = DenseKernel(
    _FLASH, _attend, mask="additive", mask_heads="one", mask_required=True, grouped_heads=False
)

_KERNELS = {
    **custom_norm("rms_norm_gcu", _DTYPES, no_gradient()),
    **swiglu_kernels(no_gradient()),
    **rope_kernels(_ROPE, _rotate, no_gradient(), HALF_SPLIT),
    **dense_attention(_DENSE, no_gradient()),
    **packed_attention(_DENSE, None, no_gradient()),
}
BACKEND = Backend("gcu", ("gcu",), _KERNELS)
