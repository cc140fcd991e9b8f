"""The rule for a text decoder's attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations import tables as rotary
from paddle_fusion.integrations.attending import attend, attend_to_cache, split_heads
from paddle_fusion.integrations.layers import present
from paddle_fusion.integrations.masks import AttentionMask, PaddingMask
from paddle_fusion.integrations.overrides import Arguments, named
from paddle_fusion.integrations.past import cache_after, extended, pair_of
from paddle_fusion.integrations.plan import Declined, Plan
from paddle_fusion.integrations.scope import FORWARD
from paddle_fusion.nn.model_linears import FusedView

_PARALLEL_SETTINGS = ("tensor_parallel_degree", "tensor_model_parallel_size")


def decline_if_parallel(layer: Layer) -> None:
    config = getattr(layer, "config", None)
    split = any((getattr(config, name, None) or 1) > 1 for name in _PARALLEL_SETTINGS)
    if split or getattr(config, "sequence_parallel", False):
        raise Declined("it is tensor- or sequence-parallel")


@dataclass(frozen=True)
class DecoderAttention:
    """For causal self-attention that returns (output, weights, the new (keys, values) pair).

    The layer has `num_heads`, `num_key_value_heads`, `head_dim`, `o_proj`, and either `q_proj`, `k_proj`
    and `v_proj` or a `qkv_proj` that is grouped by key/value head. Its forward takes `hidden_states`,
    and may take an additive `attention_mask`, `past_key_value` (in `cache_layout`), `use_cache` and
    `output_attentions`. `tables(layer, argument)` gives (cos, sin) from the argument named `positions`.
    A family that differs in more overrides one of the short methods below `run`.
    """

    positions: str = "position_embeddings"
    tables: rotary.TableReader = rotary.as_given
    interleaved: bool = False
    cache_layout: str = "bshd"

    def plan(self, layer: Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        *names, _ = present(layer, ("qkv_proj", "o_proj"), ("q_proj", "k_proj", "v_proj", "o_proj"))
        views = FusedView(layer, *names), FusedView(layer, "o_proj")
        plan.replace(layer, forward=FusedAttention(self, *views, self.groups(layer)))
        return "merged QKV, RoPE, attention, in-place KV cache"

    def run(
        self, fused: FusedAttention, layer: Layer, call: Arguments, qkv: Tensor, residual: Tensor | None
    ) -> Any:
        """The rest of the layer's forward, given its projections."""
        source = call.get(self.positions)
        tables = FORWARD.once(self.tables, source, lambda: self.read_tables(layer, source, qkv))
        heads, kv_heads, layout = layer.num_heads, layer.num_key_value_heads, self.cache_layout
        scale, dropout = vars(layer).get("scaling"), self.dropout(layer) if layer.training else 0.0
        past, compute_dtype = self.past(layer, call), fused.project.compute_dtype()
        if self.caches_in_place(layer, call) and not dropout and not needs_gradient(qkv, *past or ()):
            cache = cache_after(past, layout, qkv, kv_heads, layer.head_dim)
            visible = self.sight(layer, call, qkv, cache.length + qkv.shape[1], False)
            out = attend_to_cache(
                qkv, tables, cache, visible, heads, fused.groups, self.interleaved, scale, compute_dtype
            )
            pair: Any = self.keep(layer, call, pair_of(cache, layout))
        else:
            q, k, v = split_heads(qkv, tables, heads, kv_heads, fused.groups, self.interleaved)
            pair = self.extend(layer, call, relayout(k, "bshd", layout), relayout(v, "bshd", layout))
            k, v = (relayout(x, layout, "bshd") for x in pair)
            visible = self.sight(layer, call, qkv, k.shape[1], not dropout)
            out = attend(q, k, v, visible, scale, dropout, compute_dtype)
        return self.result(call, fused.output(out, residual), pair if call.get("use_cache") else None)

    def groups(self, layer: Layer) -> int:
        """How many [q | k | v] runs the projection's output has."""
        return layer.num_key_value_heads if "qkv_proj" in layer._sub_layers else 1

    def dropout(self, layer: Layer) -> float:
        return getattr(layer, "attention_dropout", 0.0)

    def needs_stock(self, call: Arguments) -> bool:
        """The fused kernel never holds the attention weights."""
        return bool(call.get("output_attentions"))

    def read_tables(self, layer: Layer, source: Any, qkv: Tensor) -> rotary.Tables:
        return self.tables(layer, source)

    def sight(self, layer: Layer, call: Arguments, qkv: Tensor, keys: int, packable: bool) -> AttentionMask:
        """Which of `keys` keys each query sees. It may have offsets only if `packable`."""
        mask: Any = call.get("attention_mask")
        if isinstance(mask, PaddingMask):
            if mask.length == keys:
                return FORWARD.once(AttentionMask, mask, lambda: mask.for_queries(qkv.shape[1]))
            mask = mask.dense
        if mask is None:
            return AttentionMask(causal=True)
        return FORWARD.once((AttentionMask, keys), mask, lambda: AttentionMask(_additive(mask)[..., :keys]))

    def past(self, layer: Layer, call: Arguments) -> Any:
        return call.get("past_key_value")

    def caches_in_place(self, layer: Layer, call: Arguments) -> bool:
        return bool(call.get("use_cache"))

    def keep(self, layer: Layer, call: Arguments, pair: Any) -> Any:
        """Hands over the pair that the in-place cache now holds."""
        return pair

    def extend(self, layer: Layer, call: Arguments, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """All keys and values, given the new ones, where the cache is not in place."""
        return extended(self.past(layer, call), k, v, self.cache_layout)

    def result(self, call: Arguments, output: Tensor, pair: Any) -> Any:
        return output, None, pair


def _additive(mask: Tensor) -> Tensor:
    """Stock layers add their mask to the scores, whatever its dtype."""
    return mask if mask.is_floating_point() else mask.astype("float32")


@dataclass(frozen=True)
class FusedAttention:
    """The forward that `rule` gives to one layer."""

    rule: DecoderAttention
    project: FusedView
    output: FusedView
    groups: int

    def __call__(self, layer: Layer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = named(layer, args, kwargs)
        if not self.rule.needs_stock(call):
            return self.rule.run(self, layer, call, self.project(call["hidden_states"]), None)
        if isinstance(mask := call.get("attention_mask"), PaddingMask):
            call["attention_mask"] = mask.dense
        return original(**call)
