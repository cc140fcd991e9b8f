"""The form of self-attention, and the rules that describe a layer to it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations import tables as rotary
from paddle_fusion.integrations.form import Call, Declined, Form, Signature
from paddle_fusion.integrations.linears import present, shape_of
from paddle_fusion.integrations.masks import ROW_INDICES, AttentionMask, attend, mask_of, sees_nothing
from paddle_fusion.integrations.norms import FusedNorm
from paddle_fusion.integrations.past import cache_after, pair_of
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.probes import GrowingCache, Probe, Tokens
from paddle_fusion.nn.model_linears import project
from paddle_fusion.nn.packed import compute_dtype_of
from paddle_fusion.ops.head_norms import HeadNorms
from paddle_fusion.ops.merged_qkv import split_merged
from paddle_fusion.ops.rope import rope_qkv

_INPUTS = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("qkv",), ("wq", "wk", "wv"), ("query_key_value",)
_OUTPUTS = "o_proj", "out_proj", "proj", "wo", "dense"
_HEAD_NORMS = ("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"), ("query_layernorm", "key_layernorm")
PROJECTIONS = [(*inputs, output) for inputs in _INPUTS for output in _OUTPUTS]
# Probes set all of these, so a layer that makes more of one than the form does is found out.
_ARGUMENTS: tuple[str, ...] = ("attention_mask", "past_key_value", "use_cache", "cu_seqlens", ROW_INDICES)
_ARGUMENTS += ("position_ids", "cache_position", "token_type_ids", "batch_size", "return_dict")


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
    caches: ClassVar[tuple[Callable[[], Any] | None, ...]] = (None, GrowingCache)

    def plan(self, layer: Layer, plan: Plan) -> str:
        return fuse_attention(layer, plan, self.forms(layer))

    def forms(self, layer: Layer) -> list[Form]:
        """One for each scale, grouping and causality that the layer may have."""
        names, size = present(layer, *PROJECTIONS), rotary.head_dim_of(layer)
        heads = shape_of(layer, names[-1])[0] // size
        kv_heads = (sum(shape_of(layer, name)[1] for name in names[:-1]) // size - heads) // 2
        if kv_heads < 1:
            raise Declined(f"its projections do not divide into heads of {size}")
        scales = [getattr(layer, name, None) for name in ("scaling", "scale", "softmax_scale")]
        scales = [*(x for x in scales if isinstance(x, float)), None]
        groups = dict.fromkeys([1, kv_heads if len(names) == 2 else 1])
        ways = (False, False), (True, False), (False, True), (True, True)  # causal, packed
        return [
            FusedAttention(self, names, heads, kv_heads, size, count, scale, *way)
            for count, scale, way in product(groups, scales, ways)
        ]

    def read_tables(self, layer: Layer, source: Any, qkv: Tensor) -> rotary.Tables:
        return self.tables(layer, source)

    def sight(self, layer: Layer, call: Call, qkv: Tensor, keys: int, packable: bool) -> AttentionMask:
        """Which of `keys` keys each query sees. It may have offsets only if `packable`."""
        return mask_of(call.get("attention_mask"), keys, call.causal)

    def past(self, layer: Layer, call: Call) -> Any:
        """The pair of earlier keys and values, if it can be had without a change to the cache."""
        return None if _is_object(past := call.get("past_key_value")) else past

    def holds_tokens(self, layer: Layer, call: Call) -> bool:
        return call.get("past_key_value") is not None

    def caches_in_place(self, layer: Layer, call: Call) -> bool:
        return "cache" in (call.layout or ()) and not _is_object(call.get("past_key_value"))

    def keep(self, layer: Layer, call: Call, pair: Any) -> Any:
        """Hands over the pair that the in-place cache now holds."""
        return pair

    def extend(self, layer: Layer, call: Call, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """All keys and values, given the new ones, where the cache is not in place."""
        cache: Any = call.get("past_key_value")
        if _is_object(cache):
            position = call.get("cache_position")  # where a cache of fixed size puts them
            extras = [{"cache_position": position}] * (position is not None and _takes_extras(cache))
            return cache.update(k, v, layer.layer_idx, *extras)
        if (past := self.past(layer, call)) is None:
            return k, v
        axis = self.cache_layout.index("s")
        return paddle.concat([past[0], k], axis), paddle.concat([past[1], v], axis)

    def result(self, call: Call, output: Tensor, pair: Any) -> Any:
        return call.result(output, past if _is_object(past := call.get("past_key_value")) else pair)


@dataclass(frozen=True)
class VisionAttention:
    """For self-attention with no cache, over [B, S, width] or over [tokens, width] cut up by `cu_seqlens`."""

    positions: str = "rope_emb"
    tables: rotary.TableReader = rotary.as_given

    def plan(self, layer: Layer, plan: Plan) -> str:
        return DecoderAttention(self.positions, self.tables).plan(layer, plan)


def fuse_attention(layer: Layer, plan: Plan, forms: list[Any]) -> str:
    """The forms also get the layer's norms of q and k, if both are proved to be one RMSNorm of a head."""
    for names in _HEAD_NORMS:
        parts = [layer._sub_layers.get(name) for name in names]
        q, k = (plan.proofs[x].form if x in plan.proofs else None for x in parts)
        if isinstance(q, FusedNorm) and q == k and not q.centred:
            forms = [replace(form, norm_names=names, norm=q) for form in forms]
    return plan.fuse(layer, forms)


def _is_object(past: Any) -> bool:
    return past is not None and not isinstance(past, tuple | list)


def _takes_extras(cache: Any) -> bool:
    return len(inspect.signature(cache.update).parameters) > 3


