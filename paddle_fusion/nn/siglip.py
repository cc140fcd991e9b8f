"""SigLIP's self-attention, as vision towers such as MiniCPM-V's use it."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.core.tensors import UNKNOWN, dtype_name, is_empty, needs_gradient, values_are_cheap
from paddle_fusion.nn.model_linears import pack_linears, project
from paddle_fusion.nn.packed import compute_dtype_of
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.linear import has_half_matmul
from paddle_fusion.ops.merged_qkv import split_merged
from paddle_fusion.ops.softmax import masked_softmax_
from paddle_fusion.rotary.config import field


class SiglipAttention(paddle.nn.Layer):
    """Multi-head self-attention with SigLIP's checkpoint keys: q_proj, k_proj, v_proj and out_proj.

    Give the sizes, or one config (object or dict) with `hidden_size`, `num_attention_heads` and,
    optionally, `attention_dropout`. The three projections run as one.
    """

    def __init__(self, hidden_size: Any, num_heads: int | None = None, dropout: float = 0.0) -> None:
        if num_heads is None:
            hidden_size, num_heads, dropout = _read_config(hidden_size, dropout)
        checks.sizes(hidden_size=hidden_size, num_heads=num_heads)
        checks.number("dropout", dropout, 0)
        if hidden_size % num_heads:
            raise ValueError(f"num_heads is {num_heads}; expected a divisor of hidden_size, {hidden_size}")
        if dropout >= 1:
            raise ValueError(f"dropout is {dropout}; expected a probability below 1")
        super().__init__()
        self.embed_dim, self.num_heads, self.dropout = hidden_size, num_heads, dropout
        self.head_dim = hidden_size // num_heads
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (
            Linear(hidden_size, hidden_size) for _ in range(4)
        )

    def pack(self, weight_dtype: str | None = None, compute_dtype: str | None = None) -> SiglipAttention:
        """Keeps the four weights packed and frozen, as `FusedLinear` does. Checkpoints stay as they were.

        `compute_dtype` also holds for the attention.
        """
        pack_linears(list(self.children()), weight_dtype, compute_dtype)
        return self

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool = False,
        norm: paddle.nn.Layer | None = None,  # not keyword-only: Paddle 3.0's to_static loses such defaults
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """[B, S, hidden] -> (output, weights [B, H, S, S] or None).

        `attention_mask` broadcasts to [B, H, S, S], and is additive or bool (True keeps). `norm` and
        `residual` are as in `FusedLinear`: one comes before the layer, and the other is added to its output.
        """
        checks.tensor("hidden_states", hidden_states)
        checks.shape(
            "hidden_states", hidden_states, [UNKNOWN, UNKNOWN, self.embed_dim], "the layer's width last"
        )
        q_proj, k_proj, v_proj, out_proj = map(
            self._sub_layers.get, ("q_proj", "k_proj", "v_proj", "out_proj")
        )
        q, k, v = split_heads(project([q_proj, k_proj, v_proj], hidden_states, None, norm), self.num_heads)
        dropout = self.dropout if self.training else 0.0
        if output_attentions:
            context, weights = attention_and_weights(q, k, v, attention_mask, dropout=dropout)
        else:
            compute_dtype = compute_dtype_of(q_proj)
            context, weights = (
                attention(q, k, v, attention_mask, dropout=dropout, compute_dtype=compute_dtype),
                None,
            )
        return project([out_proj], context.flatten(2), residual), weights


def attention_and_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None = None, dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    """[B, S, H, D] -> the output [B, S, H, D] and the weights [B, H, S, keys]"""
    dtype = dtype_name(q)
    # Unscaled scores can overflow float16, and not every device has a 16-bit matmul.
    wide = "float32" if dtype == "float16" or (dtype == "bfloat16" and not has_half_matmul(q)) else dtype
    q, k, v = (x.astype(wide).transpose([0, 2, 1, 3]) for x in (q, k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    weights = masked_softmax_(paddle.matmul(q, k, transpose_y=True), mask, scale=scale)
    if dropout:
        weights = paddle.nn.functional.dropout(weights, dropout)
    returned = weights.astype(dtype)
    if needs_gradient(returned):  # the output's gradient must pass through the weights that the caller gets
        weights = returned.astype(wide)
    return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).astype(dtype), returned


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """[B, S, 3 * hidden] -> q, k and v, each [B, S, heads, D]"""
    if not values_are_cheap(qkv) or is_empty(qkv) or needs_gradient(qkv):
        return split_merged(qkv, heads, heads, 1)
    views = qkv.reshape([0, 0, 3, heads, -1])
    return views[:, :, 0], views[:, :, 1], views[:, :, 2]  # the CPU's kernel reads them in place


def _read_config(config: object, dropout: float) -> tuple[int, int, float]:
    hidden_size, num_heads = field(config, "hidden_size"), field(config, "num_attention_heads")
    if hidden_size is None or num_heads is None:
        raise TypeError(
            f"hidden_size is {config!r} and num_heads is missing; "
            "expected both, or one config with hidden_size and num_attention_heads"
        )
    return hidden_size, num_heads, field(config, "attention_dropout", default=dropout)
