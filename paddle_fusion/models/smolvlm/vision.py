"""SmolVLM's SigLIP tower and connector, which turn a tile's pixels into token embeddings in float32."""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from paddle_fusion.core.config import Config
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.siglip import Pause, SiglipTower, in_squares


class VisionTower(SiglipTower):
    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        vision, self.merge = config["vision_config"], config["scale_factor"]
        connector = {"model.connector.modality_projection.proj": config["text_config"]["hidden_size"]}
        self.connector = checkpoint.linear(connector, vision["hidden_size"] * self.merge**2)
        super().__init__(checkpoint, "model.vision_model", vision)

    def __call__(self, pixels: np.ndarray, pause: Pause = lambda: None) -> Tensor:
        """One square tile [3, height, width] -> [tokens, the decoder's width]."""
        x = self.encode(pixels, self.positions[None], None, pause)
        return self.connector(in_squares(x, self.side, self.merge, self.merge))
