"""From a model's config, as published, to the arguments of `RotaryEmbedding`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.rotary.settings import without_nulls

# Prefixes of the model types that share channels among position axes otherwise than Qwen2-VL does,
# which their configs need not state.
_INTERLEAVED_SECTIONS = (
    *("qwen3_vl", "qwen3_5", "qwen3_omni", "qwen4"),
    *("cohere_compass", "cosmos3_edge", "hy_v4_vl"),
)
_OTHER_SECTIONS = ("ernie4_5_vl", "ernie4_5_moe_vl", "hunyuan_vl", "neomme")
_OTHER_TOWERS = (
    *("pixtral", "gemma4_vision", "inkling2_vision"),
    *("kimi_k25_vision", "minimax_m3_vl_vision", "step3p5_vision"),
)
# Gemma 3's multimodal configs leave out whatever equals its class's default.
_GEMMA_3 = {"head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4}


def field(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these fields that a dict or an object holds and that is not null."""
    for name in names:
        value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        if value is not None:
            return value
    return default


def read_config(config: Any, layer_type: str | None) -> dict[str, Any]:
    if config is None or isinstance(config, str | bytes | os.PathLike):
        raise TypeError(f"config is {config!r}; expected a loaded config, as a dict or an object")
    text = field(config, "text_config", "llm_config", "language_config", default=config)
    if field(text, "model_type") == "gemma3_text":
        text = _GEMMA_3 | without_nulls("text_config", text if isinstance(text, Mapping) else vars(text))
    scaling = _scaling(text, layer_type) or _scaling(config, layer_type)

    def setting(*names: str, default: Any) -> Any:
        """From inside the scaling dictionary, which gives it up, or else from beside it."""
        return scaling.pop(names[0], field(text, *names, default=field(config, *names, default=default)))

    base = setting("rope_theta", "rotary_emb_base", default=10000.0)
    share = setting("partial_rotary_factor", "rotary_pct", default=1.0)
    checks.number("rope_theta", base, 0, exclusive=True)
    checks.number("partial_rotary_factor", share, 0, exclusive=True)
    if share > 1:
        raise ValueError(f"partial_rotary_factor is {share}; expected at most 1")
    if trained := field(text, "original_max_position_embeddings"):  # Phi-3 keeps it outside
        scaling["original_max_position_embeddings"] = trained
    _add_what_the_model_implies(text, scaling)
    if checks.lowered(field(scaling, "rope_type", "type")) == "proportional":
        scaling["partial_rotary_factor"], share = share, 1  # full-width tables, some pairs standing still
    dim = field(text, "rotary_dim", "qk_rope_head_dim") or int(_head_size(text, layer_type) * share)
    length = field(text, "max_position_embeddings", default=field(config, "max_position_embeddings"))
    return {"dim": dim, "base": base, "scaling": scaling, "max_position_embeddings": length}


def _scaling(config: Any, layer_type: str | None) -> dict[str, Any]:
    new, old = (
        _of_layer_type(without_nulls(name, field(config, name)), layer_type)
        for name in ("rope_parameters", "rope_scaling")
    )
    if (local_base := field(config, "rope_local_base_freq")) and not new:  # Gemma 3
        checks.choice("layer_type", layer_type, ("full_attention", "sliding_attention"))
        old = {"rope_theta": local_base} if layer_type == "sliding_attention" else old
    if not old and (name := field(config, "rope_scaling_type")):  # PaddleNLP's Llama
        old = {"rope_type": name, "factor": field(config, "rope_scaling_factor")}
    if old.keys() & {"rope_type", "type"}:
        new = {key: value for key, value in new.items() if key not in ("rope_type", "type")}
    return new | old


def _of_layer_type(fields: dict[str, Any], layer_type: str | None) -> dict[str, Any]:
    layer_types = [key for key, value in fields.items() if isinstance(value, Mapping)]
    if not layer_types:
        return fields
    checks.choice("layer_type", layer_type, layer_types)
    return without_nulls("rope_parameters", fields[str(layer_type)])


def _add_what_the_model_implies(config: Any, scaling: dict[str, Any]) -> None:
    model_type = str(field(config, "model_type"))
    is_vision_tower = field(config, "spatial_merge_size") and not field(config, "vocab_size")
    if model_type.startswith(_OTHER_TOWERS) or (
        model_type.startswith(_OTHER_SECTIONS) and not is_vision_tower
    ):
        raise ValueError(f"model_type is {model_type!r}, whose order of position axes is not supported")
    if is_vision_tower and not scaling:
        scaling["rope_type"] = "axial"
    elif model_type.startswith(_INTERLEAVED_SECTIONS) and "mrope_section" in scaling:
        scaling.pop("interleaved", None)  # Qwen3-Omni says it twice
        scaling.setdefault("mrope_interleaved", True)


def _head_dim_of_layer_type(config: Any, layer_type: str | None) -> int | None:
    """Gemma 4's heads are wider in its full-attention layers."""
    layers, layer_types = field(config, "per_layer_config"), field(config, "layer_types", default=())
    if layers is None or layer_type not in layer_types:
        return field(config, "global_head_dim") if layer_type == "full_attention" else None
    index = layer_types.index(layer_type)
    if isinstance(layers, Mapping):  # as saved: only the layers that differ, by number
        return field({int(number): layer for number, layer in layers.items()}.get(index), "head_dim")
    return field(layers[index], "head_dim")


def _head_size(config: Any, layer_type: str | None) -> int:
    size = _head_dim_of_layer_type(config, layer_type) or field(config, "head_dim", "kv_channels")
    if size is not None:
        checks.integer("head_dim", size, 1)
        return size
    # In Qwen2-VL's vision tower, hidden_size is the width of the output.
    sizes = {
        "hidden_size": field(config, "embed_dim", "hidden_size"),
        "num_attention_heads": field(config, "num_attention_heads", "num_heads"),
    }
    for name, size in sizes.items():
        if size is None:
            raise ValueError(f"config has neither head_dim nor {name}; expected one of them")
        checks.integer(name, size, 1)
    return sizes["hidden_size"] // sizes["num_attention_heads"]
