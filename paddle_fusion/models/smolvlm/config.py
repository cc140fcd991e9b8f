"""Reads SmolVLM's config.json with Transformers' defaults. An unsupported setting raises an error."""

from __future__ import annotations

from pathlib import Path

from paddle_fusion.core.config import Config, completed
from paddle_fusion.engine.families.reading import decoder_config
from paddle_fusion.models import siglip
from paddle_fusion.models.folder import model_config

MODEL_TYPES = ("idefics3", "smolvlm")
_DEFAULTS = {"image_token_id": 128257, "scale_factor": 2, "tie_word_embeddings": False}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


def read_config(folder: Path) -> Config:
    given = model_config(folder)
    if given["model_type"] not in MODEL_TYPES:
        raise ValueError(f"{folder} is a {given['model_type']} model; expected a SmolVLM")
    config = completed("config", given, _DEFAULTS, {})
    text = config.get("text_config", {})
    _, text = decoder_config(
        {"model_type": "llama"} | text if isinstance(text, dict) else text, "text_config"
    )
    text["tie_word_embeddings"] = text["tie_word_embeddings"] or config["tie_word_embeddings"]
    config["text_config"] = text
    vision = completed("vision_config", given.get("vision_config"), _VISION_DEFAULTS, siglip.SUPPORTED)
    config["vision_config"] = vision

    merge = config["scale_factor"]
    side = vision["image_size"] // vision["patch_size"]
    if side < merge or side % merge:
        raise ValueError(
            f"config.scale_factor is {merge}; expected a divisor of {side}, a tile's patches a side"
        )
    return config
