"""PaddleFormers support: its KV cache, FlashMask row indices, LM head and loss.

Importing this module adds `attention_forward` to PaddleFormers' registry, as "paddle_fusion".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper

from paddle import Tensor
from paddle.nn import Layer
from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.cache_utils import DynamicCache, DynamicLayer

from paddle_fusion.core.layouts import relayout
from paddle_fusion.core.origins import package_of
from paddle_fusion.integrations.forms.attention import FusedAttention
from paddle_fusion.integrations.forms.attention_rules import DecoderAttention
from paddle_fusion.integrations.forms.form import Call, Declined
from paddle_fusion.integrations.forms.linear_attention import (
    Block,
    FusedDeltaNet,
    FusedGatedNorm,
    GatedAttention,
)
from paddle_fusion.integrations.forms.linears import Head, has_lora
from paddle_fusion.integrations.forms.masks import (
    ROW_INDICES,
    AttentionMask,
    attend,
    mask_of,
    mask_of_row_indices,
)
from paddle_fusion.integrations.forms.past import Past
from paddle_fusion.integrations.generation.decoder import MAX_TOKENS
from paddle_fusion.integrations.generation.path import Path
from paddle_fusion.integrations.generation.rule import Generate
from paddle_fusion.integrations.loss.rules import Criterion, plan_loss
from paddle_fusion.integrations.plan import Plan, Rule
from paddle_fusion.integrations.recognition import AnyAttention, AnyOf
from paddle_fusion.nn.packed import thaw

NAME = "paddle_fusion"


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
    **kwargs: object,
) -> tuple[Tensor, None]:
    """[B, H, S, D] -> ([B, S, H * D], None). A mask wins over row indices, and either over `is_causal`."""
    if sink is not None:
        raise ValueError(f"sink was given; expected None, as {NAME!r} attention has no sinks")
    q, k, v = (relayout(x, "bhsd", "bshd") for x in (query, key, value))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is None and attn_mask_startend_row_indices is not None:
        visible = mask_of_row_indices(attn_mask_startend_row_indices, causal, q, q.shape[2], not dropout)
    else:
        visible = mask_of(attention_mask, q.shape[1], k.shape[1], causal and attention_mask is None)
    return attend(q, k, v, visible, scale=scaling, **({"dropout": dropout} if dropout else {})), None


ALL_ATTENTION_FUNCTIONS.register(NAME, attention_forward)


def _is_librarys(function: object) -> bool:
    return package_of(function) == "paddleformers"


def _function_name(layer: Layer) -> str:
    config = getattr(layer, "config", None)
    return getattr(layer, "attn_implementation", getattr(config, "_attn_implementation", NAME))


class _Attention(DecoderAttention):
    """Its cache is an object with an entry for each layer."""

    caches = (DynamicCache,)

    def forms(self, layer: Layer) -> list[FusedAttention]:
        if (name := _function_name(layer)) not in ("eager", "sdpa", "flashmask", NAME):
            raise Declined(f"it uses the attention function {name!r}")
        return super().forms(layer)

    def sight(self, layer: Layer, call: Call, qkv: Tensor, keys: int, packable: bool) -> AttentionMask:
        if call.get("attention_mask") is None and (indices := call.get(ROW_INDICES)) is not None:
            penalty = 1e6 if _function_name(layer) in ("eager", "sdpa") else None  # as in their dense masks
            return mask_of_row_indices(indices, call.causal, qkv, layer.num_heads, packable, penalty)
        return super().sight(layer, call, qkv, keys, packable)

    @staticmethod
    def _entry(layer: Layer, call: Call) -> DynamicLayer | None:
        """The layer's entry, if it is one that only ever grows."""
        cache: DynamicCache = call.get("past_key_value")
        if type(cache) is not DynamicCache or cache.offloading:
            return None
        entries = cache.layers
        if len(entries) == layer.layer_idx and cache.layer_class_to_replicate is DynamicLayer:
            entries.append(DynamicLayer())  # as the cache's own `update` would
        entry = entries[layer.layer_idx] if layer.layer_idx < len(entries) else None
        return entry if type(entry) is DynamicLayer and "update" not in vars(entry) else None

    def takes(self, cache: object) -> bool:
        """A form skips this class's `update`, and gives no other class all the extras that it may read."""
        updates = DynamicCache.update, DynamicLayer.update
        return type(cache) is DynamicCache and "update" not in vars(cache) and all(map(_is_librarys, updates))

    def holds_tokens(self, layer: Layer, call: Call) -> bool:
        cache = call.get("past_key_value")
        if cache is None or not hasattr(cache, "layers"):
            return cache is not None
        entries, index = cache.layers, layer.layer_idx
        if index < len(entries) and type(entry := entries[index]) is DynamicLayer:
            return entry.is_initialized and 0 not in entry.keys.shape  # `get_seq_length` runs two kernels
        return cache.get_seq_length(index) > 0

    def caches_in_place(self, layer: Layer, call: Call) -> bool:
        return call.get(ROW_INDICES) is None and self._entry(layer, call) is not None

    def past(self, layer: Layer, call: Call) -> Past | None:
        entry = self._entry(layer, call)
        return (entry.keys, entry.values) if entry is not None and entry.is_initialized else None

    def keep(self, layer: Layer, call: Call, pair: Past) -> None:
        entry: DynamicLayer = self._entry(layer, call)
        if not entry.is_initialized:
            entry.lazy_initialization(*pair)
        entry.keys, entry.values = pair


