"""ERNIE 4.5 VL's language model, which has separate experts for text tokens and image tokens."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from paddle_fusion.core.config import Config
from paddle_fusion.engine.families import ernie_moe
from paddle_fusion.engine.families.family import ExpertLayout


def _experts(config: Config, layer: int) -> ExpertLayout | None:
    count = int(np.ravel(config["moe_num_experts"])[0])
    experts = ernie_moe.expert_layout(config, layer, count, config["moe_intermediate_size"])
    return experts and replace(experts, routers=("gate.weight", "gate.weight_1"), router_is_transposed=False)


FAMILY = replace(
    ernie_moe.FAMILY,
    model_types=("ernie4_5_vl_moe", "ernie4_5_vl_moe_text", "ernie4_5_moe_vl"),
    defaults=ernie_moe.FAMILY.defaults | {"moe_num_experts": [64], "moe_intermediate_size": [1536, 512]},
    experts=_experts,
)
