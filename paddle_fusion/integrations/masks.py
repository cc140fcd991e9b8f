"""Who sees whom, said without a [queries, keys] matrix wherever that is possible."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import count_up
from paddle_fusion.integrations.form import Declined
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.ops.attention import attention, attention_varlen
from paddle_fusion.ops.flashmask import visible_keys

ROW_INDICES = "attn_mask_startend_row_indices"
_HIDDEN = -1e4  # a score this far down has no weight left in float32


@dataclass(frozen=True)
class AttentionMask:
    """`attention`'s mask and causal flag, or else the `offsets` of the sequences in the flattened batch."""

    mask: Tensor | None = None
    causal: bool = False
    offsets: Tensor | None = None


Sight = AttentionMask  # the name under which an override of `DecoderAttention.sight` may import it


def attend(q: Tensor, k: Tensor, v: Tensor, visible: AttentionMask, **options: Any) -> Tensor:
    """[B, S, H, D] -> [B, S, H * D]"""
    if visible.offsets is None:
        return attention(q, k, v, visible.mask, causal=visible.causal, **options).flatten(2)
    rows = (x.flatten(0, 1) for x in (q, k, v))
    out = attention_varlen(*rows, visible.offsets, causal=visible.causal, **options)
    return out.reshape([*q.shape[:2], q.shape[2] * q.shape[3]])


def mask_of(additive: Tensor | None, keys: int, causal: bool) -> AttentionMask:
    if additive is None:
        return AttentionMask(causal=causal)
    version, pattern = vars(additive).get("pattern", (None, None))
    if version == additive.inplace_version and additive.shape[-1] == keys:
        return pattern
    return AttentionMask(additive if additive.shape[-1] == keys else additive[..., :keys], causal)


def sees_nothing(additive: Tensor | None, queries: int) -> bool:
    """Whether the mask hides from some query every key up to its own."""
    if additive is None or "pattern" in vars(additive):
        return False
    return not (_causal(queries, additive) & (additive.astype("float32") > _HIDDEN)).any(axis=-1).all()


def _causal(queries: int, mask: Tensor) -> Tensor:
    keys = count_up(mask.shape[-1], mask)
    return keys <= keys[-queries:, None]


@dataclass(frozen=True)
class Decoder:
    """For a stack of blocks, whose method `make_mask` builds the dense mask for one pass through them."""

    make_mask: str = "_prepare_decoder_attention_mask"

    def plan(self, layer: Layer, plan: Plan) -> str:
        if not hasattr(layer, self.make_mask):
            raise Declined(f"it has no {self.make_mask}")
        plan.replace(layer, **{self.make_mask: _with_pattern})
        return "attention skips what a causal mask hides"


def _with_pattern(stack: Layer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """If the mask turns out to be causal, with padding that leaves the first key, it is marked as such."""
    dense = original(*args, **kwargs)
    if isinstance(dense, Tensor) and dense.ndim == 4 and dense.is_floating_point():
        values = dense.astype("float32")
        keep = values[:, :, -1:] > _HIDDEN
        as_expected = paddle.where(
            _causal(dense.shape[2], dense) & keep, values.abs() <= 0, values < 6 * _HIDDEN
        )
        if dense.shape[2] <= dense.shape[3] and as_expected.all() & keep[..., 0].all():
            dense.pattern = dense.inplace_version, AttentionMask(None if keep.all() else keep, causal=True)
    return dense


def mask_of_row_indices(
    indices: Tensor, causal: bool, shape: tuple[int, int, int], packable: bool
) -> AttentionMask:
    """For FlashMask indices and queries of `shape` (batch, length, heads).

    One index per key implies `causal` and four rule it out, as in PaddleFormers.
    """
    batch, length, heads = shape
    indices = indices.unsqueeze(-1) if indices.ndim == 3 else indices
    causal = {1: True, 4: False}.get(indices.shape[-1], causal)
    if packable and indices.shape == [batch, 1, length, 1 if causal else 2]:
        offsets = _document_offsets(indices.numpy()[:, 0])
        if offsets is not None:
            return AttentionMask(causal=causal, offsets=paddle.to_tensor(offsets, "int32", indices.place))
    return AttentionMask(visible_keys(indices, length, causal, heads))


def _document_offsets(indices: np.ndarray) -> np.ndarray | None:
    """If indices [B, S, n] give each key its document's end (and start), where those documents begin."""
    batch, length, count = indices.shape
    if not indices.size or indices.min() < 0 or indices.max() > length:
        return None
    flat = (indices + length * np.arange(batch)[:, None, None]).reshape(-1, count)
    offsets = np.unique([0, *np.unique(flat[:, 0])])
    bounds = np.stack([offsets[1:], offsets[:-1]], axis=1)[:, :count]
    return offsets if np.array_equal(flat, bounds.repeat(np.diff(offsets), axis=0)) else None
