"""Benchmarks SmolVLM-256M against Transformers on PyTorch.

    python -m tools.benchmarks.generation [--quick]

It needs Linux, PyTorch and the extra `examples`. opticks.txt, on which accuracy is measured,
is from Query 31 of Isaac Newton's Opticks (fourth edition, 1730), which is in the public domain.
"""

from __future__ import annotations

import argparse
import logging
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import paddle
from PIL import Image

import paddle_fusion as pf
from paddle_fusion.cli.generate import SAMPLE_IMAGE
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm import DEFAULT_MODEL
from paddle_fusion.models.smolvlm.config import read_config
from paddle_fusion.models.smolvlm.processor import Processor
from paddle_fusion.testing.timing import interleaved
from tools import tiny_smolvlm
from tools.benchmarks import generators
from tools.benchmarks.generators import Job
from tools.benchmarks.processes import new_process
from tools.benchmarks.tables import at_least, print_machine, print_table

QUESTION = "Describe this image in detail."
TEXT = Path(__file__).parents[1] / "opticks.txt"
LABELS = {
    "pytorch": "Transformers on PyTorch, float32",
    "float32": "paddle_fusion, float32 weights",
    "bfloat16": "paddle_fusion, bfloat16 weights",
    "int8": "paddle_fusion, int8 weights",
}
REST = 0.25  # seconds for the last contender's threads to stop spinning


@dataclass
class Result:
    """What one contender did. The lists have an entry for each round."""

    first_token: list[float] = field(default_factory=list)
    rate: list[float] = field(default_factory=list)
    texts: set[tuple[int, ...]] = field(default_factory=set)
    peak_bytes: int = 0
    perplexity: float = math.nan
    choices: np.ndarray = field(default_factory=lambda: np.empty(0))


def prepare(folder: Path, threads: int, new_tokens: int, passages: int) -> Job:
    config = read_config(folder)
    processor = Processor(folder, config)
    ids, tiles = processor(Image.open(SAMPLE_IMAGE), QUESTION, split=False)
    pixels = np.stack([processor.tiler.pixels(tile) for tile in tiles])
    paragraphs = TEXT.read_text("utf-8").split("\n\n")
    text = processor.chat.tokenizer.encode("\n\n".join(" ".join(lines.split()) for lines in paragraphs)).ids
    cut = [text[start : start + 512] for start in range(0, 512 * passages, 512)]
    return Job(folder, config, threads, ids, pixels, new_tokens, cut)


def bfloat16_bytes_per_token(job: Job) -> int:
    """The size of the decoder's matrices and its output head, all of which each token reads."""
    config = job.config["text_config"]
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    # q and the output, k and v; then gate, up and down.
    layer = config["hidden_size"] * (2 * heads * config["head_dim"] + 3 * config["intermediate_size"])
    return int(2 * (layer * config["num_hidden_layers"] + config["vocab_size"] * config["hidden_size"]))


