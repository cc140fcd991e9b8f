"""Benchmarks a training step of a small PaddleFormers Llama: 1,500 tokens, a vocabulary of 100,000.

python -m tools.benchmarks.loss [--quick]
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from importlib import import_module

import paddle

import paddle_fusion as pf
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.memory import peak_rise_mib
from tools.benchmarks.processes import in_new_process
from tools.benchmarks.tables import at_least, print_machine, print_table


def step(quick: bool, is_patched: bool) -> Callable[[], None]:
    pf.set_num_threads(len(os.sched_getaffinity(0)))
    tokens, words = (50, 1000) if quick else (1500, 100_000)
    model = import_module("tests.integrations.tiny").formers_llama(vocab_size=words)
    if is_patched:
        pf.patch(model, verbose=False)
    ids = paddle.randint(0, words, [1, tokens])
    return lambda: model(ids, labels=ids)[0].backward()


def peak_mib(quick: bool, is_patched: bool) -> float:
    return peak_rise_mib(step(quick, is_patched))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.loss", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to show that it runs")
    quick = parser.parse_args().quick
    stock_mib, our_mib = (in_new_process(peak_mib, quick, is_patched) for is_patched in (False, True))
    stock, ours = interleaved({"stock": step(quick, False), "ours": step(quick, True)}, 3).values()
    print_machine()
    print_table(
        ["Forward and backward", "Patched", "Unpatched", "Ratio"],
        [
            ["Peak, MiB", f"{our_mib:.0f}", f"{stock_mib:.0f}", at_least(stock_mib / max(our_mib, 1), 4)],
            ["Seconds", f"{ours:.2f}", f"{stock:.2f}", at_least(stock / ours, 1)],
        ],
    )


if __name__ == "__main__":
    main()
