"""Layers and KV caches built on the fused operators."""

from paddle_fusion.nn.cache import KVCache
from paddle_fusion.nn.linear import FusedLinear
from paddle_fusion.nn.moe import FusedMoE
from paddle_fusion.nn.norm import RMSNorm
from paddle_fusion.nn.paged_cache import PagedKVCache
from paddle_fusion.nn.penalty import RepetitionPenalty
from paddle_fusion.nn.siglip import SiglipAttention

__all__ = [
    "FusedLinear",
    "FusedMoE",
    "KVCache",
    "PagedKVCache",
    "RMSNorm",
    "RepetitionPenalty",
    "SiglipAttention",
]
