"""Leaves an accelerator's layer unpatched if it already uses a fused kernel and ours would be unfused."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import Layer

from paddle_fusion.core.dispatch import explain
from paddle_fusion.core.tensors import dtype_name
from paddle_fusion.integrations.forms.form import Declined, setting
from paddle_fusion.nn.packed import weights_in
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.norm import rms_norm

_NORM_SETTINGS = ("fuse_rms_norm", "use_fused_rms_norm")
_ATTENTION_SETTINGS = ("_supports_sdpa", "use_flash_attention")


def decline_if_slower(layer: Layer, form: Any) -> None:
    """A fused norm or attention shows in the settings of the layer or its config."""
    weight = next(iter(weights_in(layer).values()), None)
    if weight is None or weight.place.is_cpu_place():
        return
    config = setting(layer, "config")

    def is_set(names: tuple[str, ...]) -> bool:
        return any(setting(x, name) for x in (layer, config) for name in names)

    if form.description == "rms_norm" and is_set(_NORM_SETTINGS):
        served = explain(rms_norm, weight.detach()[None], weight.detach())
    elif hasattr(form, "kv_heads") and dtype_name(weight) != "float32":  # Paddle composes float32 attention
        if not is_set(_ATTENTION_SETTINGS) and setting(config, "_attn_implementation") in (None, "eager"):
            return
        heads = paddle.zeros([1, 16, form.heads, form.head_dim], weight.dtype).to(weight.place)
        served = explain(attention, heads, heads, heads, scale=form.scale)
    else:
        return
    if served.backend == "paddle":
        raise Declined(f"it calls a fused {served.operator}, and ours would be pure Paddle on this device")
