"""Layers with state, on the fused operators."""

from paddle_fusion.nn.cache import KVCache
from paddle_fusion.nn.linear import FusedLinear
from paddle_fusion.nn.norm import RMSNorm

__all__ = ["FusedLinear", "KVCache", "RMSNorm"]
