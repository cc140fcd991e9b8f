"""Qwen3, and Qwen3-VL's language model."""

from paddle_fusion.models.family import HEAD_NORMS, PRE_NORMS, Family

FAMILY = Family(
    model_types=("qwen3", "qwen3_vl"),
    defaults={"head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6},
    norms=PRE_NORMS | HEAD_NORMS,
    is_sliding=lambda config, layer: (
        bool(config.get("use_sliding_window")) and layer >= config.get("max_window_layers", 28)
    ),
)
