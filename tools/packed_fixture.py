"""Saves a model with packed weights as a checkpoint and as an exported program, for compatibility tests.

    python -m tools.packed_fixture FOLDER

tests/export/packed holds the files written by format version 1, in a folder for each `weight_dtype`. Later
releases must load them, so do not overwrite them.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf
from paddle_fusion.integrations import GatedMLP
from tools.export_fixture import LENGTHS

WEIGHT_DTYPES = (None, "float32", "bfloat16", "float16", "int8")
WIDTH, INNER = 18, 21  # neither is a whole panel, nor a multiple of 4


class Mlp(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = paddle.nn.Linear(WIDTH, INNER), paddle.nn.Linear(WIDTH, INNER)
        self.down_proj, self.act_fn = paddle.nn.Linear(INNER, WIDTH), paddle.nn.Silu()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class PackedBlock(paddle.nn.Layer):
    """[B, S, 18] -> [B, S, 23], through every kind of layer that packs its weights."""

    def __init__(self, weight_dtype: str | None) -> None:
        super().__init__()

        def fused(depth: int, *widths: int, activation: str | None = None) -> pf.nn.FusedLinear:
            weights = [paddle.randn([depth, width]) * depth**-0.5 for width in widths]
            biases = [paddle.randn([width]) for width in widths]
            return pf.nn.FusedLinear(weights, biases, weight_dtype=weight_dtype, activation=activation)

        self.attention, self.norm, self.mlp = pf.nn.SiglipAttention(WIDTH, 3), pf.nn.RMSNorm(WIDTH), Mlp()
        self.gate_up, self.down = fused(WIDTH, 2 * INNER, activation="swiglu"), fused(INNER, WIDTH)
        self.head = fused(WIDTH, 17, 6, activation="gelu")
        if weight_dtype:
            self.attention.pack(weight_dtype)
        pf.patch(self.mlp, weight_dtype, rules={Mlp: GatedMLP()}, verbose=False)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        x = self.attention.out_proj(self.attention.q_proj(x)) + self.mlp(x)
        return self.head(self.down(self.gate_up(x, norm=self.norm), x))


def store(folder: Path, weight_dtype: str | None) -> None:
    """Writes checkpoint.pdparams, model.*, and answers.npz with x3 -> y3 and x17 -> y17 from eager mode."""
    paddle.seed(0)
    block = PackedBlock(weight_dtype)
    answers: dict[str, np.ndarray] = {}
    folder.mkdir(parents=True, exist_ok=True)
    with paddle.no_grad():
        for batch, length in enumerate(LENGTHS, 1):
            x = paddle.randn([batch, length, WIDTH])
            answers |= {f"x{length}": x.numpy(), f"y{length}": block(x).numpy()}
        np.savez(folder / "answers.npz", allow_pickle=False, **answers)
        paddle.save(block.state_dict(), str(folder / "checkpoint.pdparams"))
        spec = [paddle.static.InputSpec([None, None, WIDTH], "float32", "x")]
        paddle.jit.save(paddle.jit.to_static(block, input_spec=spec, full_graph=True), str(folder / "model"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name in WEIGHT_DTYPES:
        store(root / (name or "shared"), name)
