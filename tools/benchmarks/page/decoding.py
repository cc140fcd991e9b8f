"""Times decoding without speculation.

One request is compared with the memory-bandwidth limit, and batches with llama-batched-bench.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from paddle_fusion.engine import Engine, Request
from paddle_fusion.models import SmolVLM
from tools.benchmarks.generation import REST, bandwidth_meter
from tools.benchmarks.page import FLASH_ATTENTION, MODEL
from tools.benchmarks.page.sizes import cache_bytes, decoder_bytes
from tools.benchmarks.tables import at_least, print_table

PAGE_CONTEXT = 1200  # tokens, halfway through the answer to a page
BATCH_PROMPT = 128
BATCH_TARGETS = {1: None, 4: 1.5, 12: 2.0, 20: 2.0}


def tokens_per_second(engine: Engine, rows: int, prompt: int, steps: int) -> float:
    """Over `steps` steps in which every row decodes, sampling and Python included."""
    prompts = np.random.default_rng(0).integers(1000, 50_000, (rows, prompt))
    generations = [engine.submit(Request(ids, max_new_tokens=steps + rows + 1)) for ids in prompts]
    while not all(generation.tokens for generation in generations):
        engine.step()
    start = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(steps))
    seconds = time.perf_counter() - start
    for generation in generations:
        engine.cancel(generation)
    return tokens / seconds


def llama_tokens_per_second(
    options: argparse.Namespace, rows: int, steps: int, flash_attention: str
) -> float:
    sizes = ("-npl", rows, "-npp", BATCH_PROMPT, "-ntg", steps, "-c", rows * 256)
    flags = ("-m", options.gguf, "-t", options.threads, "-fa", flash_attention, "--output-format", "jsonl")
    command = [str(x) for x in (options.llama / "llama-batched-bench", *sizes, *flags)]
    time.sleep(REST)
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return next(json.loads(line)["speed_tg"] for line in printed.splitlines() if line.startswith("{"))


def against_the_read_limit(options: argparse.Namespace, steps: int) -> Iterator[list[str]]:
    for dtype in ("bfloat16", "int8"):
        model = SmolVLM(MODEL, compute_dtype=dtype)
        engine = Engine(model.spec, model.weights, speculate=False)
        size = decoder_bytes(model) + cache_bytes(model, PAGE_CONTEXT)
        with ThreadPoolExecutor(options.threads) as pool:
            meter = bandwidth_meter(size, options.threads, pool)
            turns = [
                (meter(), tokens_per_second(engine, 1, PAGE_CONTEXT - steps // 2, steps))
                for _ in range(2 * options.rounds - 1)
            ]
        limit, rate = (median(column) for column in zip(*turns, strict=True))
        figures = f"{size / 1e6:.0f}", f"{limit / 1e9:.1f}", f"{rate:.1f}"
        yield [dtype, *figures, at_least(rate * size / limit, 0.85)]


def against_llama(options: argparse.Namespace, steps: int) -> Iterator[list[str]]:
    model = SmolVLM(MODEL, compute_dtype="int8")
    engine, modes = (
        Engine(model.spec, model.weights, speculate=False),
        FLASH_ATTENTION if options.llama else (),
    )
    for rows, target in BATCH_TARGETS.items():
        turns = [
            [
                tokens_per_second(engine, rows, BATCH_PROMPT, steps),
                *(llama_tokens_per_second(options, rows, steps, mode) for mode in modes),
            ]
            for _ in range(options.rounds)
        ]
        own, *peers = (median(column) for column in zip(*turns, strict=True))
        if not peers:
            yield [str(rows), f"{own:.0f}", "", ""]
            continue
        ratio = own / max(peers)
        verdict = at_least(ratio, target) if target else f"{ratio:.2f}"
        yield [str(rows), f"{own:.0f}", f"{max(peers):.0f}", verdict]


def report(options: argparse.Namespace) -> None:
    steps = 2 if options.quick else 64
    header = [f"One request at {PAGE_CONTEXT} tokens", "MB a token", "Read limit, GB/s", "Tokens/s", "Share"]
    print_table(header, against_the_read_limit(options, steps))
    print_table(["Rows", "Ours in int8, tokens/s", "llama.cpp Q8_0", "Ratio"], against_llama(options, steps))
