"""Writes Transformers' rotary tables for the tests: `python -m tools.rotary_reference`.

It needs PyTorch and Transformers; the tests that read tests/rotary/reference need neither. Each config
has the rotary fields of its family in the spelling that the family publishes. LongRoPE's factor lists
are made up.
"""

from __future__ import annotations

import copy
import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.vision_utils import get_vision_position_ids

FOLDER = Path(__file__).parents[1] / "tests" / "rotary" / "reference"
GRIDS = [[1, 2, 4], [2, 2, 2]]


@dataclass(frozen=True)
class Model:
    layer: str  # "folder.Class" under transformers.models
    config: dict[str, Any]
    part: str | None = None  # "vision_config" for the tower
    layer_type: str | None = None
    interleaved: bool = False
    merge_size: int = 1


def sizes(model_type: str, hidden: int, heads: int, length: int, **fields: Any) -> dict[str, Any]:
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "max_position_embeddings": length}
    return {"model_type": model_type, **shape, **fields}


def llama(scaling: dict[str, Any] | None, length: int = 4096, **fields: Any) -> Model:
    config = sizes("llama", 2048, 32, length, rope_scaling=scaling, **fields)
    return Model("llama.LlamaRotaryEmbedding", config)


def phi3(kind: str, pairs: int, heads: int, **fields: Any) -> Model:
    lists = {"short_factor": np.linspace(1, 2.9, pairs), "long_factor": np.geomspace(1.08, 64.8, pairs)}
    scaling = {"type": kind} | {name: values.round(2).tolist() for name, values in lists.items()}
    config = sizes("phi3", 3072, heads, 131072, original_max_position_embeddings=4096, rope_scaling=scaling)
    return Model("phi3.Phi3RotaryEmbedding", config | {"rope_theta": 10000.0, **fields})


def yarn(factor: float | None, trained: int, **fields: Any) -> dict[str, Any]:
    return {"factor": factor, "original_max_position_embeddings": trained, **fields}


LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SECTIONS = {"mrope_section": [16, 24, 24]}
QWEN2_VL = sizes("qwen2_vl", 1536, 12, 32768, rope_theta=1e6, rope_scaling={"type": "mrope", **SECTIONS}) | {
    "vision_config": {"embed_dim": 1280, "num_heads": 16, "hidden_size": 1536, "spatial_merge_size": 2}
}
PADDLEOCR_VL = sizes("paddleocr_vl", 1024, 16, 131072, head_dim=128, rope_theta=500000) | {
    "rope_scaling": {"rope_type": "default", "type": "default", **SECTIONS},
    "vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "spatial_merge_size": 2},
}
QWEN3_VL_TEXT = sizes("qwen3_vl_text", 2560, 32, 262144, head_dim=128, rope_theta=5000000) | {
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
}
GLM4V_TEXT = sizes("glm4v_text", 4096, 32, 65536, rope_theta=10000.0, partial_rotary_factor=0.5) | {
    "rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}
}
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
GEMMA_4 = sizes("gemma4_text", 256, 8, 131072, head_dim=32, global_head_dim=64, num_hidden_layers=6) | {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }
}

