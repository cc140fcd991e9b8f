"""Benchmarks forward plus backward against PyTorch, and a fine-tuning step against plain Paddle, in float32.

python -m tools.benchmarks.training [--quick] [--threads N]
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
import torch

import paddle_fusion as pf
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks import llama, workloads
from tools.benchmarks.memory import peak_rise_mib
from tools.benchmarks.operators import SPIN_SECONDS
from tools.benchmarks.processes import in_new_process
from tools.benchmarks.tables import at_least, milliseconds, print_machine, print_table
from tools.benchmarks.workloads import COMPILED, EAGER, OURS, Function, Workload


def both_passes(function: Function, inputs: list[Any], count: int, grad: Function) -> Callable[[], Any]:
    """The gradients of the first `count` inputs. The outputs serve as their own incoming gradients."""

    def run() -> Any:
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        return grad(outputs, inputs[:count], [output.detach() for output in outputs])

    return run


def operator_row(work: Workload, rival: str, target: float, rest: float) -> list[str]:
    inputs, torch_inputs, count = work.paddle_inputs(), work.torch_inputs(), work.differentiated
    for ours, theirs in zip(inputs[:count], torch_inputs, strict=False):
        ours.stop_gradient, theirs.requires_grad = False, True
    contenders = {
        OURS: both_passes(work.ours, inputs, count, paddle.grad),
        EAGER: both_passes(work.torch, torch_inputs, count, torch.autograd.grad),
        COMPILED: both_passes(work.compiled(), torch_inputs, count, torch.autograd.grad),
    }
    work.check_agreement({name: run() for name, run in contenders.items()})
    seconds = interleaved(contenders, burst=0.1, rest=rest)
    return [
        work.name,
        *map(milliseconds, seconds.values()),
        f"{rival}: {at_least(seconds[rival] / seconds[OURS], target)}",
    ]


def operator_rows(tokens: int, rest: float) -> Iterator[list[str]]:
    yield operator_row(workloads.attention(tokens, tokens, 12, 12, 64), EAGER, 1.3, rest)
    yield operator_row(workloads.attention(tokens, tokens, 12, 2, 128, causal=True), EAGER, 1.3, rest)
    for build in (workloads.rms_norm, workloads.rope, workloads.swiglu):
        yield operator_row(build(tokens), COMPILED, 1, rest)


def model_and_batch(quick: bool) -> tuple[llama.Llama, paddle.Tensor, paddle.Tensor]:
    paddle.seed(0)
    model = llama.Llama(1, 512) if quick else llama.Llama()
    ids = paddle.randint(0, model.embedding.weight.shape[0], [1, 33 if quick else 1025])
    return model, ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def activation_mib(quick: bool, fused: bool) -> float:
    """The peak of forward and backward, above the weights and their gradients."""
    model, ids, labels = model_and_batch(quick)
    model.loss(ids[:, :1], labels[:, :1], fused).backward()  # makes the gradients' buffers
    return peak_rise_mib(lambda: model.loss(ids, labels, fused).backward())


def step_rows(quick: bool) -> Iterator[list[str]]:
    plain_mib, our_mib = (in_new_process(activation_mib, quick, fused) for fused in (False, True))
    yield [
        "Activation memory, MiB",
        f"{our_mib:.0f}",
        f"{plain_mib:.0f}",
        f"share saved: {at_least(1 - our_mib / plain_mib, 0.6)}",
    ]
    model, ids, labels = model_and_batch(quick)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    with paddle.no_grad():
        np.testing.assert_allclose(model.loss(ids, labels, True), model.loss(ids, labels, False), 1e-4)

    def step(fused: bool) -> None:
        model.loss(ids, labels, fused).backward()
        optimizer.step()
        optimizer.clear_grad()

    ours, plain = interleaved({"ours": partial(step, True), "plain": partial(step, False)}, 3).values()
    yield ["Step with AdamW, s", f"{ours:.2f}", f"{plain:.2f}", f"speed: {at_least(plain / ours, 1.5)}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.training", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to show that it runs")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    paddle.set_device("cpu")
    pf.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    print_machine()
    print(f"PyTorch {torch.__version__}, threads: {options.threads}")
    rest = SPIN_SECONDS if options.threads > 1 and not options.quick else 0
    with pf.use_backend("cpu"):
        rows = operator_rows(32 if options.quick else 1024, rest)
        print_table(["Forward and backward, ms", OURS, EAGER, COMPILED, "Peer ÷ ours"], rows)
        print_table(
            ["SmolLM2-135M's shape, 1024 tokens", OURS, "Plain Paddle", "Gain"], step_rows(options.quick)
        )


if __name__ == "__main__":
    main()
