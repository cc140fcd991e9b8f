"""Checks `RotaryEmbedding.from_config` against every decoder family in the installed Transformers.

    python -m tools.rotary_families [--write]

Each family's config is tried whole, and in the sparse and older forms that a config.json may have. It lists
those that give other tables than Transformers' and are not refused. `--write` first renews
paddle_fusion/rotary/defaults.json, the values that each family gives to the fields that a config omits.
"""

from __future__ import annotations

import argparse
import copy
import inspect
import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from paddle_fusion.rotary import RotaryEmbedding, families
from paddle_fusion.rotary.embedding import position_axes

POSITIONS = np.array([[0, 1, 9, 300], [0, 5, 2, 170], [0, 3, 40, 8]])
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
FIELD_OF_FORM = {
    "scaled": "rope_scaling",
    "scaled, no theta": "rope_scaling",
    "parameters": "rope_parameters",
}
FIELD_OF_FORM |= {"partial": "partial_rotary_factor", "head": "head_dim"}


def decoder_families() -> Iterator[tuple[str, Any, Any]]:
    """(model_type, its config class, its rotary class)"""
    for name, config in CONFIG_MAPPING.items():
        module = config.__module__.replace("configuration_", "modeling_")
        source = Path(transformers.__file__).parents[1] / f"{module.replace('.', '/')}.py"
        if not source.exists() or "RotaryEmbedding(" not in source.read_text():
            continue
        try:
            default, members = config(), vars(import_module(module))
        except (ImportError, TypeError, ValueError):  # it needs another package, or the config of a part
            continue
        if not hasattr(default, "vocab_size") or not getattr(default, "rope_parameters", None):
            continue
        rotaries = [
            x
            for key, x in members.items()
            if key.endswith("RotaryEmbedding") and not re.search("Vision|Encoder|DiT|Audio", key)
            if "config" in inspect.signature(x.__init__).parameters
        ]
        if len(rotaries) == 1 and default.get_text_config() is default:
            yield name, config, rotaries[0]


