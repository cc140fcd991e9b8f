"""Attention masks, as flags or offsets where possible."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.portable import either, flatten, masked_fill
from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import (
    count_up,
    moved_to_device_of,
    needs_gradient,
    size_of,
    to_device_of,
    values_are_cheap,
)
from paddle_fusion.core.used_operations import replaced_operation
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.serving import known_run
from paddle_fusion.nn.siglip import attention_and_weights
from paddle_fusion.ops.attention import attention, attention_varlen
from paddle_fusion.ops.flashmask import visible_keys

HIDDEN = -1e4  # the weakest value with which the libraries mask a key
ROW_INDICES = "attn_mask_startend_row_indices"
_PATTERN = "_paddle_fusion_pattern"  # the attribute in which a dense mask keeps its `_Pattern`


@dataclass(frozen=True)
class AttentionMask:
    """`attention`'s mask and causal flag, or else the `offsets` of the sequences in the flattened batch."""

    mask: Tensor | None = None
    causal: bool = False
    offsets: Tensor | None = None


def attend(q: Tensor, k: Tensor, v: Tensor, visible: AttentionMask, **options: Any) -> Tensor:
    """[B, S, H, D] -> [B, S, H * D]"""
    if visible.offsets is None:
        mask = visible.mask
        if mask is not None and needs_gradient(q, k, v):  # the caller may write to its own before backward
            mask = mask.clone()
        return flatten(attention(q, k, v, mask, causal=visible.causal, **options), 2)
    rows = (flatten(x, 0, 1) for x in (q, k, v))
    out = attention_varlen(*rows, visible.offsets, causal=visible.causal, **options)
    return out.reshape([*q.shape[:2], q.shape[2] * q.shape[3]])


