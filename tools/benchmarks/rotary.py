"""Benchmarks packed, QKV and multimodal RoPE against a plain tensor copy and against plain Paddle.

python -m tools.benchmarks.rotary [--quick] [--threads N]

Each time covers the whole call: positions, table lookup and rotation. Plain Paddle gets precomputed cosines
and sines, and has no Python loop over sequences.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf
from paddle_fusion.rotary import (
    RotaryEmbedding,
    RotaryPositionEmbedding,
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
    grid_positions,
)
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.tables import at_least, at_most, print_machine

MAX_TIMES_A_COPY, MIN_SPEED_UP = 1.5, 5.0
HEAD_SIZE, SECTIONS = 128, [16, 24, 24]


@dataclass(frozen=True)
class Workload:
    name: str
    inputs: list[Tensor]
    fused: Callable[[], Sequence[Tensor | None]]
    plain: Callable[[], Sequence[Tensor]]


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin


def packed(tokens: int) -> Workload:
    cuts = np.sort(np.random.default_rng(0).integers(0, tokens, 255))
    offsets = paddle.to_tensor([0, *cuts.tolist(), tokens], "int32")
    t, freqs = paddle.randn([tokens, 16, HEAD_SIZE]), RotaryPositionEmbedding(HEAD_SIZE)(tokens)
    cos, sin = freqs.cos().squeeze(1), freqs.sin().squeeze(1)

    def plain() -> list[Tensor]:
        firsts = paddle.repeat_interleave(offsets[:-1], offsets[1:] - offsets[:-1])
        positions = paddle.arange(tokens, dtype="int32") - firsts
        return [plain_rope(t, paddle.gather(cos, positions), paddle.gather(sin, positions))]

    def fused() -> list[Tensor]:
        return [apply_rotary_pos_emb(t, freqs, "thd", fused=True, cu_seqlens=offsets)]

    return Workload(f"`thd`, 256 sequences, {list(t.shape)}", [t], fused, plain)


def packed_qkv(tokens: int) -> Workload:
    widths = [4 * HEAD_SIZE, HEAD_SIZE, HEAD_SIZE]  # Llama 3 8B: 8 groups of 4 query heads
    qkv, freqs = paddle.randn([tokens, 1, 8, sum(widths)]), RotaryPositionEmbedding(HEAD_SIZE)(tokens)
    cos, sin = freqs.cos(), freqs.sin()

    def plain() -> list[Tensor]:
        q, k, v = qkv.split(widths, axis=-1)
        return [plain_rope(q.reshape([tokens, 1, -1, HEAD_SIZE]), cos, sin), plain_rope(k, cos, sin), v]

    def fused() -> Sequence[Tensor]:
        return apply_fused_qkv_rotary_pos_emb(qkv, freqs, freqs, widths)

    return Workload(f"Packed QKV, {list(qkv.shape)}", [qkv], fused, plain)


def multimodal(tokens: int) -> Workload:
    q, k = (paddle.randn([1, tokens, heads, HEAD_SIZE]) for heads in (16, 2))  # PaddleOCR-VL's decoder
    rows, columns = grid_positions([[1, tokens // 32, 32]]).unbind(1)
    positions = paddle.stack([paddle.zeros_like(rows), rows, columns]).unsqueeze(1)
    embedding = RotaryEmbedding(HEAD_SIZE, 5e5, scaling={"mrope_section": SECTIONS})
    angles = positions.astype("float32").unsqueeze(3) * embedding.inv_freq.tile([2])
    by_axis = angles.cos(), angles.sin()

    def plain() -> list[Tensor]:
        cos, sin = (
            paddle.concat([part[i % 3] for i, part in enumerate(x.split(SECTIONS * 2, -1))], -1).unsqueeze(2)
            for x in by_axis
        )
        return [plain_rope(q, cos, sin), plain_rope(k, cos, sin)]

    def fused() -> Sequence[Tensor | None]:
        return pf.rope(q, k, *embedding(q, positions))

    return Workload(f"M-RoPE with its tables, q {list(q.shape)}, k {list(k.shape)}", [q, k], fused, plain)


def row(workload: Workload, rounds: int) -> str:
    for actual, expected in zip(workload.fused(), workload.plain(), strict=True):
        np.testing.assert_allclose(np.array(actual), expected.numpy(), atol=1e-3)
    contenders = {
        "fused": workload.fused,
        "copy": lambda: [x.clone() for x in workload.inputs],
        "plain": workload.plain,
    }
    seconds = interleaved(contenders, rounds)
    cost, gain = seconds["fused"] / seconds["copy"], seconds["plain"] / seconds["fused"]
    cells = [
        workload.name,
        pf.explain(workload.fused).backend,
        *(f"{time * 1e3:.2f}" for time in seconds.values()),
        at_most(cost, MAX_TIMES_A_COPY),
        at_least(gain, MIN_SPEED_UP),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.rotary", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to show that it runs")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    paddle.set_device("cpu")
    paddle.seed(0)
    pf.set_num_threads(options.threads)
    print_machine()
    print(f"float32 on the CPU, threads: {options.threads}\n")
    print("| Workload | Backend | Fused, ms | Copy, ms | Plain Paddle, ms | Fused / copy | Plain / fused |")
    print("|---|---|---:|---:|---:|---:|---:|")
    # Tensors stay under 32 MiB: above that, a copy spends most of its time on page faults.
    for build, tokens in ((packed, 2048), (packed_qkv, 1024), (multimodal, 2048)):
        print(row(build(64), 1) if options.quick else row(build(tokens), 15), flush=True)


if __name__ == "__main__":
    main()
