"""A block of a SigLIP vision tower, read from a checkpoint."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.core.config import Config
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.nn.siglip import split_heads
from paddle_fusion.ops.attention import attention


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

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = split_heads(self.qkv(x, norm=self.attention_norm), self.heads)
        x = self.out(attention(q, k, v, compute_dtype=self.qkv.compute_dtype).flatten(2), residual=x)
        return self.fc1(x, norm=self.mlp_norm, then=self.fc2, residual=x)
