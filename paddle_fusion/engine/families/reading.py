"""Looks up a config's decoder family, and derives the fields of its `DecoderSpec`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.core.config import Config, completed
from paddle_fusion.engine.families import FAMILIES, llama
from paddle_fusion.engine.families.family import Family
from paddle_fusion.rotary.config import read_config

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads")
# A null in one of these is not replaced by the family's default.
_NULLABLE = (*_SIZES, "num_key_value_heads", "sliding_window")


def decoder_config(config: object, name: str = "config") -> tuple[Family, Config]:
    """The family, and the decoder's fields with Transformers' defaults. A VLM's are in its `text_config`."""
    outer = _fields(name, config)
    model_type = checks.lowered(outer.get("model_type")) or None
    if model_type is not None:
        checks.choice(f"{name}.model_type", model_type, list(FAMILIES))
    family = llama.UNNAMED if model_type is None else FAMILIES[model_type]
    given = {"model_type": model_type} | outer
    if outer.get("text_config"):
        name = "text_config"
        given = {"model_type": model_type} | _fields(name, outer[name])
        given |= {key: outer[key] for key in outer.keys() & {"tie_word_embeddings"}}
    fields = completed(name, given, {"tie_word_embeddings": False} | family.defaults, family.supported)
    fields |= {key: None for key in _NULLABLE if key in given and given[key] is None}
    for key in _SIZES:
        checks.integer(f"{name}.{key}", fields.get(key), 1)
    heads = fields["num_attention_heads"]
    if given.get("num_key_value_heads") is None:
        fields["num_key_value_heads"] = min(fields.get("num_key_value_heads") or heads, heads)
    fields.setdefault("head_dim", fields["hidden_size"] // heads)
    for key in ("num_key_value_heads", "head_dim"):
        checks.integer(f"{name}.{key}", fields[key], 1)
    return family, fields


def spec_fields(family: Family, config: Config) -> dict[str, Any]:
    """The arguments of `DecoderSpec`."""
    windows = _windows(family, config)
    rope, window_rope = (
        read_config(config, kind) | {"interleaved": family.interleaved}
        for kind in ("full_attention", "sliding_attention" if windows else "full_attention")
    )
    return {
        "hidden_size": config["hidden_size"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "head_dim": config["head_dim"],
        "max_length": config["max_position_embeddings"],
        "rope": rope,
        "window_rope": None if window_rope == rope else window_rope,
        "norm_eps": config["rms_norm_eps"],
        "windows": windows,
        **family.spec(config),
    }


def _windows(family: Family, config: Config) -> tuple[int | None, ...] | None:
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    if kinds and (len(kinds) != len(layers) or not set(kinds) <= {"full_attention", "sliding_attention"}):
        raise ValueError(
            f"layer_types is {kinds}; expected full or sliding attention for each of {len(layers)} layers"
        )
    if (size := config.get("sliding_window")) is None or not family.has_window(config):
        return None
    sliding = [kinds[i] == "sliding_attention" if kinds else family.is_sliding(config, i) for i in layers]
    if not any(sliding):
        return None
    checks.integer("sliding_window", size, 1)
    return tuple(size - 1 if x else None for x in sliding)  # a config's window counts the query's own key


def _fields(name: str, config: object) -> Config:
    """Of a dict, of a library's config, or of any object that has them as attributes."""
    if hasattr(type(config), "to_dict"):
        config = config.to_dict()  # type: ignore[attr-defined]
    if isinstance(config, Mapping):
        return dict(config)
    if not hasattr(config, "hidden_size") and not hasattr(config, "text_config"):
        raise ValueError(f"{name} is {config!r}; expected a loaded config, as a dict or an object")
    return {key: getattr(config, key) for key in dir(config) if not key.startswith("_")}
