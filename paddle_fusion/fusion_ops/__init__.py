"""A drop-in replacement for the `fusion_ops` module of PaddleX and PaddleNLP, for every device."""

from paddle_fusion.core.device import get_env_device
from paddle_fusion.fusion_ops.attention import flash_attention, fusion_flash_attention
from paddle_fusion.fusion_ops.norm import fusion_rms_norm, rms_norm_fused
from paddle_fusion.fusion_ops.rope import fused_rotary_position_embedding, fusion_rope
from paddle_fusion.ops.activation import swiglu

__all__ = [
    "flash_attention",
    "fused_rotary_position_embedding",
    "fusion_flash_attention",
    "fusion_rms_norm",
    "fusion_rope",
    "get_env_device",
    "rms_norm_fused",
    "swiglu",
]