@dataclass(frozen=True)
class FusedAttention(Form):
    rule: DecoderAttention
    weights: tuple[str, ...]  # the projections: of q, k and v, and then of the output
    heads: int
    kv_heads: int
    head_dim: int
    groups: int
    scale: float | None
    causal: bool
    packed: bool  # `cu_seqlens` cuts the tokens into sequences
    norm_names: tuple[str, ...] = ()  # of q's and k's
    norm: FusedNorm | None = None

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"merged QKV, {'q/k norm, ' * bool(self.norm)}RoPE, attention"

    @property
    def accounted(self) -> tuple[str, ...]:
        return self.weights + self.norm_names

    def head_norms(self, layer: Layer) -> dict[str, Any]:
        """As `rope_qkv` takes them."""
        if self.norm is None:
            return {}
        q, k = (self.norm.operands(layer._sub_layers[name]).weight for name in self.norm_names)
        return {"q_norm": q, "k_norm": k, "eps": self.norm.eps, "weight_offset": self.norm.offset}

    @property
    def attention(self) -> FusedAttention:
        return self

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*_ARGUMENTS, "output_attentions", self.rule.positions)

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        takes, size, width = signature.takes, self.head_dim, shape_of(layer, self.weights[0])[0]
        tables: list[Any] = [("pair", rank, size) for rank in (3, 2, 4)]
        tables += [("pair", 3, size // 2), ("pair", 2, size // 2), ("angles", 2, size // 2)]
        if self.rule.positions == "position_ids":
            tables = [("ids", 2, 0), ("ids", 3, 0)]
        masks = [*["dense"] * takes("attention_mask"), None, *"124" * takes(ROW_INDICES)]
        shapes = [((2, 9), False), *[((1, 9), True), ((9,), True)] * takes("cu_seqlens")]
        past = takes("past_key_value") or takes("use_cache")
        return [
            Tokens(shape, width, (1, 0.5, 3), takes_past=past, tables=table, mask=mask, packed=packed)
            for table in [*tables * takes(self.rule.positions), None]
            for mask, (shape, packed) in product(masks, shapes)
        ]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        get, shape = call.get, call.x.shape
        mask, indices, length = get("attention_mask"), get(ROW_INDICES), shape[-2 if len(shape) > 1 else 0]
        mask = (
            None if mask is None else isinstance(mask, Tensor) and mask.ndim == 4 and mask.is_floating_point()
        )
        indices = None if indices is None else indices.shape[3] if indices.ndim == 4 else 1
        past = get("past_key_value")
        past = (
            None if past is None else _is_object(past),
            self.rule.holds_tokens(layer, call) and (length > 1,),
        )
        tables = rotary.kind_of(get(self.rule.positions), length)
        return len(shape), tables, mask, indices, get("cu_seqlens") is None, past, bool(get("use_cache"))

    def accepts(self, layer: Layer, call: Call) -> bool:
        if call.get("output_attentions"):  # the fused kernel never holds the attention weights
            return False
        if self.packed and call.x.ndim == 3 and call.x.shape[0] != 1:
            return False
        # What a query that sees no key gets depends on how the layer adds its two masks up.
        return not (self.causal and sees_nothing(call.get("attention_mask"), call.x.shape[-2]))

    def run(self, layer: Layer, call: Call) -> Any:
        return self.rule.result(call, *self.output_and_pair(layer, call))

    def output_and_pair(self, layer: Layer, call: Call) -> tuple[Tensor, Any]:
        rule, layout, x = self.rule, self.rule.cache_layout, call.x
        *inputs, output = (layer._sub_layers[name] for name in self.weights)
        qkv = project(inputs, x if x.ndim == 3 else x[None], None, call.norm)
        source, past, call.causal = call.get(rule.positions), rule.past(layer, call), self.causal
        cos, sin = (None, None) if source is None else rule.read_tables(layer, source, qkv)
        split: dict[str, Any] = {
            "num_heads": self.heads,
            "groups": self.groups,
            "interleaved": rule.interleaved,
            **self.head_norms(layer),
        }
        scores: dict[str, Any] = {"scale": self.scale, "compute_dtype": compute_dtype_of(inputs[0])}
        if (
            rule.caches_in_place(layer, call)
            and not self.packed
            and not needs_gradient(qkv, split.get("q_norm"), split.get("k_norm"), *past or ())
        ):
            cache = cache_after(past, layout, qkv, self.kv_heads, self.head_dim)
            visible = rule.sight(layer, call, qkv, cache.length + qkv.shape[1], False)
            out = cache.attend_qkv(
                qkv, cos, sin, None, visible.mask, causal=visible.causal, **split, **scores
            )
            pair = rule.keep(layer, call, pair_of(cache, layout))
        else:
            if cos is None:
                q, k, v = split_merged(qkv, self.heads, self.kv_heads, self.groups)
                if self.norm:
                    q, k = HeadNorms(*self.head_norms(layer).values()).applied_to(q, k)
            else:
                q, k, v = rope_qkv(qkv, cos, sin, num_kv_heads=self.kv_heads, **split)
            pair = rule.extend(layer, call, relayout(k, "bshd", layout), relayout(v, "bshd", layout))
            k, v = (relayout(y, layout, "bshd") for y in pair)
            packed = AttentionMask(causal=self.causal, offsets=call["cu_seqlens"]) if self.packed else None
            out = attend(q, k, v, packed or rule.sight(layer, call, qkv, k.shape[1], True), **scores)
        return project([output], out if x.ndim == 3 else out[0], call.residual), pair
