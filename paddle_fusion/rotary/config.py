"""From a model's config, as published, to the arguments of `RotaryEmbedding`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.rotary.families import implied_by
from paddle_fusion.rotary.settings import unknown_fields, without_nulls

# Prefixes of the model types that share channels among position axes otherwise than Qwen2-VL does,
# which their configs need not state.
_INTERLEAVED_SECTIONS = (
    *("qwen3_vl", "qwen3_5", "qwen3_omni", "qwen4"),
    *("cohere_compass", "cosmos3_edge", "hy_v4_vl"),
)
_TIME_LAST = ("ernie4_5_vl", "ernie4_5_moe_vl")
_OTHER_SECTIONS = ("hunyuan_vl", "neomme")
_OTHER_TOWERS = (
    *("pixtral", "gemma4_vision", "inkling2_vision"),
    *("kimi_k25_vision", "minimax_m3_vl_vision", "step3p5_vision"),
)
_BASES = ("rope_theta", "rotary_emb_base", "rotary_base", "rope_base")
_SHARES = ("partial_rotary_factor", "rotary_pct", "rotary_percent", "rope_pct")
_BASE_OF_LAYER = {
    "sliding_attention": ("rope_local_base_freq", "local_rope_theta"),
    "full_attention": ("global_rope_theta",),
}
# A field with such a name bears on the tables, so it is refused unless it is read.
_BEARS_ON_TABLES = re.compile(
    r"(rope|rotary).*(theta|base|ratio|factor|pct|percent|scal|dim|freq)|use_dynamic_ntk"
)
_BEARS_ON_SCALING = re.compile("section|factor|theta|base|scal|interleave|freq|dim")
_READ = {*_BASES, *_SHARES, *(name for names in _BASE_OF_LAYER.values() for name in names), "rope_ratio"}
_READ |= {"rope_scaling", "rope_scaling_type", "rope_scaling_factor", "rotary_dim", "qk_rope_head_dim"}


def field(config: object, *names: str, default: object = None) -> Any:
    """The first of these fields that a dict or an object holds and that is not null."""
    for name in names:
        value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        if value is not None:
            return value
    return default


def _language_model(config: object) -> tuple[object, object, str]:
    """(the config that holds the language model's, the language model's own, its model_type)"""
    config = field(config, "thinker_config", default=config)
    text = field(config, "text_config", "llm_config", "language_config", default=config)
    return config, text, str(checks.lowered(field(text, "model_type", default=field(config, "model_type"))))


def refuse_adjacent_pairs(config: object) -> None:
    """Such a model would get wrong angles from the default pairing, and no error."""
    _, text, model_type = _language_model(config)
    if field(text, "rope_interleave", default=_family(text, model_type).get("interleaved")):
        raise ValueError(
            f"{model_type} rotates pairs of adjacent channels: pass interleaved=True to from_config and to "
            "rope, or interleaved=False if you reorder the channels yourself"
        )


def read_config(config: object, layer_type: str | None) -> dict[str, Any]:
    if config is None or isinstance(config, str | bytes | os.PathLike):
        raise TypeError(f"config is {config!r}; expected a loaded config, as a dict or an object")
    config, text, model_type = _language_model(config)
    _refuse_unread(text, model_type)
    layers = _family(text, model_type).get("layers", {"": {}})
    if (
        "" not in layers
        and isinstance(text, Mapping)
        and text.get("rope_parameters")
        and not _is_by_layer_type(text)
    ):
        raise ValueError(
            f"rope_parameters is flat; expected, for {model_type}, an entry for each of {', '.join(layers)}"
        )
    if "" in layers or layer_type is not None:
        implied = layers.get("", layers.get(layer_type))
        if implied is None and not _is_by_layer_type(text):
            checks.choice("layer_type", layer_type, list(layers))
        return _read(config, text, model_type, layer_type, implied or {})
    first, *others = (_read(config, text, model_type, *layer) for layer in layers.items())
    if any(other != first for other in others):
        checks.choice("layer_type", layer_type, list(layers))
    return first


def _read(
    config: Any, text: Any, model_type: str, layer_type: str | None, implied: Mapping[str, Any]
) -> dict[str, Any]:
    family, implied = _family(text, model_type), dict(implied)
    ignored = implied.pop("ignores", ())
    scaling = _scaling(text, layer_type) or _scaling(config, layer_type)
    if "rope_scaling" in ignored and not _is_by_layer_type(text):
        scaling = {}

    def setting(names: Sequence[str], default: Any) -> Any:
        """From inside the scaling dictionary, which gives it up, or else from beside it."""
        default = implied.pop(names[0], default)
        read = [name for name in names if name not in ignored]
        return scaling.pop(names[0], field(text, *read, default=field(config, *read, default=default)))

    is_given, beside_scaling = bool(scaling), implied.pop("beside_scaling", {})
    if is_given:
        implied |= beside_scaling
        ignored = implied.pop("ignores", ignored)
    if own_base := field(text, *_BASE_OF_LAYER.get(str(layer_type), ())):
        scaling.setdefault("rope_theta", own_base)
    base, share, sections = (
        setting(_BASES, 10000.0),
        setting(_SHARES, 1.0),
        implied.pop("mrope_section", None),
    )
    ratio = field(text, "rope_ratio", default=1)  # ChatGLM's
    for name, value in {"rope_theta": base, "partial_rotary_factor": share, "rope_ratio": ratio}.items():
        checks.number(name, value, 0, exclusive=True)
    if share > 1:
        raise ValueError(f"partial_rotary_factor is {share}; expected at most 1")
    scaling = scaling if is_given else implied | scaling
    if trained := field(text, "original_max_position_embeddings"):  # Phi-3 keeps it outside
        scaling["original_max_position_embeddings"] = trained
    kind = checks.lowered(field(scaling, "rope_type", "type", default="default"))
    if kind == "proportional":
        scaling["partial_rotary_factor"], share = share, 1  # full-width tables, some pairs standing still
    elif family.get("whole_heads") and kind in ("default", "mrope"):
        share = 1
    dim = _rotated_channels(text, layer_type, family, share)
    if sections and model_type.startswith(_INTERLEAVED_SECTIONS):  # these run out with the channels
        later = [min(count, len(range(axis, dim // 2, 3))) for axis, count in enumerate(sections)][1:]
        sections = [dim // 2 - sum(later), *later]
    if sections and 2 * sum(sections) == dim:
        scaling.setdefault("mrope_section", sections)
    _add_order_of_axes(text, model_type, scaling)
    scaling = {name: x for name, x in scaling.items() if name != "llama_4_scaling_beta"}  # it scales queries
    for name in filter(_BEARS_ON_SCALING.search, unknown_fields(scaling)):  # any other gives a warning
        if scaling.pop(name) not in (1, False):
            raise ValueError(f"the config's rope scaling has {name}, which is not supported")
    length = field(text, "max_position_embeddings", default=field(config, "max_position_embeddings"))
    return {"dim": dim, "base": base * ratio, "scaling": scaling, "max_position_embeddings": length}


def _is_vision_tower(config: object) -> bool:
    return bool(field(config, "spatial_merge_size") and not field(config, "vocab_size"))


def _family(config: object, model_type: str) -> Mapping[str, Any]:
    """A tower may have its decoder's `model_type`, but not its defaults."""
    return {} if _is_vision_tower(config) else implied_by(model_type)


