"""Measures the share of a decode step that a patched model spends on its guards, in the library's own loop.

The model is PaddleFormers' Llama with SmolLM2-135M's shape and random weights. Its blocks are small, so their
guards weigh more than in the larger document models. Needs the `paddleformers` extra.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from unittest import mock

import paddle
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

import paddle_fusion as pf
from paddle_fusion.integrations.generation.stack import StackForward
from paddle_fusion.integrations.serving import FusedForward
from paddle_fusion.integrations.verify.guards import Guards
from tools.benchmarks.tables import at_most, milliseconds, print_machine, print_table

SMOLLM = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
CHECKS = (FusedForward, "verified"), (StackForward, "_runs_only_known_code"), (Guards, "hold")
TARGET = 3  # per cent


class Stopwatch:
    """Adds up the time spent in the functions that it wraps, which may call each other."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def timing(self, function: Callable[..., object]) -> Callable[..., object]:
        def timed(*args: object) -> object:
            start = time.perf_counter()
            self._depth += 1
            result = function(*args)
            self._depth -= 1
            self.seconds += 0 if self._depth else time.perf_counter() - start
            return result

        return timed


def measure(model: LlamaForCausalLM, tokens: int) -> tuple[float, float]:
    """Seconds per step, and the guards' share of them. `min_new_tokens` keeps the call off the engine."""
    watch, ids = Stopwatch(), paddle.to_tensor([[10, 11, 12, 13]])
    with ExitStack() as patches:
        for cls, name in CHECKS:
            patches.enter_context(mock.patch.object(cls, name, watch.timing(getattr(cls, name))))
        start = time.perf_counter()
        model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, use_cache=True)
        seconds = time.perf_counter() - start
    return seconds / tokens, watch.seconds / seconds


def row(weight_dtype: str | None, model: LlamaForCausalLM, tokens: int, rounds: int) -> list[str]:
    pf.patch(model, weight_dtype, verbose=False)
    _, *runs = (measure(model, tokens) for _ in range(1 + rounds))
    seconds, share = (median(column) for column in zip(*runs, strict=True))
    return [weight_dtype or "float32", milliseconds(seconds), at_most(100 * share, TARGET)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to prove that it runs")
    layers, vocabulary, tokens, rounds = (2, 128, 4, 1) if parser.parse_args().quick else (30, 49152, 64, 5)
    pf.set_num_threads(len(os.sched_getaffinity(0)))
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, **SMOLLM))
    model.eval()

    print_machine()
    rows = [row(x, model, tokens, rounds) for x in (None, "bfloat16")]
    print_table(["Weights", "A step, ms", "Guards, %"], rows)


if __name__ == "__main__":
    main()
