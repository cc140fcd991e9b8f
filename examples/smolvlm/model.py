"""SmolVLM for inference: a SigLIP encoder whose outputs replace the image tokens of a Llama decoder.

Activations are float32. The linear layers keep their weights in the checkpoint's `weight_dtype`, and products
round their operands to its `compute_dtype`, if it has one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf
from examples.smolvlm.checkpoint import Checkpoint
from paddle_fusion import nn
from paddle_fusion.rotary import RotaryEmbedding

Config = dict[str, Any]  # config.json with its defaults filled in, or one of its parts


class EncoderLayer:
    def __init__(self, weights: Checkpoint, name: str, config: Config) -> None:
        self.attention_norm = weights.layer_norm(f"{name}.layer_norm1", config["layer_norm_eps"])
        self.attention = nn.SiglipAttention(config)
        for key, parameter in self.attention.state_dict().items():
            parameter.set_value(weights.array(f"{name}.self_attn.{key}").T.astype("float32", order="C"))
        self.attention.pack(weights.weight_dtype, weights.compute_dtype).eval()
        self.mlp_norm = weights.layer_norm(f"{name}.layer_norm2", config["layer_norm_eps"])
        self.up = weights.linear(f"{name}.mlp.fc1", activation="gelu_tanh")
        self.down = weights.linear(f"{name}.mlp.fc2")

    def __call__(self, x: Tensor) -> Tensor:
        x, _ = self.attention(x, norm=self.attention_norm, residual=x)
        return self.up(x, norm=self.mlp_norm, then=self.down, residual=x)


class Encoder:
    def __init__(self, weights: Checkpoint, config: Config, merge: int) -> None:
        name = "model.vision_model"
        self.patch, self.side, self.merge = (
            config["patch_size"],
            config["image_size"] // config["patch_size"],
            merge,
        )
        self.embed = weights.linear(f"{name}.embeddings.patch_embedding")
        self.positions = weights.float32(f"{name}.embeddings.position_embedding.weight")[None]
        self.layers = [
            EncoderLayer(weights, f"{name}.encoder.layers.{i}", config)
            for i in range(config["num_hidden_layers"])
        ]
        self.norm = weights.layer_norm(f"{name}.post_layernorm", config["layer_norm_eps"])
        self.connector = weights.linear("model.connector.modality_projection.proj")

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """One square tile [3, height, width] -> its tokens for the decoder, [tokens, hidden]."""
        side, patch, merge = self.side, self.patch, self.merge
        patches = pixels[:, : side * patch, : side * patch].reshape(3, side, patch, side, patch)
        patches = patches.transpose(1, 3, 0, 2, 4).reshape(1, side * side, -1)
        x = self.embed(paddle.to_tensor(patches, "float32"), self.positions)
        for layer in self.layers:
            x = layer(x)
        # Each square of merge x merge patches becomes one token.
        x = self.norm(x).reshape([side // merge, merge, side // merge, -1])
        return self.connector(x.transpose([0, 2, 1, 3]).reshape([(side // merge) ** 2, -1]))


class DecoderLayer:
    def __init__(self, weights: Checkpoint, name: str, config: Config) -> None:
        self.heads, eps = config["num_attention_heads"], config["rms_norm_eps"]
        self.compute_dtype = weights.compute_dtype
        self.attention_norm = weights.rms_norm(f"{name}.input_layernorm", eps)
        self.qkv = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.out = weights.linear(f"{name}.self_attn.o_proj")
        self.mlp_norm = weights.rms_norm(f"{name}.post_attention_layernorm", eps)
        self.gate_up = weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", activation="swiglu")
        self.down = weights.linear(f"{name}.mlp.down_proj")

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: nn.KVCache) -> Tensor:
        # Four kernel calls. `forward` skips Paddle's search for hooks, which adds up in decoding.
        qkv = self.qkv.forward(x, norm=self.attention_norm)
        attended = cache.attend_qkv(qkv, cos, sin, num_heads=self.heads, compute_dtype=self.compute_dtype)
        x = self.out.forward(attended, residual=x)
        return self.gate_up.forward(x, norm=self.mlp_norm, then=self.down, residual=x)


class Decoder:
    def __init__(self, weights: Checkpoint, config: Config) -> None:
        name = "model.text_model"
        self.config = config
        # The largest weight goes first, while there is room for the copies that packing makes.
        self.head = weights.linear("lm_head" if "lm_head.weight" in weights else f"{name}.embed_tokens")
        self.embedding = weights.stored(f"{name}.embed_tokens.weight")
        self.layers = [
            DecoderLayer(weights, f"{name}.layers.{i}", config) for i in range(config["num_hidden_layers"])
        ]
        self.norm = weights.rms_norm(f"{name}.norm", config["rms_norm_eps"])
        self.context = config["max_position_embeddings"]
        tables = RotaryEmbedding.from_config(config)(self.norm.weight, seq_len=self.context)
        self.cos, self.sin = (table.reshape([self.context, -1]) for table in tables)

    def new_caches(self) -> list[nn.KVCache]:
        return [
            nn.KVCache(1, self.config["num_key_value_heads"], self.config["head_dim"]) for _ in self.layers
        ]

    def embed(self, ids: list[int]) -> Tensor:
        return paddle.nn.functional.embedding(paddle.to_tensor([ids]), self.embedding).astype("float32")

    def __call__(self, x: Tensor, caches: list[nn.KVCache]) -> Tensor:
        """The hidden states of the tokens `x` [1, S, hidden], which follow those in the caches."""
        positions = slice(caches[0].length, caches[0].length + x.shape[1])
        cos, sin = self.cos[positions], self.sin[positions]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cos, sin, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, norm=self.norm)


class SmolVLM:
    def __init__(self, weights: Checkpoint, config: Config) -> None:
        self.image_token = config["image_token_id"]
        self.decoder = Decoder(weights, config["text_config"])
        self.encoder = Encoder(weights, config["vision_config"], config["scale_factor"])

    def embed(self, ids: list[int], tiles: np.ndarray) -> Tensor:
        """The prompt as the decoder reads it. Tiles are encoded one by one, in constant memory."""
        x = self.decoder.embed(ids)[0]
        slots = paddle.to_tensor(np.flatnonzero(np.array(ids) == self.image_token))
        return paddle.scatter(x, slots, paddle.concat([self.encoder(tile) for tile in tiles]))[None]

    @paddle.no_grad()
    def next_logits(self, x: Tensor, caches: list[nn.KVCache]) -> Tensor:
        return self.decoder.logits(self.decoder(x, caches)[0, -1])

    def generate(
        self, ids: list[int], tiles: np.ndarray, stop: Collection[int] = (), repetition_penalty: float = 1.0
    ) -> Iterator[int]:
        """Greedy tokens, up to and including the first that is in `stop`, or until the context is full."""
        if len(ids) >= self.decoder.context:
            raise ValueError(f"the prompt has {len(ids)} tokens; expected fewer than {self.decoder.context}")
        history, caches = list(ids), self.decoder.new_caches()
        with paddle.no_grad():
            x = self.embed(ids, tiles)
        while True:
            logits = self.next_logits(x, caches)
            if repetition_penalty != 1:
                pf.repetition_penalty_(logits, paddle.to_tensor(history), repetition_penalty)
            history.append(int(logits.numpy().argmax()))
            yield history[-1]
            if history[-1] in stop or len(history) == self.decoder.context:
                return
            x = self.decoder.embed(history[-1:])
