"""Every rotary variant, as tables for the one `rope` operator."""

from paddle_fusion.rotary.embedding import RotaryEmbedding
from paddle_fusion.rotary.vision import grid_positions

__all__ = ["RotaryEmbedding", "grid_positions"]
