"""The SigLIP tower and its connector: from a tile's pixels to its tokens for the decoder, in float32."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.config import Config
from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.siglip import SiglipBlock

_PREFIX = "model.vision_model"


class VisionTower:
    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        vision = config["vision_config"]
        hidden, patch = vision["hidden_size"], vision["patch_size"]
        self.patch, self.side, self.merge = patch, vision["image_size"] // patch, config["scale_factor"]
        connector = {"model.connector.modality_projection.proj": config["text_config"]["hidden_size"]}
        self.connector = checkpoint.linear(connector, hidden * self.merge**2)
        name = f"{_PREFIX}.embeddings"
        self.embed = checkpoint.linear({f"{name}.patch_embedding": hidden}, 3, patch, patch, bias=True)
        self.positions = checkpoint.float32(f"{name}.position_embedding.weight", self.side**2, hidden)[None]
        self.layers = [
            SiglipBlock(checkpoint, f"{_PREFIX}.encoder.layers.{index}", vision)
            for index in range(vision["num_hidden_layers"])
        ]
        self.norm = checkpoint.layer_norm(f"{_PREFIX}.post_layernorm", hidden, vision["layer_norm_eps"])
        # Each square of merge x merge patches becomes one token.
        squares = np.arange(self.side**2).reshape([self.side // self.merge, self.merge] * 2).swapaxes(1, 2)
        self.by_square = to_device_of(self.positions, squares.ravel())

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """One square tile [3, height, width] -> [tokens, the decoder's width]."""
        side, patch, merge = self.side, self.patch, self.merge
        patches = pixels[:, : side * patch, : side * patch].reshape(3, side, patch, side, patch)
        patches = patches.transpose(1, 3, 0, 2, 4).reshape(1, side * side, -1)
        x = self.embed(paddle.to_tensor(patches, "float32"), self.positions)
        for layer in self.layers:
            x = layer(x)
        x = take(self.norm(x)[0], self.by_square)  # far quicker than Paddle's copy of a transposed view
        return self.connector(x.reshape([(side // merge) ** 2, -1]))
