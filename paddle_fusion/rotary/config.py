"""From a model's config, as published, to the arguments of `RotaryEmbedding`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from paddle_fusion.ops import checks
from paddle_fusion.rotary.settings import without_nulls

# Their M-RoPE differs from Qwen2-VL's in ways that the config need not state.
_INTERLEAVED_SECTIONS = ("qwen3_vl", "qwen3_5", "qwen3_omni")
_OTHER_SECTIONS = ("ernie4_5_vl", "ernie4_5_moe_vl")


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
    dim = field(text, "rotary_dim", "qk_rope_head_dim") or int(_head_size(text) * share)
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
    if is_vision_tower and not scaling:
        scaling["rope_type"] = "axial"
    elif model_type.startswith(_OTHER_SECTIONS) and not is_vision_tower:
        raise ValueError(f"model_type is {model_type!r}, whose order of M-RoPE sections is not supported")
    elif model_type.startswith(_INTERLEAVED_SECTIONS) and "mrope_section" in scaling:
        scaling.pop("interleaved", None)  # Qwen3-Omni says it twice
        scaling.setdefault("mrope_interleaved", True)


def _head_size(config: Any) -> int:
    if (size := field(config, "head_dim", "kv_channels")) is not None:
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
