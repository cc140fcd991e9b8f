"""PaddleFormers: its shared layers, Llama, Qwen2, ERNIE 4.5, Qwen2.5-VL and PaddleOCR-VL.

Importing this module adds `attention_forward` to PaddleFormers' registry, as "paddle_fusion".
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.cache_utils import DynamicCache, DynamicLayer

from paddle_fusion.core.layouts import relayout
from paddle_fusion.integrations import tables
from paddle_fusion.integrations.attending import attend
from paddle_fusion.integrations.decoder import DecoderAttention
from paddle_fusion.integrations.generation import Generation, Head
from paddle_fusion.integrations.layers import MLP, GatedMLP, LayerNorm, RMSNorm
from paddle_fusion.integrations.masks import AttentionMask, mask_of_row_indices
from paddle_fusion.integrations.overrides import Arguments
from paddle_fusion.integrations.plan import Declined, Plan, Rule
from paddle_fusion.integrations.scope import FORWARD
from paddle_fusion.integrations.stack import Decoder, DecoderBlock
from paddle_fusion.integrations.vision import PatchEmbedding, Tower, VisionAttention

NAME = "paddle_fusion"
_ROW_INDICES = "attn_mask_startend_row_indices"


def attention_forward(
    module: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    dropout: float = 0.0,
    sink: Tensor | None = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[B, H, S, D] -> ([B, S, H * D], None). A mask wins over row indices, and either over `is_causal`."""
    if sink is not None:
        raise ValueError(f"sink was given; expected None, as {NAME!r} attention has no sinks")
    q, k, v = (relayout(x, "bhsd", "bshd") for x in (query, key, value))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is not None:
        visible = AttentionMask(attention_mask[..., : k.shape[1]])
    elif attn_mask_startend_row_indices is not None:
        visible = _mask_of(attn_mask_startend_row_indices, causal, tuple(q.shape[:3]), not dropout)
    else:
        visible = AttentionMask(causal=causal)
    return attend(q, k, v, visible, scaling, dropout), None


ALL_ATTENTION_FUNCTIONS.register(NAME, attention_forward)


def _mask_of(indices: Tensor, *options: Any) -> AttentionMask:
    return FORWARD.once(options, indices, lambda: mask_of_row_indices(indices, *options))


def _decline_if_customised(layer: Layer) -> None:
    name = getattr(layer, "attn_implementation", layer.config._attn_implementation)
    if name not in ("eager", "sdpa", "flashmask", NAME):
        raise Declined(f"it uses the attention function {name!r}")


