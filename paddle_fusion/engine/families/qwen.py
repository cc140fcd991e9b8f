"""Qwen2, Qwen3, and Qwen3-VL's language model."""

from dataclasses import replace

from paddle_fusion.engine.families.family import HEAD_NORMS, PRE_NORMS, Family

QWEN3 = Family(
    model_types=("qwen3", "qwen3_vl", "qwen3_vl_text"),
    defaults={
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    },
    norms=PRE_NORMS | HEAD_NORMS,
    has_window=lambda config: bool(config.get("use_sliding_window")),
    is_sliding=lambda config, layer: layer >= config.get("max_window_layers", 28),
)
QWEN2 = replace(
    QWEN3,
    model_types=("qwen2",),
    defaults={key: value for key, value in QWEN3.defaults.items() if key != "head_dim"},
    norms=PRE_NORMS,
    biased=lambda config: ["qkv"],
)
