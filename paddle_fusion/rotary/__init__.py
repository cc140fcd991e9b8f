"""Builds the cos and sin tables of every RoPE variant, for the single `rope` operator."""

from paddle_fusion.rotary.embedding import RotaryEmbedding
from paddle_fusion.rotary.lmdeploy import (
    Llama3Parameters,
    LongRoPEScalingParameters,
    RopeType,
    YarnParameters,
    build_rotary_embedding,
)
from paddle_fusion.rotary.transformer_engine import (
    RotaryPositionEmbedding,
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
)
from paddle_fusion.rotary.vision import grid_positions

__all__ = [
    "Llama3Parameters",
    "LongRoPEScalingParameters",
    "RopeType",
    "RotaryEmbedding",
    "RotaryPositionEmbedding",
    "YarnParameters",
    "apply_fused_qkv_rotary_pos_emb",
    "apply_rotary_pos_emb",
    "build_rotary_embedding",
    "grid_positions",
]
