"""Writes tests/models/families: a tiny checkpoint of each decoder family, and Transformers' logits for it.

    python -m tools.family_reference

Needs PyTorch and Transformers. The random weights are exactly representable in bfloat16, and the logits are
computed in float64.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

FOLDER = Path(__file__).resolve().parents[1] / "tests/models/families"
TOKENS, IMAGE = 14, slice(3, 7)
TEXT = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ERNIE_EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_num_shared_experts": 2}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
QWEN_TOWER = TOWER | {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": []}


def rope(*sections: int, **more: Any) -> dict[str, Any]:
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections)}
        | more
    }


def vlm(text: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
    return {"text_config": TEXT | text, "vision_config": tower}


GEMMA = {"sliding_window": 4, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": TEXT | {"attention_bias": True, "mlp_bias": True, "sliding_window": 3},  # which Llama ignores
    "mistral": TEXT | {"sliding_window": 5},
    "qwen2": TEXT | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": TEXT | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "qwen3_moe": TEXT | QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_vl": vlm(rope(4, 2, 2), QWEN_TOWER),
    "qwen3_vl_moe": vlm(rope(4, 2, 2) | QWEN_EXPERTS, QWEN_TOWER),
    "gemma3_text": TEXT
    | GEMMA
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "glm_ocr": vlm(rope(2, 1, 1, partial_rotary_factor=0.5), TOWER | {"out_hidden_size": 32}),
    "ernie4_5_moe": TEXT | ERNIE_EXPERTS | {"moe_intermediate_size": 8},
    "ernie4_5_vl_moe": vlm(rope(3, 3, 2) | ERNIE_EXPERTS | {"moe_intermediate_size": [8, 4]}, TOWER),
}


def build(name: str) -> Any:
    config = hf.AutoConfig.for_model(name, **CONFIGS[name])
    auto = hf.AutoModelForImageTextToText if "text_config" in CONFIGS[name] else hf.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    for key, x in model.named_parameters():
        mean = float(x.ndim == 1 and "norm" in key and name != "gemma3_text")
        x.data = (mean + torch.randn_like(x) * (0.05 if "correction" in key else 0.25)).bfloat16().float()
    return model


def inputs_and_logits(name: str, model: Any) -> dict[str, Any]:
    """As a `Request` takes them. A VLM's prompt has an image: its own embeddings and positions."""
    ids = torch.randint(1, TEXT["vocab_size"], [1, TOKENS])
    if "text_config" not in CONFIGS[name]:
        return {"ids": ids[0].numpy(), "logits": model(ids).logits[0].numpy()}
    is_image = torch.zeros([1, TOKENS], dtype=torch.bool)
    is_image[:, IMAGE] = True
    positions, features = (
        torch.randint(0, 20, [3, 1, TOKENS]),
        torch.randn([3, 4, TEXT["hidden_size"]]).double(),
    )
    decoder, options = model.model.language_model, {}
    embeddings = decoder.embed_tokens(ids).masked_scatter(is_image[..., None], features[0])
    if name.startswith("qwen3_vl"):
        options = {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(features[1:])}
    elif name.startswith("ernie"):
        options = {"moe_mm_token_type_ids": is_image.int()}
    hidden = decoder(
        inputs_embeds=embeddings, position_ids=positions, attention_mask=torch.ones_like(ids), **options
    )[0]
    return {
        "ids": ids.masked_fill(is_image, 0)[0].numpy(),
        "embeddings": features[: 3 if name.startswith("qwen3_vl") else 1].transpose(0, 1).float().numpy(),
        "position_ids": positions[:, 0].numpy(),
        "token_types": is_image[0].numpy(),
        "logits": model.lm_head(hidden)[0].numpy(),
    }


@torch.no_grad()
def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in CONFIGS:
        torch.manual_seed(0)
        model = build(name)
        answers = inputs_and_logits(name, model.double())
        model.bfloat16().save_pretrained(FOLDER / name)
        (FOLDER / name / "generation_config.json").unlink()
        np.savez(FOLDER / name / "answers.npz", **answers)


if __name__ == "__main__":
    main()
