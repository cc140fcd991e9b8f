"""Benchmarks linear layers on 1 to 64 rows against the roofline: the memory or the compute bound."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle

import paddle_fusion as pf
from tools.benchmarks.matrix_units.race import Local, Settings, race
from tools.benchmarks.tables import at_most, print_table

ROWS = (1, 2, 4, 6, 7, 8, 12, 16, 24, 32, 48, 64)
LAYERS, DEPTH, WIDTH = 16, 1024, 6144
MANY_ROWS, TIMED_LAYERS = 512, 4  # for the rate of arithmetic
TARGET = 1.3
# weight_dtype, compute_dtype, and the bytes of one weight.
MODES = {
    "shared weights": (None, None, 4),
    "float32 weights": ("float32", None, 4),
    "bfloat16 weights": ("bfloat16", None, 2),
    "int8 weights": ("int8", None, 1),
    "compute bfloat16": ("bfloat16", "bfloat16", 2),
    "compute int8": ("int8", "int8", 1),
}


def through(layers: Sequence[pf.nn.FusedLinear], rows: int) -> Local:
    x = paddle.randn([rows, layers[0].in_features])

    def run() -> None:
        for layer in layers:
            layer(x)

    return Local(run)


def measure(
    layers: Sequence[pf.nn.FusedLinear], size: int, threads: int, rounds: int
) -> tuple[float, float, dict[int, float]]:
    """The seconds to read `size` bytes, those of one row's arithmetic, and each row count's ratio."""
    pf.set_num_threads(threads)
    shares = np.array_split(np.ones(size // 4, "float32"), threads)
    with ThreadPoolExecutor(threads) as pool:
        contenders = {str(rows): through(layers, rows) for rows in ROWS}
        contenders["arithmetic"] = through(layers[:TIMED_LAYERS], MANY_ROWS)
        contenders["read"] = Local(lambda: list(pool.map(np.max, shares)), "NumPy")
        seconds = race(contenders, rounds, burst=0.015, rest=0.02)
    read = min(seconds["read"], seconds["1"])
    row = seconds["arithmetic"] * len(layers) / TIMED_LAYERS / MANY_ROWS
    return read, row, {rows: seconds[str(rows)] / max(read, rows * row) for rows in ROWS}


def report(settings: Settings) -> None:
    depth, width = settings.size(DEPTH), settings.size(WIDTH)
    print(f"\n{LAYERS} linears of [{depth}, {width}], by rows: time / the larger of reading and arithmetic.")
    print(f"Reading is the quicker of NumPy and one row; arithmetic is the mode's own on {MANY_ROWS} rows.")
    weight, count = paddle.randn([depth, width]), LAYERS * depth * width
    table, worst = [], []
    for mode, (weight_dtype, compute_dtype, itemsize) in MODES.items():
        layers = [
            pf.nn.FusedLinear(weight.clone(), weight_dtype=weight_dtype, compute_dtype=compute_dtype)
            for _ in range(LAYERS)
        ]
        for threads in settings.threads:
            read, row, ratios = measure(layers, count * itemsize, threads, settings.rounds(3))
            rates = [f"{count * itemsize / read / 1e9:.1f}", f"{2 * count / row / 1e9:.0f}"]
            cells = [f"{ratio:.2f}" for ratio in ratios.values()]
            table.append([mode, str(threads), *rates, *cells, at_most(max(ratios.values()), TARGET)])
            worst += [
                (ratio, f"{mode}, {rows} row(s), {threads} thread(s)") for rows, ratio in ratios.items()
            ]
    print_table(["Mode", "Threads", "GB/s", "GOP/s", *map(str, ROWS), "Worst"], table)
    ratio, where = max(worst)
    print(f"\nWorst: {at_most(ratio, TARGET)}, with {where}.")