ATTENTION = AnyAttention(_Attention)


# Their `generate` does not recognise their forward's output as one that holds a cache.
_DROP_THE_CACHE = ("Ernie4_5ForCausalLM", "Qwen2_5_VL", "Qwen3VL", "PaddleOCRVL")


def _traps(model: Layer) -> list[str]:
    name = type(model).__name__
    note = f"{name}.generate drops its KV cache, so every new token repeats the whole prefill."
    if name == "Ernie4_5ForCausalLM":
        return [f"{note} Pass it past_key_values=DynamicCache()."]
    return [note] * name.startswith(_DROP_THE_CACHE)


def _cache_limit(path: Path) -> int:
    """Once the cache has dropped a key, the mask's first columns are laid over the last keys."""
    if type(path.outer[""]).__name__.startswith(_DROP_THE_CACHE):
        return MAX_TOKENS
    try:
        entries = DynamicCache(config=path.stack.config).layers
    except TypeError as error:  # sliding layers, but no window
        raise Declined("the library cannot build a KV cache from its config") from error
    return min([MAX_TOKENS, *(x.sliding_window + 1 for x in entries if getattr(x, "sliding_window", None))])


class _LoRAModel:
    """Taking the adapters off gives each base weight to a new Linear, which takes only a Parameter."""

    def plan(self, model: Layer, plan: Plan) -> str:
        plan.replace(model, restore_original_model=_restore_original_model)
        forward, inner = vars(model).get("forward"), model._sub_layers.get("model")
        if forward is not None and getattr(forward, "__self__", None) is inner:  # bound before `patch`
            plan.attributes.append((model, "forward", update_wrapper(partial(_forward_of, inner), forward)))
        return ""


def _forward_of(model: Layer, /, *args: object, **kwargs: object) -> object:
    return model.forward(*args, **kwargs)


def _restore_original_model(model: Layer, original: Callable[[], Layer]) -> Layer:
    thaw(layer for layer in model.sublayers() if has_lora(layer))
    return original()


class _Model:
    def plan(self, model: Layer, plan: Plan) -> str:
        plan_loss(model, plan)
        return Generate(_traps, cache_limit=_cache_limit).plan(model, plan)


_RULES: dict[str, Rule] = {
    "LoRAModel": _LoRAModel(),
    "CriterionLayer": Criterion(),
    "Qwen3NextDecoderLayer": Block(),
    "Qwen3NextAttention": GatedAttention(_Attention()),
    "Qwen3NextGatedDeltaNet": AnyOf([FusedDeltaNet()]),
    "Qwen3NextRMSNormGated": AnyOf([FusedGatedNorm()]),
}


def rule_for(x: Layer, class_name: str) -> Rule | None:
    if class_name in _RULES:
        return _RULES[class_name]
    if class_name == "GenerationMixin" and "lm_head" in x._sub_layers:
        return _Model()
    return Head(transposed=True) if class_name == "LMHead" else None
