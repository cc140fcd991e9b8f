"""Measures how the operators scale with threads and with length (1 to 32,768 tokens), and their memory use.

python -m tools.benchmarks.scaling [--quick]

It needs no other framework, such as PyTorch.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from timeit import timeit
from typing import Any

import paddle
from paddle import Tensor

import paddle_fusion as pf
from paddle_fusion.testing.operators import OPERATORS
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.memory import peak_rise_mib
from tools.benchmarks.processes import in_new_process
from tools.benchmarks.tables import at_least, at_most, print_machine, print_table

WIDTH = 1024
MAX_PLAIN_SCORES = 2**28  # plain attention holds several copies of them
Shapes = list[list[int]]

SHAPES: dict[str, Callable[[int], Shapes]] = {
    "rms_norm": lambda n: [[n, WIDTH], [WIDTH]],
    "add_rms_norm": lambda n: [[n, WIDTH], [n, WIDTH], [WIDTH]],
    "layer_norm": lambda n: [[n, WIDTH], [WIDTH], [WIDTH]],
    "swiglu": lambda n: [[n, WIDTH], [n, WIDTH]],
    "geglu": lambda n: [[n, WIDTH], [n, WIDTH]],
    "bias_act": lambda n: [[n, WIDTH], [WIDTH]],
    "rope": lambda n: [[1, n, 8, 128], [1, n, 2, 128], [n, 128], [n, 128]],
    "masked_softmax": lambda n: [[n, WIDTH], [WIDTH]],
    "attention": lambda n: [[1, min(n, MAX_PLAIN_SCORES // n), 1, 64], [1, n, 1, 64], [1, n, 1, 64]],
}


def draw(shapes: Shapes) -> list[Tensor]:
    return [paddle.rand(shape) for shape in shapes]


def on_threads(threads: int, function: Callable[[], Any], calls: int) -> Callable[[], None]:
    def run() -> None:
        pf.set_num_threads(threads)
        for _ in range(calls):
            function()

    return run


def gain_from_two_threads(function: Callable[[], Any], calls: int = 1) -> float:
    seconds = interleaved({str(n): on_threads(n, function, calls) for n in (1, 2)}, 11)
    return seconds["1"] / seconds["2"]


def thread_rows(tokens: int) -> Iterator[list[str]]:
    linear: Any = pf.nn.FusedLinear(paddle.rand([768, 3072]), weight_dtype="bfloat16")
    q, kv = draw([[1, tokens, 12, 128], [1, tokens, 2, 128]])
    large = {
        f"Attention, {tokens} keys, 12 x 64": partial(pf.attention, *draw([[1, tokens, 12, 64]] * 3)),
        f"Causal attention, {tokens} keys, 12/2 x 128": partial(pf.attention, q, kv, kv, causal=True),
        f"Linear, {tokens} rows, 768 x 3072": partial(linear, paddle.rand([tokens, 768])),
    }
    for name, function in large.items():
        yield [name, at_least(gain_from_two_threads(function), 1.8)]
    small = {
        f"{name}, {n} tokens": gain_from_two_threads(partial(getattr(pf, name), *draw(shapes(n))), 20)
        for name, shapes in SHAPES.items()
        for n in (1, 8, 32, 128)
        if n <= tokens
    }
    worst = min(small, key=small.__getitem__)
    yield [f"The worst of {len(small)} small calls: {worst}", at_least(small[worst], 0.95)]  # 1, less noise


def gain_in_total(function: Callable[[], Any], calls: int) -> float:
    """On a full host a turn gets either a whole core or half of one, so a median shows only the commoner."""
    turns = [[timeit(on_threads(n, function, calls), number=1) for n in (1, 2)] for _ in range(30)]
    one, two = map(sum, zip(*turns, strict=True))
    return one / two


def busy_rows(seconds: float) -> Iterator[list[str]]:
    """Beside one and two processes that never rest. Each turn is long enough to span many time slices."""
    linear: Any = pf.nn.FusedLinear(paddle.rand([768, 3072]), weight_dtype="bfloat16")
    q, kv = draw([[1, 1, 12, 128], [1, 2048, 2, 128]])
    calls = {
        "RMSNorm, 256 tokens": partial(pf.rms_norm, *draw(SHAPES["rms_norm"](256))),
        "Decode attention, 2048 keys": partial(pf.attention, q, kv, kv),
        "Linear, one row": partial(linear, paddle.rand([1, 768])),
        "Linear, 1024 rows": partial(linear, paddle.rand([1024, 768])),
    }
    for name, function in calls.items():
        count, gains = 1 + int(seconds / interleaved({name: function})[name]), []
        with ExitStack() as others:
            for _ in range(2):
                others.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
                gains.append(gain_in_total(function, count))
        yield [name, *(at_least(gain, 0.95) for gain in gains)]  # 1, less noise


def size_rows(sizes: list[int]) -> Iterator[list[str]]:
    for name, shapes in SHAPES.items():
        leads = []
        for n in sizes:
            inputs = draw(shapes(n))
            contenders = {
                "ours": partial(getattr(pf, name), *inputs),
                "plain": partial(OPERATORS[name].baseline, *inputs),
            }
            seconds = interleaved(contenders, 3 if n > 4096 else 7, 0.01)
            leads.append(seconds["plain"] / seconds["ours"])
        yield [name, *(f"{lead:.1f}" for lead in leads), at_least(min(leads), 1)]


def attention_mib(tokens: int, heads: int) -> float:
    """Attention's peak memory beyond its inputs and output."""
    q, k, v = draw([[1, tokens, heads, 72]] * 3)
    return peak_rise_mib(partial(pf.attention, q, k, v)) - q.size * 4 / 2**20


def length_rows(tokens: int, page: int) -> Iterator[list[str]]:
    yield [
        f"Attention [1, {page}, 16, 72], MiB beyond inputs and output",
        at_most(in_new_process(attention_mib, page, 16), 64),
    ]
    yield [
        f"The same at {10 * page} tokens and 2 heads",
        at_most(in_new_process(attention_mib, 10 * page, 2), 64),
    ]
    seconds = interleaved(
        {str(n): partial(pf.attention, *draw([[1, n, 4, 72]] * 3)) for n in (tokens, 10 * tokens)}
    )
    growth = seconds[str(10 * tokens)] / seconds[str(tokens)]
    yield [
        f"Attention's time, {10 * tokens} tokens ÷ {tokens}; the arithmetic grows 100-fold",
        at_most(growth, 110),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.scaling", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to show that it runs")
    quick = parser.parse_args().quick
    tokens, sizes = (8, [1, 8]) if quick else (1024, [1, 8, 64, 512, 4096, 32768])
    paddle.set_device("cpu")
    print_machine()
    with pf.use_backend("cpu"):
        print_table(["Work", "One thread's time ÷ two's"], thread_rows(tokens))
        header = ["One thread's total time ÷ two's", "Beside one busy process", "Beside two"]
        print_table(header, busy_rows(0.001 if quick else 0.1))
        for threads in (1, 2):
            pf.set_num_threads(threads)
            print_table(
                [f"Plain Paddle ÷ ours by tokens; threads: {threads}", *map(str, sizes), "Least"],
                size_rows(sizes),
            )
        print_table(["Length", "Measured"], length_rows(tokens, 64 if quick else 4884))


if __name__ == "__main__":
    main()
