"""Qwen3-MoE, and Qwen3-VL-MoE's language model."""

from __future__ import annotations

from paddle_fusion.models.family import HEAD_NORMS, PRE_NORMS, Family, Mixture
from paddle_fusion.models.settings import Config


def _mixture(config: Config, layer: int) -> Mixture | None:
    if layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]:
        return None
    renormalize = config["norm_topk_prob"] or "vl" in config["model_type"].lower()
    routing = {"top_k": config["num_experts_per_tok"], "renormalize": renormalize}
    return Mixture(
        config.get("num_local_experts") or config["num_experts"], [config["moe_intermediate_size"]], routing
    )


FAMILY = Family(
    model_types=("qwen3_moe", "qwen3_vl_moe"),
    defaults={
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
    },
    norms=PRE_NORMS | HEAD_NORMS,
    is_sliding=lambda config, layer: bool(config.get("use_sliding_window")),
    mixture=_mixture,
)
