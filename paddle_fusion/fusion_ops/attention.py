"""Attention with the signatures of Paddle's `flash_attention` and of PaddleNLP."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import FLOAT_DTYPES, UNKNOWN, count_up, dtype_name, size_of
from paddle_fusion.distributed import context_parallel_attention
from paddle_fusion.fusion_ops.groups import sequence_group
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.flashmask import visible_keys
from paddle_fusion.ops.head_padding import to_one_head_dim
from paddle_fusion.ops.softmax import masked_softmax
from paddle_fusion.rotary.config import field


@paddle.jit.not_to_static
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`attention` on [B, S, H, D] -> (output, the weights [B, H, S, K] before dropout, or None).

    `causal` is aligned bottom-right, so a decode step sees its whole cache.
    """
    dropout = dropout if training else 0.0
    if dropout and (fixed_seed_offset is not None or rng_name):
        raise ValueError(
            "fixed_seed_offset or rng_name is given; expected neither, since dropout follows paddle.seed"
        )
    output = attention(query, key, value, causal=causal, scale=softmax_scale, dropout=dropout)
    return output, _weights(query, key, None, causal, softmax_scale) if return_softmax else None


@paddle.jit.not_to_static
def fusion_flash_attention(
    query_states: Tensor,
    config: object,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None,
    output_attentions: bool,
    alibi: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    sequence_parallel: bool = False,
    reshard_layer: Callable[..., Tensor] | None = None,
    npu_is_casual: bool = False,
    skip_recompute: bool = False,
) -> Any:
    """PaddleNLP's attention: [B, S, H, D] -> [B, S, H * D], and with `output_attentions` the weights too.

    It is causal if there is no `attention_mask`, which has rank 4 and is bool (True keeps) or additive.
    `alibi` is a bias per key, [B, H, 1, K] or [B * H, 1, K]. Row indices are FlashMask's: causal, unless
    there are four per key. Mask, bias and indices all combine. `skip_recompute` changes no result.
    """
    q, k, v, indices = query_states, key_states, value_states, attn_mask_startend_row_indices
    for name, x in (("query_states", q), ("key_states", k), ("value_states", v)):
        checks.tensor(name, x, ranks=(4,))
    scale = max(q.shape[3], 1) ** -0.5 if q.shape[3] != v.shape[3] else None
    mask, causal = _mask(q, k, attention_mask, alibi, indices, npu_is_casual)
    checks.shape("key_states", k, [UNKNOWN, UNKNOWN, UNKNOWN, q.shape[3]], "with query_states' head size")
    padded = to_one_head_dim(q, k, v)  # latent attention's values are narrower than its keys
    if (degree := field(config, "context_parallel_degree", default=1)) > 1:
        if mask is not None or output_attentions:
            raise ValueError(
                f"config.context_parallel_degree is {degree}; expected plain causal attention with it: "
                "no attention_mask, alibi, row indices or output_attentions"
            )
        group = sequence_group(degree)
        output = context_parallel_attention(*padded, causal=True, scale=scale, group=group)
    else:
        output = attention(*padded, mask=mask, causal=causal, scale=scale)
    output = output if scale is None else output[..., : v.shape[3]]
    if reshard_layer is not None:  # from a share of the heads back to a share of the sequence
        output = reshard_layer(output, split_axis=1, concat_axis=2)
    output = output.flatten(2).flatten(0, 1) if sequence_parallel else output.flatten(2)
    return (output, _weights(q, k, mask, causal, scale)) if output_attentions else output


def _mask(
    q: Tensor, k: Tensor, mask: Tensor | None, alibi: Tensor | None, indices: Tensor | None, causal: bool
) -> tuple[Tensor | None, bool]:
    """`attention`'s mask and `causal`."""
    batch, length, heads, _ = q.shape
    scores = [batch, heads, length, k.shape[1]]
    bias = visible = None
    if mask is not None:
        checks.tensor("attention_mask", mask, ("bool", *FLOAT_DTYPES), (4,))
        checks.mask(mask, scores)
        bias, visible = (None, mask) if dtype_name(mask) == "bool" else (mask, None)
    if alibi is not None:
        checks.tensor("alibi", alibi, ranks=(2, 3, 4))
        if len(alibi.shape) < 4:
            if UNKNOWN not in (*scores, *alibi.shape) and math.prod(alibi.shape) != batch * heads * scores[3]:
                raise ValueError(
                    f"alibi has shape {list(alibi.shape)}; expected {[batch, heads, 1, scores[3]]}"
                )
            alibi = alibi.reshape([size_of(q, 0), heads, 1, -1])
        checks.mask(alibi, scores)
        bias = alibi if bias is None else widen(bias, q) + widen(alibi, q)
    if indices is None:
        causal = causal or mask is None
    else:
        causal_indices = list(getattr(indices, "shape", ()))[3:] != [4]
        shown = visible_keys(indices, size_of(q, 1), causal_indices, heads)
        if not (
            checks.agree(shown.shape[3], scores[3])
            and (shown.shape[0] == 1 or checks.agree(shown.shape[0], batch))
        ):
            raise ValueError(
                f"attn_mask_startend_row_indices has shape {list(indices.shape)}; "
                f"expected {batch} sequences of {scores[3]} keys"
            )
        visible, causal = shown if visible is None else visible & shown, causal or causal_indices
    if bias is None or visible is None:
        return visible if bias is None else bias, bool(causal)
    bias = widen(bias, q)
    return bias + masked_fill(paddle.zeros_like(visible, dtype=bias.dtype), ~visible, -math.inf), bool(causal)


@without_amp
def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    """The probabilities [B, H, S, K], which fused attention never forms."""
    heads, rows, keys = q.shape[2], size_of(q, 1), size_of(k, 1)
    grouped = widen(q).transpose([0, 2, 1, 3]).reshape([0, k.shape[2], heads // k.shape[2] * rows, 0])
    scores = paddle.matmul(grouped, widen(k).transpose([0, 2, 3, 1])).reshape([0, heads, rows, keys])
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if causal:
        ahead = count_up(keys, q) > count_up(rows, q).unsqueeze(1) + (keys - rows)
        scores = masked_fill(scores, ahead, -math.inf)
    return narrow(masked_softmax(scores, mask), q)
