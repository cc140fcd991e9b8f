"""The backend for Huawei Ascend NPUs."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.backends.vendor.attention import DenseKernel, dense_attention
from paddle_fusion.backends.vendor.constraints import HALF_DTYPES
from paddle_fusion.backends.vendor.norm import custom_norm
from paddle_fusion.backends.vendor.ops import CustomOp
from paddle_fusion.backends.vendor.packed import PackedKernel, ends, packed_attention
from paddle_fusion.backends.vendor.rope import HALF_SPLIT, rope_kernels, rotary_width
from paddle_fusion.backends.vendor.swiglu import swiglu_kernels
from paddle_fusion.core.kernel import Backend, require
from paddle_fusion.core.tensors import KERNEL_DTYPES

# The plugin's three generations of one op. All begin with q, k, v, a seed and a mask.
_DENSE_ONLY = "tensor tensor tensor tensor? tensor? float bool bool bool bool"
_LIST_OFFSETS = "tensor tensor tensor tensor? tensor? ints ints float bool bool bool bool bool"
_TENSOR_OFFSETS = "tensor tensor tensor tensor? tensor? tensor? tensor? float bool bool bool bool bool"

_ROPE = CustomOp("fused_rope", KERNEL_DTYPES, ("tensor tensor tensor",))
_FLASH = CustomOp("flash_attention_npu", HALF_DTYPES, (_DENSE_ONLY, _LIST_OFFSETS, _TENSOR_OFFSETS))
_WINDOW = 65536  # the kernel sees no further than this each way


def _rotate(cos: Tensor, sin: Tensor, interleaved: bool, *heads: Tensor) -> list[Tensor]:
    return [_ROPE(x, cos, sin)[0] for x in heads]


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, *offsets: Any) -> Tensor:
    dropout, return_softmax, is_test, is_triangle_upper_mask = 0.0, False, not paddle.is_grad_enabled(), False
    options = (dropout, causal, return_softmax, is_test, is_triangle_upper_mask)
    if _FLASH.signature == _DENSE_ONLY:
        return _FLASH(q, k, v, None, mask, *options)[0]
    return _FLASH(q, k, v, None, mask, *(offsets or (None, None)), *options, bool(offsets))[0]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    return _flash(q, k, v, mask, causal)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, q_lengths: list[int], k_lengths: list[int], causal: bool
) -> Tensor:
    offsets = (
        list(accumulate(lengths))
        if _FLASH.signature == _LIST_OFFSETS
        else ends(lengths, q, leading_zero=False)
        for lengths in (q_lengths, k_lengths)
    )
    return _flash(q, k, v, None, causal, *offsets)


def _packs(q: Tensor, q_lengths: list[int], k_lengths: list[int], causal: bool) -> bool:
    return _FLASH.signature != _DENSE_ONLY


_DENSE = DenseKernel(_FLASH, _attend, mask="true_blocks")
_FITS_WINDOW = require(
    lambda call: all(x.shape[call.layout.index("s")] <= _WINDOW for x in (call.q, call.k)),
    f"there are more tokens than the kernel's window of {_WINDOW}",
)
_KERNELS = {
    **custom_norm("rms_norm_npu", KERNEL_DTYPES, float32_weight_gradient=True),
    **swiglu_kernels(),
    **rope_kernels(_ROPE, _rotate, HALF_SPLIT, rotary_width(64)),
    **dense_attention(_DENSE, _FITS_WINDOW),
    **packed_attention(_DENSE, PackedKernel(_attend_packed, _packs), _FITS_WINDOW),
}
BACKEND = Backend("npu", ("npu",), _KERNELS)
