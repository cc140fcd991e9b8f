"""A SigLIP vision tower, read from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.config import Config
from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.nn.siglip import split_heads
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.rope import rope_qkv

Pause = Callable[[], object]  # in which a server attends to its other requests
Tables = tuple[Tensor, Tensor]

SUPPORTED = {"hidden_act": ("gelu_pytorch_tanh", "gelu_new"), "num_channels": (3,)}  # two names of one GELU


class SiglipBlock:
    """x += out(attention(layer_norm(x))); x += fc2(gelu(fc1(layer_norm(x)))), on [B, patches, hidden]."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config) -> None:
        hidden, inner, eps = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
        self.heads = config["num_attention_heads"]
        self.attention_norm = checkpoint.layer_norm(f"{name}.layer_norm1", hidden, eps)
        qkv = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
        self.qkv = checkpoint.linear(qkv, hidden, bias=True)
        self.out = checkpoint.linear({f"{name}.self_attn.out_proj": hidden}, hidden, bias=True)
        self.mlp_norm = checkpoint.layer_norm(f"{name}.layer_norm2", hidden, eps)
        self.fc1 = checkpoint.linear({f"{name}.mlp.fc1": inner}, hidden, bias=True, activation="gelu_tanh")
        self.fc2 = checkpoint.linear({f"{name}.mlp.fc2": hidden}, inner, bias=True)

    def __call__(self, x: Tensor, tables: Tables | None = None) -> Tensor:
        qkv, heads = self.qkv(x, norm=self.attention_norm), self.heads
        q, k, v = (
            rope_qkv(qkv, *tables, num_heads=heads, num_kv_heads=heads) if tables else split_heads(qkv, heads)
        )
        x = self.out(attention(q, k, v, compute_dtype=self.qkv.compute_dtype).flatten(2), residual=x)
        return self.fc1(x, norm=self.mlp_norm, then=self.fc2, residual=x)


class SiglipTower:
    """From pixels to a row for each patch. A family adds the positions, and what follows the last norm."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config) -> None:
        hidden, patch = config["hidden_size"], config["patch_size"]
        if hidden % (heads := config["num_attention_heads"]):
            raise ValueError(f"vision_config.num_attention_heads is {heads}; expected a divisor of {hidden}")
        self.patch, self.side, ends = patch, config["image_size"] // patch, f"{name}.embeddings"
        self.embed = checkpoint.linear({f"{ends}.patch_embedding": hidden}, 3, patch, patch, bias=True)
        self.positions = checkpoint.float32(f"{ends}.position_embedding.weight", self.side**2, hidden)
        self.layers = [
            SiglipBlock(checkpoint, f"{name}.encoder.layers.{index}", config)
            for index in range(config["num_hidden_layers"])
        ]
        self.norm = checkpoint.layer_norm(f"{name}.post_layernorm", hidden, config["layer_norm_eps"])

    def encode(self, pixels: np.ndarray, positions: Tensor, tables: Tables | None, pause: Pause) -> Tensor:
        """[3, height, width] -> [patches, hidden], row by row. `positions` is [1, patches, hidden]."""
        patch = self.patch
        rows, columns = (size // patch for size in pixels.shape[1:])
        patches = pixels[:, : rows * patch, : columns * patch].reshape(3, rows, patch, columns, patch)
        patches = patches.transpose(1, 3, 0, 2, 4).reshape(1, rows * columns, -1)
        x = self.embed(paddle.to_tensor(patches, "float32"), positions)
        for layer in self.layers:
            pause()
            x = layer(x, tables)
        return self.norm(x)[0]


def in_squares(x: Tensor, columns: int, down: int, across: int) -> Tensor:
    """[patches, width], in rows of `columns` -> one row for each square of down x across patches."""
    squares = np.arange(len(x)).reshape(-1, down, columns // across, across).swapaxes(1, 2)
    gathered = take(
        x, to_device_of(x, squares.ravel())
    )  # far quicker than Paddle's copy of a transposed view
    return gathered.reshape([-1, down * across * x.shape[1]])
