"""Benchmarks `gated_delta_rule` in float32 at Qwen3.5's sizes, against the libraries' implementations.

    python -m tools.benchmarks.linear_attention [--quick] [--paddleformers]

The baseline is Transformers, eager and under `torch.compile`, or else PaddleFormers, which needs NumPy 1.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf
from paddle_fusion.testing.operators.linear_attention import rule
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.tables import at_least, at_most, milliseconds, print_machine, print_table

Rule = Callable[..., tuple[Tensor, Tensor]]  # (q, k, v, g, beta, state) -> (out, state)
OURS, COPY = "Ours", "A copy of the state"


class Contender(NamedTuple):
    framework: ModuleType
    chunked: Rule
    recurrent: Rule


def _as_rule(function: Rule, repeats_keys: bool = False) -> Rule:
    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if repeats_keys:  # as its layer does
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        return function(
            q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
        )

    return run


def transformers(threads: int, quick: bool) -> dict[str, Contender]:
    torch, module = import_module("torch"), import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    torch.set_num_threads(threads)
    rules = [
        _as_rule(x) for x in (module.torch_chunk_gated_delta_rule, module.torch_recurrent_gated_delta_rule)
    ]
    compiled = rules if quick else [torch.compile(x, dynamic=False) for x in rules]
    return {"Transformers": Contender(torch, *rules), "torch.compile": Contender(torch, *compiled)}


def paddleformers() -> dict[str, Contender]:
    module = import_module(type(import_module("tests.integrations.tiny").formers_qwen3_next()).__module__)
    functions = module.paddle_chunk_gated_delta_rule, module.paddle_recurrent_gated_delta_rule
    return {"PaddleFormers": Contender(paddle, *(_as_rule(x, True) for x in functions))}


def _job(contender: Contender, arrays: Sequence[np.ndarray], trains: bool) -> Callable[[], Sequence[Tensor]]:
    framework = contender.framework
    inputs = [(paddle.to_tensor if framework is paddle else framework.tensor)(x) for x in arrays]
    forward = partial(contender.chunked if arrays[0].shape[1] > 1 else contender.recurrent, *inputs)
    if not trains:
        return forward
    for x in inputs[:5]:
        x.stop_gradient, x.requires_grad = False, True

    def both() -> Sequence[Tensor]:
        out = forward()[0]
        return framework.autograd.grad([out], inputs[:5], [out.detach()])

    return both


def rows(peers: dict[str, Contender], quick: bool) -> Iterator[list[str]]:
    ours = partial(pf.gated_delta_rule, normalize_qk=True)
    contenders = {OURS: Contender(paddle, ours, ours), **peers}
    sizes, long = ((1, 2, 16, 16), 40) if quick else ((16, 32, 128, 128), 2048)
    for name, tokens, trains in (
        ("2,048 tokens", long, False),
        ("With backward", long, True),
        ("One token", 1, False),
    ):
        arrays = [x.astype("float32") for x in rule("", 1, tokens, *sizes).arrays().values()]
        jobs = {key: _job(x, arrays, trains) for key, x in contenders.items()}
        expected = [x.numpy() for x in jobs[OURS]()]
        for key in peers:
            for found, right in zip(jobs[key](), expected, strict=True):
                np.testing.assert_allclose(found.numpy(), right, atol=1e-3 * np.abs(right).max())
        jobs[COPY] = paddle.to_tensor(arrays[-1]).clone
        seconds = interleaved(jobs, 3 if tokens > 1 else 9, rest=0 if quick else 0.1)
        lead = at_least(min(seconds[key] for key in peers) / seconds[OURS], 3)
        copies = at_most(seconds[OURS] / seconds[COPY], 2) if tokens == 1 else ""
        yield [name, *(milliseconds(seconds[key]) for key in contenders), lead, copies]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.linear_attention", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to show that it runs")
    parser.add_argument("--paddleformers", action="store_true", help="race it in place of Transformers")
    options, threads = parser.parse_args(), len(os.sched_getaffinity(0))
    paddle.set_device("cpu")
    pf.set_num_threads(threads)
    peers = paddleformers() if options.paddleformers else transformers(threads, options.quick)
    print_machine()
    header = [f"ms, threads: {threads}", OURS, *peers, "Fastest peer ÷ ours", "In copies of the state"]
    print_table(header, rows(peers, options.quick))


if __name__ == "__main__":
    main()
