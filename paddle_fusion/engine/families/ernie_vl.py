"""ERNIE 4.5 VL's language model, which has experts for text and others for images."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from paddle_fusion.core.config import Config
from paddle_fusion.engine.families import ernie_moe
from paddle_fusion.engine.families.family import ExpertLayout


def _experts(config: Config, layer: int) -> ExpertLayout | None:
    widths = config["moe_intermediate_size"]
    experts = ExpertLayout(
        int(np.ravel(config["moe_num_experts"])[0]),
        widths,
        {"top_k": config["moe_k"]},
        widths[0] * config.get("moe_num_shared_experts", 2),
        ernie_moe.BIAS,
        routers=("gate.weight", "gate.weight_1"),
        router_is_transposed=False,
    )
    return experts if ernie_moe.has_experts(config, layer) else None


FAMILY = replace(
    ernie_moe.FAMILY,
    model_types=("ernie4_5_vl_moe", "ernie4_5_vl_moe_text", "ernie4_5_moe_vl"),
    defaults=ernie_moe.FAMILY.defaults | {"moe_num_experts": [64], "moe_intermediate_size": [1536, 512]},
    experts=_experts,
)
