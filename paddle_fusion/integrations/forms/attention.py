"""The fused implementation of self-attention."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.autograd import moved_with_gradient
from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.tensors import TENSOR_TYPES, UNKNOWN, is_auto_parallel, needs_gradient
from paddle_fusion.integrations.forms import tables as rotary
from paddle_fusion.integrations.forms.form import (
    Call,
    Declined,
    Expected,
    Form,
    NotVerified,
    Signature,
    TableShape,
)
from paddle_fusion.integrations.forms.linears import are_accounted_for, shape_of
from paddle_fusion.integrations.forms.masks import (
    ROW_INDICES,
    AttentionMask,
    attend,
    attend_with_weights,
    defeats_causal_mask,
)
from paddle_fusion.integrations.forms.norms import FusedNorm
from paddle_fusion.integrations.forms.past import Past, cache_after, for_the_caller, is_cache_object, pair_of
from paddle_fusion.integrations.serving import fused_forward
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.probes import Probe, TableFormat, Tokens
from paddle_fusion.integrations.verify.twin import ROTARY
from paddle_fusion.nn.model_linears import project
from paddle_fusion.nn.packed import compute_dtype_of
from paddle_fusion.ops.head_norms import HeadNorms
from paddle_fusion.ops.merged_qkv import split_channels, split_merged
from paddle_fusion.ops.rope import rope, rope_qkv

if TYPE_CHECKING:
    from paddle_fusion.integrations.forms.attention_rules import DecoderAttention

_ARGUMENTS: tuple[str, ...] = ("attention_mask", "past_key_value", "use_cache", "cu_seqlens", ROW_INDICES)
_ARGUMENTS += ("position_ids", "cache_position", "token_type_ids", "batch_size", "return_dict")

_weights_unused: ContextVar[Layer | None] = ContextVar("weights_unused", default=None)


@contextmanager
def weights_unused(layer: Layer) -> Iterator[None]:
    """The caller of this attention layer has been verified to drop its weights, so they are not computed."""
    token = _weights_unused.set(layer)
    try:
        yield
    finally:
        _weights_unused.reset(token)


def gives_weights(layer: Layer, call: Call) -> bool:
    return "tensor" in call.convention.results and _weights_unused.get() is not layer


def _like(q: Tensor, x: Tensor, heads: int) -> Tensor:
    """A cache object may give another device or dtype, one row for the whole batch, or one head for all."""
    if isinstance(x, Tensor) and x.shape[0] not in (1, q.shape[0]):
        raise ValueError(f"the cache gave a batch of {x.shape[0]}; expected the input's {q.shape[0]}, or 1")
    x = moved_with_gradient(q, x)
    x = x if x.dtype == q.dtype else x.astype(q.dtype)
    return x if (x.shape[0], x.shape[2]) == (q.shape[0], heads) else x.expand([q.shape[0], -1, heads, -1])


def returned_cache(call: Call, pair: object) -> object:
    return past if is_cache_object(past := call.get("past_key_value")) else pair


@cache
def _formulas(
    inputs: tuple[str, ...],
    output: str,
    norm_names: tuple[str, ...],
    causal: bool,
    has_tables: bool,
    has_past: bool,
    has_mask: bool,
) -> list[Expected]:
    q, k, v = (f.applied(name, f.INPUT) for name in (inputs * 3)[:3])
    if norm_names:
        q, k = map(f.applied, norm_names, (q, k))
    q_rotated, k_rotated = (x * f.TABLE + x * f.TABLE for x in (q, k))  # by cos and by sin
    ways = [(q_rotated, k_rotated), (q_rotated | q, k_rotated | k)]  # all channels, or the first ones
    found = []
    for queries, keys in ways if has_tables else [(q, k)]:
        keys, values = (keys | f.PAST, v | f.PAST) if has_past else (keys, v)
        scores = f.applied("matmul", queries, keys)
        scores = scores + f.MASK if has_mask else scores
        weights = f.applied("softmax", scores + f.CAUSAL if causal else scores)
        found.append(
            Expected(f.applied(output, f.applied("matmul", weights, values)), (keys, values, weights))
        )
    return found


@dataclass(frozen=True)
class FusedAttention(Form):
    rule: DecoderAttention
    inputs: tuple[str, ...]  # the projections of q, k and v, or the one of all three
    output: str
    heads: int
    kv_heads: int
    head_dim: int
    groups: int  # of [q | k | v] runs in the projection's output
    scale: float | None
    causal: bool
    packed: bool  # `cu_seqlens` cuts the tokens into sequences
    norm_names: tuple[str, ...] = ()  # of q's and k's
    norm: FusedNorm | None = None

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"merged QKV, {'q/k norm, ' * bool(self.norm)}RoPE, attention"

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return *self.inputs, self.output, *self.norm_names

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return *_ARGUMENTS, "output_attentions", self.positions

    @property
    def positions(self) -> str:
        return self.rule.positions

    @property
    def attention(self) -> FusedAttention:
        return self

    def head_norms(self, layer: Layer) -> dict[str, Any]:
        """As `rope_qkv` takes them."""
        if self.norm is None:
            return {}
        q, k = (self.norm.operands(layer._sub_layers[name]).weight for name in self.norm_names)
        return {"q_norm": q, "k_norm": k, "eps": self.norm.eps, "weight_offset": self.norm.offset}

    def formulas(self, call: Call) -> Iterable[Expected]:
        given = (call.get(name) is not None for name in (self.positions, "past_key_value", "attention_mask"))
        return _formulas(self.inputs, self.output, self.norm_names, self.causal, *given)

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        takes, size, width = signature.takes, self.head_dim, shape_of(layer, self.inputs[0])[0]
        tables = [TableFormat("pair", rank, size) for rank in (3, 2, 4)]
        tables += [TableFormat("pair", rank, size // 2) for rank in (3, 2)]
        tables += [] if signature.apart else [TableFormat("angles", 2, size // 2)]
        if self.positions == "position_ids":
            tables = [TableFormat("ids", rank) for rank in (2, 3)]
        masks = [*["dense"] * takes("attention_mask"), None, *"124" * takes(ROW_INDICES)]
        shapes = [((2, 9), False), *[((1, 9), True), ((9,), True)] * takes("cu_seqlens")]
        past = takes("past_key_value") or takes("use_cache")
        return [
            Tokens(shape, width, (1, 0.5, 3), takes_past=past, tables=table, mask=mask, packed=packed)
            for table in [*tables * takes(self.positions), None]
            for mask, (shape, packed) in product(masks, shapes)
        ]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        get, shape = call.get, call.x.shape
        mask, indices, length = get("attention_mask"), get(ROW_INDICES), shape[-2 if len(shape) > 1 else 0]
        batch = shape[0] if len(shape) == 3 else 1
        if (
            isinstance(mask, Tensor)
            and len(sizes := mask.shape) == 4
            and mask.is_floating_point()
            and (mask.dtype != paddle.float64 or call.x.dtype == paddle.float64)  # or it would promote
        ):
            heads = sizes[1] == 1, sizes[1] == self.heads
            mask = sizes[0] in (1, batch), heads, sizes[2] == length, sizes[2] <= length
        elif mask is not None:
            mask = False
        indices = None if indices is None else indices.shape[3] if indices.ndim == 4 else 1
        if is_cache_object(past := get("past_key_value")):
            past = self.rule.takes(past)
        elif past is not None:  # code may tell a subclass, such as a named tuple, from a plain pair
            past = type(past) in (tuple, list) and tuple(
                [self._is_past(x, batch, call.x.dtype) for x in past]
            )
        past = past, self.rule.holds_tokens(layer, call) and (length != 1,)  # a dynamic one may be any
        tables = rotary.kind_of(get(self.positions), batch, length, call.x.dtype)
        flags = get("cu_seqlens") is None, bool(get("use_cache")), bool(get("output_attentions"))
        return len(shape), *shape[-1:], tables, mask, indices, past, flags

    def _is_past(self, x: object, batch: int, dtype: paddle.dtype) -> bool:
        """Whether it has the shape and dtype of this layer's earlier keys or values."""
        if not isinstance(x, TENSOR_TYPES) or len(shape := x.shape) != 4:
            return False
        heads = shape[self.rule.cache_layout.index("h")]
        return (shape[0], heads, shape[3], x.dtype) == (batch, self.kv_heads, self.head_dim, dtype)

    def accepts(self, layer: Layer, call: Call) -> bool:
        if 0 in (shape := call.x.shape):
            return False
        if not (
            are_accounted_for(layer, (*self.inputs, self.output), call) and self.rule.accepts(layer, call)
        ):
            return False
        if is_cache_object(past := call.get("past_key_value")) and not self.rule.takes(past):
            return False
        if not (call.is_known or rotary.has_head_dim(layer, self.head_dim)):
            return False
        if not call.is_known and call.get(ROW_INDICES) is not None:  # they are never probed with a past
            return False
        is_packed = self.packed or call.get("cu_seqlens") is not None  # which is probed on one row only
        if is_packed and len(shape) == 3 and shape[0] != 1:
            return False
        # What a query that sees no key gets depends on how the layer adds its two masks up.
        return not (self.causal and defeats_causal_mask(call.get("attention_mask"), call.x.shape[-2]))

    def run(self, layer: Layer, call: Call) -> object:
        output, pair, weights = self.compute(layer, call, gives_weights(layer, call))
        return call.result(output, returned_cache(call, pair), weights)

    def compute(
        self, layer: Layer, call: Call, with_weights: bool = False
    ) -> tuple[Tensor, Past | None, Tensor | None]:
        """The output, the pair of all keys and values, and the attention weights if they are asked for."""
        if self.packed and call.get("cu_seqlens") is None:
            raise Declined("it has no cu_seqlens")
        rule, layout, x = self.rule, self.rule.cache_layout, call.x
        inputs = [layer._sub_layers[name] for name in self.inputs]
        # With a gradient, q, k and v keep graphs of their own: a loss may use, or train, only some of them.
        is_apart = (
            len(inputs) > 1 and paddle.is_grad_enabled() and needs_gradient(x, *Layer.parameters(layer))
        )
        parts = [
            project(group, x, None, call.norm, are_plain=call.are_plain)
            for group in ([[one] for one in inputs] if is_apart else [inputs])
        ]
        parts = [part if x.ndim == 3 else part[None] for part in parts]
        qkv = parts[0]
        call.causal, past, weights = self.causal, rule.past(layer, call), None
        cos, sin = self._tables(layer, call, qkv)
        split: dict[str, Any] = {
            "num_heads": self.heads,
            "groups": self.groups,
            "interleaved": rule.interleaved,
            **self.head_norms(layer),
        }
        trains_rotation = needs_gradient(cos, sin, split.get("q_norm"), split.get("k_norm"))
        scores: dict[str, Any] = {"scale": self.scale, "compute_dtype": compute_dtype_of(inputs[0])}
        if (
            not (self.packed or with_weights)
            and rule.caches_in_place(layer, call)
            and isinstance(qkv, Tensor)
            and not (is_apart or trains_rotation)
            and not needs_gradient(qkv, call.get("attention_mask"), *past or ())
        ):
            cache = cache_after(layer, past, layout, qkv, self.kv_heads, self.head_dim)
            visible = rule.sight(layer, call, qkv, cache.length + qkv.shape[1], False)
            out = cache.attend_qkv(
                qkv, cos, sin, None, visible.mask, causal=visible.causal, **split, **scores
            )
            pair = rule.keep(layer, call, pair_of(layer, cache, layout))
        else:
            if cos is None or is_apart or trains_rotation or needs_gradient(qkv):
                q, k, v = self.split_heads(layer, parts, cos, sin)
            else:
                q, k, v = rope_qkv(qkv, cos, sin, num_kv_heads=self.kv_heads, **split)
            k, v = (relayout(y, "bshd", layout) for y in (k, v))
            is_shared = "cache" in call.convention.results or call.get("past_key_value") is not None
            if is_shared:
                k, v = for_the_caller(k), for_the_caller(v)
            k, v = pair = self._extended(layer, call, k, v)
            if is_shared and needs_gradient(q, k, v, call.get("attention_mask")):
                k, v = k.clone(), v.clone()  # the caller may write to its cache before backward
            k, v = (relayout(y, layout, "bshd") for y in (k, v))
            k, v = (_like(q, y, max(k.shape[2], v.shape[2])) for y in (k, v))
            if self.causal and not call.is_known and 0 <= k.shape[1] < q.shape[1]:
                raise ValueError(
                    f"the cache gave {k.shape[1]} keys for {q.shape[1]} causal queries, so some see no key; "
                    "expected at least the new keys"
                )
            if self.packed:
                visible = AttentionMask(causal=self.causal, offsets=call["cu_seqlens"])
            else:
                visible = rule.sight(layer, call, qkv, k.shape[1], not with_weights)
            if with_weights:
                out, weights = attend_with_weights(q, k, v, visible, self.scale)
            else:
                out = attend(q, k, v, visible, **scores)
        out, output = out if x.ndim == 3 else out[0], layer._sub_layers[self.output]
        return project([output], out, call.residual, are_plain=call.are_plain), pair, weights

    def _extended(self, layer: Layer, call: Call, k: Tensor, v: Tensor) -> Past:
        """All keys and values. Plain code was traced with a cache that keeps the heads and the settings."""
        fused = (
            None if call.is_known or not is_cache_object(call.get("past_key_value")) else fused_forward(layer)
        )
        guarded = fused and fused.verified(layer)
        k, v = self.rule.extend(layer, call, k, v)
        if guarded and not guarded.holds(layer):
            raise RuntimeError(f"the cache's update changed a setting that {type(layer).__name__} reads")
        for heads in (x.shape[self.rule.cache_layout.index("h")] for x in (k, v) if fused):
            if heads not in (1, self.kv_heads, self.heads, UNKNOWN):
                raise ValueError(f"the cache gave {heads} heads; expected the layer's {self.kv_heads}, or 1")
        return k, v

    def split_heads(
        self, layer: Layer, parts: list[Tensor], cos: Tensor | None, sin: Tensor | None
    ) -> list[Tensor]:
        """What `rope_qkv` gives, one step at a time, from one projection's output or from three."""
        if len(parts) == 1:
            q, k, v = split_merged(parts[0], self.heads, self.kv_heads, self.groups)
        else:
            q, k, v = (split_channels(x, x.shape[2] // self.head_dim) for x in parts)
        if self.norm:
            q, k = HeadNorms(*self.head_norms(layer).values()).applied_to(q, k)
        if cos is not None and sin is not None:  # the caller may write to its own tables before backward
            q, k = rope(q, k, cos.clone(), sin.clone(), interleaved=self.rule.interleaved)
        return [q, k, v]

    def _tables(self, layer: Layer, call: Call, qkv: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if call.get(self.positions) is None:
            return None, None
        with rotary.declining_misfits(call.is_probe):
            call.tables = self.rule.own_tables(layer, call, qkv)
            if self.positions == "position_ids":
                if not rotary.is_pair(call.tables) or is_auto_parallel(*call.tables):
                    raise NotVerified(layer._sub_layers.get(ROTARY), call.tables)
                shape, has_axes = call.tables[0].shape, isinstance(self.rule.tables, rotary.BySection)
                call.own_tables = TableShape(len(shape), shape[-1], shape[0] if has_axes else None)
                broadcasts = shape[-2:-1] == [1] and qkv.shape[1] != 1 and len(shape) < 4
                promotes = call.tables[0].dtype != qkv.dtype
                is_new = broadcasts or promotes or call.own_tables != call.convention.own_tables
                if is_new and not (call.is_probe or call.is_known):
                    raise NotVerified(layer._sub_layers.get(ROTARY), call.tables)
            cos, sin = self.rule.read_tables(layer, self.rule.at_positions(call.tables, call), qkv)
            has_spare_rows = cos.ndim > 2 and 0 < qkv.shape[0] < cos.shape[0]  # -1 is dynamic
            if has_spare_rows and self.positions == "position_ids" and not (call.is_probe or call.is_known):
                raise NotVerified(layer._sub_layers.get(ROTARY), call.tables)
            if call.is_probe and cos.ndim == 4 and cos.shape[2] != 1:
                raise ValueError("`rope` takes [batch, tokens, 1, width]")
        return moved_with_gradient(qkv, cos), moved_with_gradient(qkv, sin)
