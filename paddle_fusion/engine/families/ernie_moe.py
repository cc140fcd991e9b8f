"""ERNIE 4.5 MoE."""

from __future__ import annotations

from paddle_fusion.core.config import Config
from paddle_fusion.engine.families.family import SILU, ExpertLayout, Family

_BIAS = "moe_statics.e_score_correction_bias"


def _has_experts(config: Config, layer: int) -> bool:
    """ERNIE 4.5 VL may give each bound twice, for text and for images."""
    if kinds := config.get("mlp_layer_types"):
        return bool(kinds[layer] == "sparse")
    first, last = (
        x if isinstance(x, list) else [x]
        for x in (config["moe_layer_start_index"], config["moe_layer_end_index"])
    )
    return (
        min(first) <= layer
        and (layer <= max(last) or max(last) < 0)
        and (layer + 1) % config["moe_layer_interval"] == 0
    )


def expert_layout(config: Config, layer: int, count: int, widths: list[int]) -> ExpertLayout | None:
    shared_width = widths[0] * config.get("moe_num_shared_experts", 2)
    experts = ExpertLayout(count, widths, {"top_k": config["moe_k"]}, shared_width, _BIAS)
    return experts if _has_experts(config, layer) else None


def _experts(config: Config, layer: int) -> ExpertLayout | None:
    return expert_layout(config, layer, config["moe_num_experts"], [config["moe_intermediate_size"]])


FAMILY = Family(
    model_types=("ernie4_5_moe",),
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "moe_k": 6,
        "moe_layer_interval": 1,
        "moe_num_experts": 64,
        "moe_intermediate_size": 1536,
        "moe_layer_start_index": [1],
        "moe_layer_end_index": [-1],
    },
    supported=SILU | {"use_bias": (False,)},
    interleaved=True,
    experts=_experts,
)
