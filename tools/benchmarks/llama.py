"""A Llama of SmolLM2-135M's shape, with its loss implemented both in plain Paddle and on our operators."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.nn import Embedding, Layer, LayerList, Linear

import paddle_fusion as pf
from paddle_fusion.rotary import RotaryEmbedding
from paddle_fusion.testing.operators.attention import plain_attention
from paddle_fusion.testing.operators.norm import plain_rms_norm
from paddle_fusion.testing.operators.rope import plain_rope

HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE, LAYERS, VOCABULARY = 576, 1536, 9, 3, 64, 30, 49152


class Block(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = pf.nn.RMSNorm(HIDDEN), pf.nn.RMSNorm(HIDDEN)
        self.qkv = Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias_attr=False)
        self.out = Linear(HIDDEN, HIDDEN, bias_attr=False)
        self.gate_up = Linear(HIDDEN, 2 * INNER, bias_attr=False)
        self.down = Linear(INNER, HIDDEN, bias_attr=False)
        self.fused = [
            pf.nn.FusedLinear.from_linear(linear) for linear in (self.qkv, self.out, self.gate_up, self.down)
        ]

    def plain(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(plain_rms_norm(x, self.attention_norm.weight))
        q, k, v = qkv.reshape([0, 0, -1, HEAD_SIZE]).split([HEADS, KV_HEADS, KV_HEADS], axis=2)
        x = x + self.out(plain_attention(*plain_rope(q, k, cos, sin), v, causal=True).flatten(2))
        gate_up = self.gate_up(plain_rms_norm(x, self.mlp_norm.weight))
        return x + self.down(paddle.incubate.nn.functional.swiglu(gate_up))

    def ours(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv, out, gate_up, down = self.fused
        q, k, v = pf.rope_qkv(qkv(self.attention_norm(x)), cos, sin, num_heads=HEADS, num_kv_heads=KV_HEADS)
        x = out(pf.attention(q, k, v, causal=True).flatten(2), x)
        return down(pf.swiglu(gate_up(self.mlp_norm(x))), x)


class Llama(Layer):
    def __init__(self, layers: int = LAYERS, vocabulary: int = VOCABULARY) -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary, HIDDEN)  # also the head
        self.blocks = LayerList([Block() for _ in range(layers)])
        self.norm = pf.nn.RMSNorm(HIDDEN)
        self.rotary = RotaryEmbedding(HEAD_SIZE, 1e5)

    def loss(self, ids: Tensor, labels: Tensor, fused: bool) -> Tensor:
        x = self.embedding(ids)
        cos, sin = (table.reshape([-1, HEAD_SIZE]) for table in self.rotary(x, seq_len=ids.shape[1]))
        for block in self.blocks:
            x = block.ours(x, cos, sin) if fused else block.plain(x, cos, sin)
        if fused:
            return pf.linear_cross_entropy(self.norm(x), self.embedding.weight.T, labels)
        x = plain_rms_norm(x, self.norm.weight)
        return F.cross_entropy(paddle.matmul(x, self.embedding.weight, transpose_y=True), labels)
