"""PaddleOCR-VL's vision tower and projector, which turn an image of any size into token embeddings."""

from __future__ import annotations

import math

import numpy as np
from paddle import Tensor

from paddle_fusion.core.config import Config
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.siglip import Pause, SiglipTower, in_squares
from paddle_fusion.rotary import RotaryEmbedding, grid_positions

_PROJECTOR_EPS = 1e-5


class VisionTower(SiglipTower):
    def __init__(self, checkpoint: Checkpoint, config: Config, decoder_width: int) -> None:
        is_published = "mlp_AR.linear_1.weight" in checkpoint  # or else it has Transformers' own names
        tower, name = ("visual", "mlp_AR") if is_published else ("model.visual", "model.projector")
        hidden, self.merge = config["hidden_size"], config["spatial_merge_size"]
        joined = hidden * self.merge**2
        self.first = checkpoint.linear({f"{name}.linear_1": joined}, joined, bias=True, activation="gelu")
        self.second = checkpoint.linear({f"{name}.linear_2": decoder_width}, joined, bias=True)
        self.pre_norm = checkpoint.layer_norm(f"{name}.pre_norm", hidden, _PROJECTOR_EPS)
        super().__init__(checkpoint, f"{tower}.vision_model", config)
        self.rotary = RotaryEmbedding.for_vision(hidden // config["num_attention_heads"])

    def __call__(self, pixels: np.ndarray, pause: Pause) -> Tensor:
        """[3, height, width] -> [squares, the decoder's width]"""
        rows, columns = (size // self.patch for size in pixels.shape[1:])
        positions = resized_table(self.positions, rows, columns)
        tables = self.rotary(positions, grid_positions([[1, rows, columns]]))
        x = self.pre_norm(self.encode(pixels, positions, tables, pause))
        return self.first(in_squares(x, columns, self.merge, self.merge), then=self.second)


def resized_table(table: Tensor, rows: int, columns: int) -> Tensor:
    """Bilinear, from a square table [side², channels] to [1, rows * columns, channels], by two products."""
    side = math.isqrt(len(table))
    by_row, by_column = (to_device_of(table, _blend(size, side)) for size in (rows, columns))
    blended = (by_row @ table.reshape([side, -1])).reshape([rows, side, -1])
    return (by_column @ blended).reshape([1, -1, table.shape[1]])


def _blend(size: int, side: int) -> np.ndarray:
    """[size, side]: how much of each old cell a new one takes, with their centres aligned."""
    centres = np.clip((np.arange(size) + 0.5) * side / size - 0.5, 0, side - 1)
    return np.maximum(1 - np.abs(centres[:, None] - np.arange(side)), 0).astype("float32")