@without_amp
def attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, visible: AttentionMask, scale: float | None
) -> tuple[Tensor, Tensor]:
    """`attend`, and the weights [B, H, S, keys] too."""
    if visible.offsets is not None:
        raise Declined("it gives the weights of packed sequences")
    mask = visible.mask
    if mask is not None and mask.dtype == paddle.bool:
        mask = masked_fill(mask.astype("float32") * 0, ~mask, -math.inf)
    if visible.causal:
        queries, keys = size_of(q, 1), size_of(k, 1)
        is_later = count_up(keys, q)[None] > count_up(queries, q)[:, None] + (keys - queries)
        later = moved_to_device_of(q, masked_fill(is_later.astype("float32"), is_later, -math.inf))
        mask = later if mask is None else widen(mask) + later
    k, v = (_repeated(x, q.shape[2]) for x in (k, v))
    out, weights = attention_and_weights(q, k, v, mask, scale)
    return flatten(out, 2), weights


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[2] == heads else widen(x).repeat_interleave(heads // x.shape[2], 2).astype(x.dtype)


class _Pattern(NamedTuple):
    """What a dense mask was found to be, and how to tell that it has not been written to since."""

    mask: AttentionMask
    values: Tensor  # a float32 copy, since `set_value` and `copy_` leave `inplace_version` as it is
    made_in: object  # a `known_run`, or None


def _pattern_of(additive: Tensor, queries: int) -> AttentionMask | None:
    pattern = getattr(additive, _PATTERN, None)
    if pattern is None:
        return None
    if additive.shape[2] != queries or not additive.stop_gradient:  # it broadcasts, or has a gradient
        return None
    is_untouched = pattern.made_in is not None and pattern.made_in is known_run()
    return pattern.mask if is_untouched or _still_holds(additive, pattern.values) else None


@without_amp
def _still_holds(additive: Tensor, values: Tensor) -> bool:
    now = additive.astype("float32")
    if values_are_cheap(now):
        return np.array_equal(now.numpy(), values.numpy())
    return now.shape == values.shape and (now != values).astype("float32").max().item() == 0


def mask_of(additive: Tensor | None, queries: int, keys: int, causal: bool) -> AttentionMask:
    if additive is None:
        return AttentionMask(causal=causal)
    if additive.shape[-1] != keys:
        return AttentionMask(additive[..., :keys], causal)
    return _pattern_of(additive, queries) or AttentionMask(additive, causal)


def defeats_causal_mask(additive: Tensor | None, queries: int) -> bool:
    """Whether the mask may hide from some query every key up to its own, or outweigh a causal mask."""
    if additive is None or _pattern_of(additive, queries):
        return False
    values = additive.astype("float32")
    most, least_first = paddle.stack([values.max(), values[..., 0].min()]).tolist()  # one wait for the device
    if most > -HIDDEN / 2:
        return True
    if least_first > HIDDEN / 2:  # all see the first key
        return False
    if queries > 1:  # the mask may be wider than the keys, so take the first keys to be the queries' own
        values = values[..., :queries]
    visible = masked_fill(values, _later(queries, values), -math.inf)
    return not visible.max(axis=-1).min().item() > HIDDEN / 2


def _later(queries: int, mask: Tensor) -> Tensor:
    """[queries, keys]: True where a key comes after the query."""
    keys = np.arange(mask.shape[-1], dtype="int32")
    return to_device_of(mask, keys) > to_device_of(mask, keys[-queries:, None])


@dataclass(frozen=True)
class Decoder:
    """For a stack of blocks, whose method `make_mask` builds the dense mask for one pass through them."""

    make_mask: str = "_prepare_decoder_attention_mask"

    def plan(self, layer: Layer, plan: Plan) -> str:
        method = inspect.getattr_static(type(layer), self.make_mask, None)
        if not isinstance(method, FunctionType | staticmethod | classmethod):  # ours would hide `cache_clear`
            raise Declined(f"it has no plain method {self.make_mask}")
        plan.replace(layer, **{self.make_mask: _with_pattern})
        return "attention skips what a causal mask hides"


def _with_pattern(
    stack: Layer, original: Callable[..., Tensor], /, *args: object, **kwargs: object
) -> Tensor:
    dense = original(*args, **kwargs)
    return dense if replaced_operation() else _marked(dense)


@without_amp
def _marked(dense: Tensor) -> Tensor:
    """If the mask turns out to be causal, with padding that leaves the first key, it is marked as such."""
    is_additive = (
        isinstance(dense, Tensor) and dense.is_dense() and dense.ndim == 4 and dense.is_floating_point()
    )
    if is_additive and dense.stop_gradient and 0 not in dense.shape and dense.shape[2] <= dense.shape[3]:
        values = dense.astype("float32")
        last = values[:, :, -1:]
        hidden = either(_later(dense.shape[2], dense), last <= HIDDEN)
        stray = paddle.where(
            hidden, masked_fill(paddle.ones_like(values), values < 6 * HIDDEN, 0.0), values.abs()
        )
        summary = paddle.stack([stray.max(), last[..., 0].min(), last.min()])
        most_stray, least_first, least = summary.tolist()  # one wait for the device
        if most_stray == 0 and least_first > HIDDEN:
            keep = None if least > HIDDEN else last > HIDDEN
            setattr(dense, _PATTERN, _Pattern(AttentionMask(keep, causal=True), values.clone(), known_run()))
    return dense


def mask_of_row_indices(
    indices: Tensor, causal: bool, q: Tensor, heads: int, packable: bool, penalty: float | None = None
) -> AttentionMask:
    """For FlashMask indices and queries `q` [batch, length, ...].

    One index per key implies `causal` and four rule it out, as in PaddleFormers.
    A `penalty` is subtracted from hidden keys' scores, so a query that sees none, as padding does, sees all.
    """
    indices = indices.unsqueeze(-1) if indices.ndim == 3 else indices
    causal = {1: True, 4: False}.get(indices.shape[-1], causal)
    batch, length = q.shape[:2]
    if packable and paddle.in_dynamic_mode() and indices.shape == [batch, 1, length, 1 if causal else 2]:
        offsets = _document_offsets(indices.numpy()[:, 0])
        if offsets is not None:
            return AttentionMask(causal=causal, offsets=paddle.to_tensor(offsets, "int32", indices.place))
    visible = visible_keys(indices, size_of(q, 1), causal, heads)
    return AttentionMask(visible if penalty is None else (visible.astype("float32") - 1) * penalty)


def _document_offsets(indices: np.ndarray) -> np.ndarray | None:
    """If indices [B, S, n] give each key its document's end (and start), where those documents begin."""
    batch, length, count = indices.shape
    if not indices.size or indices.min() < 0 or indices.max() > length:
        return None
    flat = (indices + length * np.arange(batch)[:, None, None]).reshape(-1, count)
    offsets = np.unique([0, *np.unique(flat[:, 0])])
    bounds = np.stack([offsets[1:], offsets[:-1]], axis=1)[:, :count]
    return offsets if np.array_equal(flat, bounds.repeat(np.diff(offsets), axis=0)) else None
