"""The Intel Gaudi backend: Paddle's fused ops, within the plugin's constraints. None has a gradient."""

from __future__ import annotations

from paddle import Tensor
from paddle.incubate.nn import functional as incubate

from paddle_fusion.backends.vendor.attention import DenseKernel, dense_attention
from paddle_fusion.backends.vendor.norm import built_in_norm
from paddle_fusion.backends.vendor.ops import BuiltIn
from paddle_fusion.backends.vendor.packed import packed_attention
from paddle_fusion.backends.vendor.rope import HALF_SPLIT, rope_kernels
from paddle_fusion.backends.vendor.swiglu import swiglu_kernels
from paddle_fusion.core.kernel import Backend, no_gradient
from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.tensors import KERNEL_DTYPES

_ROPE = BuiltIn("fused_rotary_position_embedding", KERNEL_DTYPES)
_SDPA = BuiltIn("fused_dot_product_attention", KERNEL_DTYPES)


def _rotate(cos: Tensor, sin: Tensor, interleaved: bool, *heads: Tensor) -> list[Tensor]:
    """One tensor a call, heads first. True is half-split here, unlike on a GPU; False varies by version."""
    cos, sin, *inputs = (relayout(x, "bshd", "bhsd") for x in (cos, sin, *heads))
    outputs = (
        incubate.fused_rotary_position_embedding(x, sin=sin, cos=cos, use_neox_rotary_style=True)[0]
        for x in inputs
    )
    return [relayout(x, "bhsd", "bshd") for x in outputs]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    return incubate.fused_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=causal, scaling_factor=scale, training=False
    )


_DENSE = DenseKernel(_SDPA, _attend, mask="additive", grouped_heads=False, any_scale=True)

_KERNELS = {
    **built_in_norm(no_gradient()),
    # Older plugins write no output for the one-input form.
    **swiglu_kernels(no_gradient(), two_inputs_only=True),
    **rope_kernels(_ROPE, _rotate, no_gradient(), HALF_SPLIT),
    **dense_attention(_DENSE, no_gradient()),
    **packed_attention(_DENSE, None, no_gradient()),
}
BACKEND = Backend("intel_hpu", ("intel_hpu",), _KERNELS)
