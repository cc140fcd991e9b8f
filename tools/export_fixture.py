"""Exports a small model built on every operator: `python -m tools.export_fixture FOLDER`.

tests/export/fixture holds one such program, on the native operators, which later releases must open.
Do not overwrite it; when an operator is added, export another beside it.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf

WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 64, 4, 2, 8
LENGTHS = (3, 17)


class Block(paddle.nn.Layer):
    """[B, S, 64] -> [B, S, 16]."""

    def __init__(self) -> None:
        super().__init__()
        random = np.random.default_rng(0)

        def parameter(*shape: int) -> Tensor:
            values = paddle.nn.initializer.Assign(random.standard_normal(shape).astype("float32"))
            return self.create_parameter(list(shape), default_initializer=values)

        self.scale, self.bias, self.head = parameter(WIDTH), parameter(WIDTH), parameter(16, 16)
        angles = np.tile(np.arange(32)[:, None] * 0.3 ** np.arange(HEAD_SIZE // 2), 2).astype("float32")
        self.register_buffer("cos", paddle.to_tensor(np.cos(angles)))
        self.register_buffer("sin", paddle.to_tensor(np.sin(angles)))

    def forward(self, x: Tensor) -> Tensor:
        ids = paddle.argmax(x[:, :, :16], axis=-1)
        hidden, total = pf.add_rms_norm(pf.rms_norm(x, self.scale), x, self.scale)
        hidden, _ = pf.add_layer_norm(pf.layer_norm(hidden, self.scale, self.bias), total)
        q, k, v = pf.rope_qkv(hidden, self.cos, self.sin, num_heads=HEADS, num_kv_heads=KV_HEADS)
        q, k = pf.rope(q, k, self.cos, self.sin, interleaved=True)
        v, _ = pf.rope(v, None, self.cos, self.sin, ids)
        attended = pf.attention(q, k, v, causal=True)
        offsets = paddle.arange(paddle.shape(x)[0] + 1, dtype="int64") * paddle.shape(x)[1].astype("int64")
        packed = pf.attention_varlen(attended.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets)
        mixed = (attended + packed.reshape(paddle.shape(attended))).reshape([0, 0, HEADS * HEAD_SIZE])
        gated = pf.geglu(pf.swiglu(mixed), pf.bias_act(mixed[:, :, :16], self.bias[:16]))
        penalised = pf.repetition_penalty(gated.flatten(0, 1), ids.reshape([-1, 1]), 1.5)
        losses = pf.linear_cross_entropy(gated, self.head, ids, reduction="none")
        return pf.masked_softmax(penalised, scale=4.0).reshape(paddle.shape(gated)) + losses.unsqueeze(-1)


def export(folder: Path) -> None:
    """Writes model.*, and answers.npz with x3 -> y3 and x17 -> y17 from eager mode."""
    block = Block()
    block.eval()
    answers: dict[str, Any] = {}
    for batch, length in enumerate(LENGTHS, 1):
        x = np.random.default_rng(length).standard_normal((batch, length, WIDTH)).astype("float32")
        with pf.use_backend("paddle"):
            answers |= {f"x{length}": x, f"y{length}": block(paddle.to_tensor(x)).numpy()}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "answers.npz", **answers)
    spec = [paddle.static.InputSpec([None, None, WIDTH], "float32", "x")]
    with paddle.no_grad():
        paddle.jit.save(paddle.jit.to_static(block, input_spec=spec, full_graph=True), str(folder / "model"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    export(parser.parse_args().folder)
