"""The rules that describe attention layers to `patch`: their projections, rotary tables, mask and cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations.forms import tables as rotary
from paddle_fusion.integrations.forms.attention import FusedAttention
from paddle_fusion.integrations.forms.form import Call, Declined, setting
from paddle_fusion.integrations.forms.linears import present, shape_of
from paddle_fusion.integrations.forms.masks import (
    AttentionMask,
    mask_of,
)
from paddle_fusion.integrations.forms.norms import FusedNorm
from paddle_fusion.integrations.forms.past import Past, is_cache_object
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify.probes import CacheObject, GrowingCache
from paddle_fusion.integrations.verify.twin import ROTARY

_INPUTS = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("qkv",), ("wq", "wk", "wv"), ("query_key_value",)
_OUTPUTS = "o_proj", "out_proj", "proj", "wo", "dense"
_HEAD_NORMS = ("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"), ("query_layernorm", "key_layernorm")
PROJECTIONS = [(*inputs, output) for inputs in _INPUTS for output in _OUTPUTS]


@dataclass(frozen=True)
class DecoderAttention:
    """For self-attention with RoPE and a cache, which is an object or a (k, v) pair in `cache_layout`.

    `tables(layer, argument)` gives (cos, sin) from the argument named `positions`. A layer that differs in
    more overrides one of the short methods below `forms`; `call` has its arguments by name.
    """

    positions: str = "position_embeddings"
    tables: rotary.TableReader = rotary.as_given
    interleaved: bool = False
    cache_layout: str = "bshd"

    # For probes. None stands for a pair of tensors.
    caches: ClassVar[tuple[Callable[[], CacheObject] | None, ...]] = (None, GrowingCache)

    def plan(self, layer: Layer, plan: Plan) -> str:
        if self.positions == "position_ids":  # we could not check what `tables` gets from the rotary layer
            raise Declined(f"its rule names position_ids; with no rule, patch calls its {ROTARY} itself")
        return fuse_attention(layer, plan, self.forms(layer))

    def forms(self, layer: Layer) -> list[FusedAttention]:
        """One for each scale, grouping and causality that the layer may have."""
        (*inputs, output), size = present(layer, *PROJECTIONS), rotary.head_dim_of(layer)
        heads = shape_of(layer, output)[0] // size
        kv_heads = (sum(shape_of(layer, name)[1] for name in inputs) // size - heads) // 2
        if kv_heads < 1:
            raise Declined(f"its projections do not divide into heads of {size}")
        scales = [setting(layer, name) for name in ("scaling", "scale", "softmax_scale")]
        scales = [*(float(x) for x in scales if isinstance(x, float) and _is_testable(x, size)), None]
        groups = dict.fromkeys([1, kv_heads if len(inputs) == 1 else 1])
        return [
            FusedAttention(self, tuple(inputs), output, heads, kv_heads, size, count, scale, causal, packed)
            for count, scale, packed, causal in product(groups, scales, (False, True), (False, True))
        ]

    def own_tables(self, layer: Layer, call: Call, qkv: Tensor) -> rotary.Source:
        """The rotary tables as the layer has them."""
        return call[self.positions]

    def at_positions(self, tables: rotary.Source, call: Call) -> rotary.Source:
        """Their rows for the tokens of this call."""
        return tables

    def read_tables(self, layer: Layer, source: rotary.Source, qkv: Tensor) -> rotary.Tables:
        return self.tables(layer, source)

    def sight(self, layer: Layer, call: Call, qkv: Tensor, keys: int, packable: bool) -> AttentionMask:
        """Which of `keys` keys each query sees. It may have offsets only if `packable`."""
        return mask_of(call.get("attention_mask"), qkv.shape[1], keys, call.causal)

    def takes(self, cache: object) -> bool:
        """Whether a cache object may be of this class."""
        return hasattr(cache, "update")

    def accepts(self, layer: Layer, call: Call) -> bool:
        """Otherwise the layer's own forward takes this call."""
        return True

    def past(self, layer: Layer, call: Call) -> Past | None:
        """The pair of earlier keys and values, if it can be had without a change to the cache."""
        return None if is_cache_object(past := call.get("past_key_value")) else past

    def holds_tokens(self, layer: Layer, call: Call) -> bool:
        return call.get("past_key_value") is not None

    def caches_in_place(self, layer: Layer, call: Call) -> bool:
        return "cache" in call.convention.results and not is_cache_object(call.get("past_key_value"))

    def keep(self, layer: Layer, call: Call, pair: Past) -> Past | None:
        """Hands over the pair that the in-place cache now holds."""
        return pair

    def extend(self, layer: Layer, call: Call, k: Tensor, v: Tensor) -> Past:
        """All keys and values, given the new ones, where the cache is not in place."""
        if is_cache_object(call.get("past_key_value")):
            cache: CacheObject = call["past_key_value"]
            if (keys := call.convention.cache_extras) is None:
                return cache.update(k, v, layer.layer_idx)
            tables = zip(
                ("cos", "sin"), call.tables if isinstance(call.tables, list | tuple) else (), strict=False
            )
            extras = {"cache_position": call.get("cache_position"), **dict(tables)}
            return cache.update(k, v, layer.layer_idx, {key: extras.get(key) for key in keys})
        if (past := self.past(layer, call)) is None:
            return k, v
        axis = self.cache_layout.index("s")
        return paddle.concat([past[0], k], axis), paddle.concat([past[1], v], axis)


@dataclass(frozen=True)
class VisionAttention:
    """For self-attention with no cache, over [B, S, width] or over [tokens, width] cut up by `cu_seqlens`."""

    positions: str = "rope_emb"
    tables: rotary.TableReader = rotary.as_given

    def plan(self, layer: Layer, plan: Plan) -> str:
        return DecoderAttention(self.positions, self.tables).plan(layer, plan)


def fuse_attention(layer: Layer, plan: Plan, forms: list[FusedAttention]) -> str:
    return plan.fuse(layer, with_head_norms(layer, plan, forms))


def with_head_norms(layer: Layer, plan: Plan, forms: list[FusedAttention]) -> list[FusedAttention]:
    """The forms also get the layer's norms of q and k, if both are verified to be one RMSNorm of a head."""
    for names in _HEAD_NORMS:
        q, k = (plan.form_of(layer._sub_layers.get(name)) for name in names)
        if isinstance(q, FusedNorm) and q == k and not q.centred:
            forms = [replace(form, norm_names=names, norm=q) for form in forms]
    return forms


def _is_testable(scale: float, head_dim: int) -> bool:
    """Far from 1 / sqrt(head_dim), a probe's softmax is uniform or one-hot, and so hides a wrong scale."""
    return 1 / 32 <= abs(scale) * head_dim**0.5 <= 32