def _refuse_unread(config: object, model_type: str) -> None:
    for name in _family(config, model_type).get("refuses", ()):
        if name == "head_dim" and field(config, "qk_rope_head_dim"):  # which is then read in its place
            continue
        if name == "model_type" or field(config, name) is not None:
            raise ValueError(f"{name} is not supported for {model_type}, which reads it in a way of its own")
    fields = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    for name, value in fields.items():
        is_setting = isinstance(value, int | float | list | tuple) and value
        if is_setting and name not in _READ and _BEARS_ON_TABLES.search(str(name)):
            raise ValueError(f"{name} is {value!r}, which bears on rotation and is not supported")


def _is_by_layer_type(config: object) -> bool:
    given = without_nulls("rope_parameters", field(config, "rope_parameters", "rope_scaling"))
    return any(isinstance(value, Mapping) for value in given.values())


def _rotated_channels(config: Any, layer_type: str | None, family: Mapping[str, Any], share: float) -> int:
    sizes = family.get("sizes", {})
    implied = None if field(config, "head_dim") else sizes.get("qk_rope_head_dim")
    if dim := field(config, "rotary_dim", "qk_rope_head_dim", default=implied):
        return dim  # type: ignore[no-any-return]
    return int(_head_size(config, layer_type, sizes) * share)


def _scaling(config: object, layer_type: str | None) -> dict[str, Any]:
    new, old = (
        _of_layer_type(without_nulls(name, field(config, name)), layer_type)
        for name in ("rope_parameters", "rope_scaling")
    )
    if (local_base := field(config, "rope_local_base_freq")) and not new:  # Gemma 3, with or without its name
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


def _add_order_of_axes(config: object, model_type: str, scaling: dict[str, Any]) -> None:
    is_vision_tower = _is_vision_tower(config)
    if model_type.startswith(_OTHER_TOWERS) or (
        model_type.startswith(_OTHER_SECTIONS) and not is_vision_tower
    ):
        raise ValueError(f"model_type is {model_type!r}, whose order of position axes is not supported")
    if is_vision_tower and not scaling:
        scaling["rope_type"] = "axial"
    elif model_type.startswith(_INTERLEAVED_SECTIONS) and "mrope_section" in scaling:
        scaling.pop("interleaved", None)  # Qwen3-Omni says it twice
        scaling.setdefault("mrope_interleaved", True)
    elif model_type.startswith(_TIME_LAST) and not is_vision_tower:
        scaling["mrope_time_last"] = True


def _head_dim_of_layer_type(config: object, layer_type: str | None) -> int | None:
    """Gemma 4's heads are wider in its full-attention layers."""
    layers, layer_types = field(config, "per_layer_config"), field(config, "layer_types", default=())
    if layers is None or layer_type not in layer_types:
        return field(config, "global_head_dim") if layer_type == "full_attention" else None
    index = layer_types.index(layer_type)
    if isinstance(layers, Mapping):  # as saved: only the layers that differ, by number
        return field({int(number): layer for number, layer in layers.items()}.get(index), "head_dim")
    return field(layers[index], "head_dim")


def _head_size(config: object, layer_type: str | None, implied: Mapping[str, int]) -> int:
    size = _head_dim_of_layer_type(config, layer_type) or field(config, "head_dim", "kv_channels")
    if layer_type == "full_attention" and not field(config, "global_head_dim", "per_layer_config"):
        size = implied.get("global_head_dim", size)
    size = field(implied, "head_dim", "kv_channels") if size is None else size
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