class _Attention(DecoderAttention):
    """Its cache is an object that each layer updates, with one entry per layer."""

    def plan(self, layer: Layer, plan: Plan) -> str:
        _decline_if_customised(layer)
        return super().plan(layer, plan)

    def sight(self, layer: Layer, call: Arguments, qkv: Tensor, keys: int, packable: bool) -> AttentionMask:
        if call.get("attention_mask") is None and call.get(_ROW_INDICES) is not None:
            causal = layer.config._attn_implementation != "sdpa"  # it matters for two indices per key
            return _mask_of(call[_ROW_INDICES], causal, (*qkv.shape[:2], layer.num_heads), packable)
        return super().sight(layer, call, qkv, keys, packable)

    @staticmethod
    def _entry(layer: Layer, call: Arguments) -> Any:
        """The layer's entry, if it is one that only ever grows."""
        cache: Any = call.get("past_key_values")
        if type(cache) is not DynamicCache or cache.offloading:
            return None
        entries = cache.layers
        if len(entries) == layer.layer_idx and cache.layer_class_to_replicate is DynamicLayer:
            entries.append(DynamicLayer())  # as the cache's own `update` would
        entry = entries[layer.layer_idx] if layer.layer_idx < len(entries) else None
        return entry if type(entry) is DynamicLayer else None

    def caches_in_place(self, layer: Layer, call: Arguments) -> bool:
        return call.get(_ROW_INDICES) is None and self._entry(layer, call) is not None

    def past(self, layer: Layer, call: Arguments) -> Any:
        entry = self._entry(layer, call)
        if entry is None or not entry.is_initialized:
            return None
        pair = getattr(entry, "fused_pair", None)
        untouched = pair is not None and pair[0] is entry.keys and pair[1] is entry.values
        return pair if untouched else (entry.keys, entry.values)

    def keep(self, layer: Layer, call: Arguments, pair: Any) -> Any:
        entry = self._entry(layer, call)
        if not entry.is_initialized:
            entry.lazy_initialization(*pair)
        entry.keys, entry.values = entry.fused_pair = pair

    def extend(self, layer: Layer, call: Arguments, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        cache = call.get("past_key_values")
        return (k, v) if cache is None else cache.update(k, v, layer.layer_idx)

    def result(self, call: Arguments, output: Tensor, pair: Any) -> Any:
        return output, None


@dataclass(frozen=True)
class _ErnieAttention(_Attention):
    returns_cache: bool = False

    def plan(self, layer: Layer, plan: Plan) -> str:
        if layer.config.apply_rope_fusion:
            raise Declined("apply_rope_fusion makes it ignore positions; switch that off")
        return super().plan(layer, plan)

    def dropout(self, layer: Layer) -> float:
        return layer.config.get("attention_dropout_prob", 0.0)

    def result(self, call: Arguments, output: Tensor, pair: Any) -> Any:
        return (output, None, call.get("past_key_values")) if self.returns_cache else (output, None)


class _VisionAttention(VisionAttention):
    def plan(self, layer: Layer, plan: Plan) -> str:
        _decline_if_customised(layer)
        return super().plan(layer, plan)

    def dropout(self, layer: Layer) -> float:
        return layer.config.get("attention_dropout_prob", 0.0) if hasattr(layer, "dropout") else 0.0

    def sight(self, layer: Layer, call: Arguments, x: Tensor) -> AttentionMask:
        if call.get("attention_mask") is None and call.get(_ROW_INDICES) is not None:
            packable = not (layer.training and self.dropout(layer))
            return _mask_of(call[_ROW_INDICES], False, (*x.shape[:2], layer.num_heads), packable)
        return super().sight(layer, call, x)


class _MLP:
    def plan(self, layer: Layer, plan: Plan) -> str:
        return GatedMLP(merged=layer.gate_up_proj_name).plan(layer, plan)


def _dropped_cache(model: Layer) -> list[str]:
    name = type(model).__name__
    return [f"{name}.generate drops its KV cache, so every new token reads the whole prompt again."]


def _cache_to_pass(model: Layer) -> list[str]:
    return [f"{note} Pass it past_key_values=DynamicCache()." for note in _dropped_cache(model)]


_BLOCK = DecoderBlock(returns_cache=False)

_FAMILIES: dict[str, dict[str, Rule]] = {
    "nn.norm": {"RMSNorm": RMSNorm(), "LayerNorm": LayerNorm()},
    "nn.mlp": {"MLP": _MLP()},
    "nn.lm_head": {"LMHead": Head(transposed=True)},
    "transformers.llama.modeling": {
        "LlamaForCausalLM": Generation(),
        "LlamaModel": Decoder(),
        "LlamaDecoderLayer": _BLOCK,
        "LLamaAttention": _Attention(cache_layout="bhsd"),
    },
    "transformers.qwen2.modeling": {
        "Qwen2ForCausalLMDeprecated": Generation(),
        "Qwen2Model": Decoder(),
        "Qwen2DecoderLayer": _BLOCK,
        "Qwen2Attention": _Attention(cache_layout="bhsd"),
    },
    "transformers.ernie4_5.modeling": {
        "Ernie4_5ForCausalLM": Generation(notes=_cache_to_pass),
        "Ernie4_5Model": Decoder(),
        "Ernie4_5DecoderLayer": _BLOCK,
        "Ernie4_5Attention": _ErnieAttention(
            tables=tables.for_adjacent_pairs, interleaved=True, cache_layout="bhsd"
        ),
    },
    "transformers.qwen2_5_vl.modeling": {
        "Qwen2_5_VLForConditionalGeneration": Generation("model.language_model.norm", _dropped_cache),
        "Qwen2_5_VisionPatchEmbed": PatchEmbedding("proj"),
        "Qwen2_5_VLVisionAttention": _VisionAttention("position_embeddings"),
        "Qwen2_5_VLTextModel": Decoder(),
        "Qwen2_5_VLDecoderLayer": DecoderBlock(returns_cache=False, in_tuple=True),
        "Qwen2_5_VLAttention": _Attention(tables=tables.by_section, cache_layout="bhsd"),
    },
    "transformers.paddleocr_vl.modeling": {
        "PaddleOCRVLForConditionalGeneration": Generation(notes=_dropped_cache),
        "PaddleOCRVisionEmbeddings": PatchEmbedding("patch_embedding"),
        "PaddleOCREncoder": Tower(),
        "PaddleOCRAttention": _VisionAttention(),
        "PaddleOCRMLP": MLP("fc1", "act_fn", "fc2"),
        "Ernie4_5Model": Decoder(),
        "Ernie4_5DecoderLayer": DecoderBlock(),
        "Ernie4_5Attention": _ErnieAttention(
            tables=tables.by_section, cache_layout="bhsd", returns_cache=True
        ),
    },
}

RULES = {
    f"paddleformers.{module}.{name}": rule
    for module, rules in _FAMILIES.items()
    for name, rule in rules.items()
}
