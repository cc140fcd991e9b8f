"""Qwen3-MoE, and Qwen3-VL-MoE's language model."""

from __future__ import annotations

from paddle_fusion.core.config import Config
from paddle_fusion.engine.families.family import HEAD_NORMS, PRE_NORMS, ExpertLayout, Family


def _experts(config: Config, layer: int) -> ExpertLayout | None:
    if layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]:
        return None
    renormalize = config["norm_topk_prob"] or "vl" in config["model_type"].lower()
    routing = {"top_k": config["num_experts_per_tok"], "renormalize": renormalize}
    return ExpertLayout(
        config.get("num_local_experts") or config["num_experts"], [config["moe_intermediate_size"]], routing
    )


FAMILY = Family(
    model_types=("qwen3_moe", "qwen3_vl_moe", "qwen3_vl_moe_text"),
    defaults={
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
    },
    norms=PRE_NORMS | HEAD_NORMS,
    has_window=lambda config: bool(config.get("use_sliding_window")),
    experts=_experts,
)