def bandwidth_meter(size: int, threads: int, pool: ThreadPoolExecutor) -> Callable[[], float]:
    """Measures bytes per second through `size` bytes: the best of NumPy and of our kernels on one matrix."""
    depth = 1024
    x, readers = paddle.ones([1, depth]), {}
    for dtype, element_bytes in (("float32", 4), ("bfloat16", 2), ("int8", 1)):
        weight = paddle.ones([depth, size // (element_bytes * depth)], "bfloat16")
        readers[dtype] = partial(
            pf.nn.FusedLinear(weight, weight_dtype=dtype, compute_dtype=dtype).forward, x
        )
    shares = np.array_split(np.ones(size // 4, "float32"), threads)
    readers["numpy"] = partial(lambda: list(pool.map(np.max, shares)))
    return lambda: size / min(interleaved(readers, rounds=3, burst=0.1, rest=0.05).values())


@contextmanager
def contender(name: str, job: Job) -> Iterator[Callable[[str], Any]]:
    """A function that calls a method of that `Generator`, in a process of its own."""
    variables = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    if name == "pytorch":
        variables["OMP_NUM_THREADS"] = str(job.threads)  # importing Paddle has set it to 1
    with new_process(**variables) as process:
        process.submit(generators.start, name, job).result()
        yield lambda method: process.submit(generators.call, method).result()


def race(job: Job, rounds: int) -> tuple[dict[str, Result], float]:
    """Each contender's result, and the read bandwidth. All take turns; a first round warms them up."""
    results: dict[str, Result] = defaultdict(Result)
    with ExitStack() as stack:
        processes = {name: stack.enter_context(contender(name, job)) for name in LABELS}
        pool = stack.enter_context(ThreadPoolExecutor(job.threads))
        bandwidth, bandwidths = bandwidth_meter(bfloat16_bytes_per_token(job), job.threads, pool), []
        for process in processes.values():
            process("generate")
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            for name, process in processes.items():
                time.sleep(REST)
                tokens, first_token, rate = process("generate")
                results[name].texts.add(tuple(tokens))
                results[name].first_token.append(first_token)
                results[name].rate.append(rate)
            bandwidths.append(bandwidth())
        for name, process in processes.items():
            results[name].peak_bytes = process("peak_bytes")
            results[name].perplexity, results[name].choices = process("predict_text")
    return dict(results), median(bandwidths)


def linear_speedup(rows: int, depth: int, width: int, weight_dtype: str) -> float:
    x, weight = paddle.randn([rows, depth]), paddle.randn([depth, width])
    layer = pf.nn.FusedLinear(weight, weight_dtype=weight_dtype)
    seconds = interleaved(
        {"fused": lambda: layer(x), "paddle": lambda: paddle.matmul(x, weight)}, burst=0.1, rest=0.05
    )
    return seconds["paddle"] / seconds["fused"]


def print_contenders(results: dict[str, Result]) -> None:
    peer, rows = results["pytorch"], []
    for name, result in results.items():
        rows.append(
            [
                LABELS[name],
                f"{median(result.first_token):.2f}",
                f"{median(result.rate):.1f}",
                f"{result.peak_bytes / 2**20:.0f}",
                "yes" if result.texts == peer.texts else "no",
                f"{result.perplexity:.2f}",
                f"{np.mean(result.choices == peer.choices):.1%}",
            ]
        )
    header = ["Contender", "First token, s", "Tokens/s", "Peak memory, MiB", "Same greedy text"]
    print_table([*header, "Perplexity", "Top-1 agreement"], rows)


def print_targets(results: dict[str, Result], limit: float, linear: dict[str, tuple[float, float]]) -> None:
    ours, peer = results["bfloat16"], results["pytorch"]
    ratios = {
        "Speed to the first token / PyTorch's": (median(peer.first_token) / median(ours.first_token), 1.5),
        "Tokens/s / PyTorch's": (median(ours.rate) / median(peer.rate), 3),
        "Tokens/s / the limit": (median(ours.rate) / limit, 0.7),
        "PyTorch's peak memory / ours": (peer.peak_bytes / ours.peak_bytes, 1),
        **linear,
    }
    rows = [[name, at_least(value, target)] for name, (value, target) in ratios.items()]
    print_table(["Ratio, with bfloat16 weights", "Measured"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a tiny random model, to prove that it runs")
    quick = parser.parse_args().quick
    logging.disable(logging.INFO)  # Paddle turns on every library's log
    threads = len(os.sched_getaffinity(0))
    pf.set_num_threads(threads)

    with tempfile.TemporaryDirectory() as scratch:
        if quick:
            job = prepare(tiny_smolvlm.write(Path(scratch)), threads, new_tokens=8, passages=1)
        else:
            job = prepare(model_folder(DEFAULT_MODEL), threads, new_tokens=64, passages=4)
        results, bandwidth = race(job, 1 if quick else 5)
    linear = {}
    for *sizes, target in ((1, 1536, 32000, 1.7), (1024, 768, 3072, 0.95)):
        rows, depth, width = (max(size // 16, 1) if quick else size for size in sizes)
        name = f"FusedLinear's speed / Paddle's float32 matmul, [{rows}, {depth}] x [{depth}, {width}]"
        linear[name] = (linear_speedup(rows, depth, width, "bfloat16"), target)

    size, predicted = bfloat16_bytes_per_token(job), len(results["pytorch"].choices)
    limit = bandwidth / size
    print_machine()
    print(f"{threads} thread(s); one image, {len(job.ids)} tokens of prompt, {job.new_tokens} new; medians.")
    print(f"Limit: {bandwidth / 1e9:.1f} GB/s read / {size / 1e6:.1f} MB of weights = {limit:.0f} tokens/s.")
    print(f"Perplexity and agreement with PyTorch: {predicted} tokens of Newton's Opticks.")
    print_contenders(results)
    print_targets(results, limit, linear)
    if any(results[name].texts != results["pytorch"].texts for name in ("float32", "bfloat16")):
        sys.exit("error: the greedy text differs from PyTorch's")