MODELS = {
    "default": llama(None),
    "linear": llama({"type": "linear", "factor": 4.0}, rope_theta=10000),
    "dynamic": llama({"type": "dynamic", "factor": 2.0}, rope_theta=1e6),
    "llama3": llama(
        LLAMA_3 | {"original_max_position_embeddings": 8192}, 131072, head_dim=64, rope_theta=5e5
    ),
    "yarn": llama(yarn(4.0, 32768, type="yarn"), 32768, rope_theta=1e6),
    "yarn-implied-factor": llama(yarn(None, 4096, rope_type="yarn"), 65536),
    "yarn-attention-factor": llama(yarn(8.0, 4096, rope_type="yarn", attention_factor=1.25, beta_fast=16)),
    "yarn-deepseek": Model(
        "deepseek_v3.DeepseekV3RotaryEmbedding",
        sizes("deepseek_v3", 7168, 128, 163840, qk_rope_head_dim=64, qk_nope_head_dim=128, rope_theta=10000)
        | {"rope_scaling": yarn(40, 4096, type="yarn", beta_fast=32, mscale=1.0, mscale_all_dim=0.707)},
    ),
    "yarn-untruncated": llama(yarn(32.0, 4096, rope_type="yarn", truncate=False), 131072, rope_theta=150000),
    "longrope": phi3("longrope", 48, 32),
    "longrope-su": phi3("su", 48, 32),
    "longrope-partial": phi3("longrope", 48, 24, partial_rotary_factor=0.75),
    "partial": Model(
        "phi.PhiRotaryEmbedding", sizes("phi", 2560, 32, 2048, partial_rotary_factor=0.4, rope_scaling=None)
    ),
    "partial-neox": Model(
        "gpt_neox.GPTNeoXRotaryEmbedding",
        sizes("gpt_neox", 768, 12, 2048, rotary_pct=0.25, rotary_emb_base=20000),
    ),
    "dynamic-alpha": Model(
        "hunyuan_v1_dense.HunYuanDenseV1RotaryEmbedding",
        sizes("hunyuan_v1_dense", 1024, 16, 4096, head_dim=128, rope_theta=10000.0)
        | {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    ),
    "gemma3-full": Model("gemma3.Gemma3RotaryEmbedding", GEMMA_3, layer_type="full_attention"),
    "gemma3-sliding": Model("gemma3.Gemma3RotaryEmbedding", GEMMA_3, layer_type="sliding_attention"),
    "gemma4-proportional": Model("gemma4.Gemma4TextRotaryEmbedding", GEMMA_4, layer_type="full_attention"),
    "gemma4-sliding": Model("gemma4.Gemma4TextRotaryEmbedding", GEMMA_4, layer_type="sliding_attention"),
    "mrope-qwen2-vl": Model("qwen2_vl.Qwen2VLRotaryEmbedding", QWEN2_VL),
    "mrope-yarn": Model(
        "qwen2_5_vl.Qwen2_5_VLRotaryEmbedding",
        sizes("qwen2_5_vl", 2048, 16, 128000, rope_theta=1e6)
        | {"rope_scaling": yarn(4, 32768, type="yarn", **SECTIONS)},
    ),
    "mrope-paddleocr-vl": Model("paddleocr_vl.PaddleOCRRotaryEmbedding", PADDLEOCR_VL),
    "mrope-qwen3-vl": Model(
        "qwen3_vl.Qwen3VLTextRotaryEmbedding", {"model_type": "qwen3_vl", "text_config": QWEN3_VL_TEXT}
    ),
    "mrope-glm4v": Model(
        "glm4v.Glm4vTextRotaryEmbedding", {"model_type": "glm4v", "text_config": GLM4V_TEXT}, interleaved=True
    ),
    "vision-qwen2-vl": Model(
        "qwen2_vl.Qwen2VLVisionRotaryEmbedding", QWEN2_VL, "vision_config", merge_size=2
    ),
    "vision-paddleocr-vl": Model(
        "paddleocr_vl.PaddleOCRVisionRotaryEmbedding", PADDLEOCR_VL, "vision_config"
    ),
}


def positions_for(model: Model, has_sections: bool) -> list[torch.Tensor]:
    """For a language model, one call within every trained length and one past them all."""
    if model.part:
        return [get_vision_position_ids(torch.tensor(GRIDS), model.merge_size)]
    calls = [torch.tensor([[0, 3, 2000]]), torch.tensor([[1, 700, 50000]])]
    return [torch.stack([ids, ids // 2 + 5, ids // 3 + 11]) if has_sections else ids for ids in calls]


def main() -> None:
    records, arrays, types = [], {}, set()
    for name, model in MODELS.items():
        folder, layer = model.layer.split(".")
        build = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), layer)
        whole = transformers.AutoConfig.for_model(**copy.deepcopy(model.config))
        config = getattr(whole, model.part) if model.part else whole.get_text_config()
        parameters = config.rope_parameters.get(model.layer_type, config.rope_parameters)
        types.add(parameters["rope_type"])
        for call, ids in enumerate(positions_for(model, "mrope_section" in parameters)):
            # A new layer for each call, since Transformers' dynamic NTK remembers the last length.
            tables = build(config)(torch.zeros(1), ids, *filter(None, [model.layer_type]))
            arrays[f"{name}/{call}/positions"] = ids.numpy()
            arrays[f"{name}/{call}/tables"] = torch.stack(tables).numpy()
        record = {
            "published": model.config[model.part] if model.part else model.config,
            "resaved": json.loads(config.to_json_string()),
            "options": {"layer_type": model.layer_type, "interleaved": model.interleaved},
            "grid": {"grid_thw": GRIDS, "merge_size": model.merge_size} if model.part else None,
        }
        records.append(f"{json.dumps(name)}: {json.dumps(record)}")
    if missing := ROPE_INIT_FUNCTIONS.keys() - types:
        raise SystemExit(f"MODELS has no example of these rope types: {sorted(missing)}")
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "configs.json").write_text("{\n" + ",\n".join(records) + "\n}\n")
    np.savez_compressed(FOLDER / "tables.npz", **arrays)
    print(f"wrote {len(records)} configs from Transformers {transformers.__version__} to {FOLDER}")


if __name__ == "__main__":
    main()