def forms_of(name: str, config: Any) -> dict[str, dict[str, Any]]:
    whole = config().to_dict()
    sizes = {
        key: whole.get(config.attribute_map.get(key, key)) for key in ("hidden_size", "num_attention_heads")
    }
    sparse = {"model_type": name, **sizes}
    return {
        "whole": whole,
        "sparse": sparse,
        "wider": sparse | {"hidden_size": 2 * (sizes["hidden_size"] or 0)},
        "theta": sparse | {"rope_theta": 777.0},
        "scaled": sparse | {"rope_theta": 777.0, "rope_scaling": YARN},
        "scaled, no theta": sparse | {"rope_scaling": YARN},
        "parameters": sparse | {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
        "partial": sparse | {"partial_rotary_factor": 0.75},
        "head": sparse | {"head_dim": 256},
    }


def layer_types(config: Any) -> list[str | None]:
    return [key for key, x in config.rope_parameters.items() if isinstance(x, dict)] or [None]


def their_cos(rotary: Any, layer_type: str | None) -> np.ndarray:
    """[positions, pairs]"""
    ids = torch.tensor(POSITIONS[:, None] if hasattr(rotary, "mrope_section") else POSITIONS[:1])
    result = rotary(torch.zeros(1), ids, *[layer_type] * bool(layer_type))
    cos = (result[0] if isinstance(result, tuple) else result.real).numpy()
    cos = cos.reshape(-1, cos.shape[-1])[: POSITIONS.shape[1]]
    half = cos.shape[1] // 2
    if np.array_equal(cos[:, :half], cos[:, half:]):
        return cos[:, :half]
    return cos[:, ::2] if np.array_equal(cos[:, ::2], cos[:, 1::2]) else cos


def our_cos(config: dict[str, Any], layer_type: str | None) -> np.ndarray:
    rotary = RotaryEmbedding.from_config(config, layer_type=layer_type, interleaved=False)
    ids = POSITIONS[:, None] if position_axes(rotary) == 3 else POSITIONS[:1]
    return rotary(paddle.zeros([1]), paddle.to_tensor(ids))[0].numpy()[0, :, : rotary.dim // 2]


def outcomes() -> Iterator[tuple[str, str, str]]:
    """(model_type, form, "same", "refused" or "differs") for each form that Transformers takes."""
    for name, config_class, rotary_class in decoder_families():
        for form, given in forms_of(name, config_class).items():
            try:
                config = config_class.from_dict(copy.deepcopy(given))
                theirs = {
                    kind: their_cos(rotary_class(config), kind)
                    for kind in layer_types(config)
                    if is_used(config, kind)
                }
            except Exception:
                continue
            for kind, expected in theirs.items():
                try:
                    found = our_cos(given, kind)
                except ValueError:
                    yield name, form, "refused"
                else:
                    same = found.shape == expected.shape and np.allclose(found, expected, atol=2e-4)
                    yield name, form, "same" if same else "differs"


def is_used(config: Any, layer_type: str | None) -> bool:
    return layer_type is None or layer_type in getattr(config, "layer_types", [layer_type])


def pairs_adjacent_channels(config: transformers.PreTrainedConfig, rotary_class: type) -> bool:
    """Rotates a query that has only channel 0, and looks whether channel 1 gets a share."""
    module = import_module(rotary_class.__module__)
    if "torch.polar(" in inspect.getsource(rotary_class):  # complex numbers, each of two adjacent channels
        return True
    attention = [x for name, x in vars(module).items() if name.endswith(("Attention", "MLA"))]
    if any("apply_rotary_pos_emb_interleave(" in inspect.getsource(x) for x in attention):
        return getattr(config, "rope_interleave", True)
    q = torch.eye(8)[:1].reshape(1, 1, 1, 8)
    # Some tables have one entry for each pair, and some functions take the keys too.
    for width, count in product((8, 4), (2, 1)):
        cos, sin = torch.zeros(1, 1, width), torch.ones(1, 1, width)
        with suppress(RuntimeError, TypeError, IndexError):
            return bool(module.apply_rotary_pos_emb(*[q] * count, cos, sin)[0][..., 1].any())
    raise ValueError(f"cannot tell the pairing of {config.model_type}")


def defaults_of(name: str, config_class: Any, rotary_class: Any) -> dict[str, Any]:
    """As `families.implied_by` gives them."""
    config, configs = config_class(), {}
    for form, given in forms_of(name, config_class).items():
        with suppress(Exception):
            configs[form] = config_class.from_dict(copy.deepcopy(given))
    sizes = {key: vars(config).get(key) for key in ("head_dim", "qk_rope_head_dim", "kv_channels")}
    sizes = {key: n for key, n in sizes.items() if n and n == vars(configs.get("wider", config)).get(key)}
    if widest := max(
        (x.get("head_dim", 0) for x in (config.to_dict().get("per_layer_config") or {}).values()), default=0
    ):
        sizes["global_head_dim"] = widest

    def layer(kind: str | None) -> dict[str, Any]:
        def parameters(form: str) -> dict[str, Any]:
            given = configs.get(form, config).rope_parameters
            return dict(given.get(kind) or {} if kind else given)

        usual = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1, "type": None}
        found = {key: x for key, x in parameters("whole").items() if key != "type" and x != usual.get(key)}
        with suppress(Exception):
            found.setdefault("mrope_section", list(rotary_class(config).mrope_section))
        obeyed = {
            "rope_theta": parameters("theta").get("rope_theta") == 777,
            "rope_scaling": parameters("scaled").get("factor") == YARN["factor"],
            "partial_rotary_factor": parameters("partial").get("partial_rotary_factor") == 0.75,
        }
        tried = dict(zip(obeyed, ("theta", "scaled", "partial"), strict=True))
        ignored = [key for key, holds in obeyed.items() if not holds and tried[key] in configs]
        scaled = usual | parameters("scaled, no theta")
        changed = {
            key: scaled[key]
            for key in ("rope_theta", "partial_rotary_factor")
            if scaled[key] != (usual | found)[key]
        }
        if (parameters("scaled").get("rope_theta") == 777) != obeyed["rope_theta"] and "scaled" in configs:
            changed["ignores"] = sorted({"rope_theta"} ^ set(ignored))
        return found | {key: x for key, x in {"ignores": ignored, "beside_scaling": changed}.items() if x}

    whole_heads = "partial_rotary_factor" not in inspect.getsource(rotary_class)
    layers = {kind or "": layer(kind) for kind in layer_types(config)}
    found = {"sizes": sizes, "layers": layers != {"": {}} and layers, "whole_heads": whole_heads}
    found["interleaved"] = pairs_adjacent_channels(config, rotary_class)
    return {key: value for key, value in found.items() if value}


def write(table: dict[str, Any]) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in sorted(table.items()) if x]
    families.DEFAULTS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    families.table.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    warnings.simplefilter("ignore")
    logging.disable()
    if parser.parse_args().write:
        table = {family[0]: defaults_of(*family) for family in decoder_families()}
        write(table)
        for name, form, outcome in list(outcomes()):
            if outcome == "differs":
                table[name]["refuses"] = sorted(
                    {*table[name].get("refuses", ()), FIELD_OF_FORM.get(form, "model_type")}
                )
        write(table)
    results = list(dict.fromkeys(outcomes()))
    for kind in ("differs", "refused"):
        names = dict.fromkeys(name for name, _, outcome in results if outcome == kind)
        for name in names:
            print(kind, name, [form for other, form, outcome in results if (other, outcome) == (name, kind)])
    print(f"{len({name for name, *_ in results})} families, with Transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
