"""Benchmarks one MoE layer, at two real models' widths, against Transformers on PyTorch; and QK norm.

    python -m tools.benchmarks.experts [--threads N] [--quick]

Weights are random. Single-token runs cycle through a pool of tokens, so that their experts are read from
memory and not from the CPU cache. Transformers runs in bfloat16 and in float32, in each of its
implementations that works on a CPU, and the fastest is reported. Needs about 12 GiB of memory.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import paddle

import paddle_fusion as pf
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks.generation import bandwidth_meter
from tools.benchmarks.tables import at_least, at_most, milliseconds, print_machine, print_table, print_units

TOKENS, POOL = 1024, 64
MODES = {
    "bfloat16 weights": ({"weight_dtype": "bfloat16"}, 2),
    "int8 arithmetic": ({"compute_dtype": "int8"}, 1),
}


class Sizes(NamedTuple):
    name: str
    hidden: int
    width: int
    experts: int
    top_k: int
    shared: int  # in experts' widths

    @property
    def used(self) -> int:
        """The weights that one token reads, less the router's."""
        return 3 * self.hidden * self.width * (self.top_k + self.shared)


MODELS = Sizes("Qwen3-30B-A3B", 2048, 768, 128, 8, 0), Sizes("ERNIE-4.5-21B-A3B", 2560, 1536, 64, 6, 2)


def mlp(sizes: Sizes, widths: int = 1) -> tuple[paddle.Tensor, paddle.Tensor]:
    shapes = [sizes.hidden, 2 * widths * sizes.width], [widths * sizes.width, sizes.hidden]
    return paddle.randn(shapes[0]) / 50, paddle.randn(shapes[1]) / 50


def ours(sizes: Sizes, dtypes: dict[str, str]) -> Any:
    """Every expert has the same values, in memory of its own."""
    gate_up, down = ([x] * sizes.experts for x in mlp(sizes))
    router, shared = (
        paddle.randn([sizes.hidden, sizes.experts]) / 50,
        mlp(sizes, sizes.shared) if sizes.shared else None,
    )
    return pf.nn.FusedMoE(router, gate_up, down, sizes.top_k, shared=shared, **dtypes)


def dense(sizes: Sizes, dtypes: dict[str, str]) -> Any:
    """One MLP with as much arithmetic for each token."""
    gate_up, down = mlp(sizes, sizes.top_k + sizes.shared)
    return partial(
        pf.nn.FusedLinear(gate_up, activation="swiglu", **dtypes).forward,
        then=pf.nn.FusedLinear(down, **dtypes),
    )


def in_turn(layer: Any, inputs: list[Any]) -> Callable[[], object]:
    turns = cycle(inputs)
    return lambda: layer(next(turns))


def peers(sizes: Sizes, threads: int) -> Iterator[tuple[str, Any, Any]]:
    """(name, block, an input of `TOKENS`)"""
    import torch
    from transformers.models.ernie4_5_moe import modeling_ernie4_5_moe as ernie
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    common = {"hidden_size": sizes.hidden, "moe_intermediate_size": sizes.width}
    for dtype in (torch.bfloat16, torch.float32):
        if sizes.shared:
            config = ernie.Ernie4_5_MoeConfig(**common, moe_num_experts=sizes.experts, moe_k=sizes.top_k)
            block = ernie.Ernie4_5_MoeSparseMoeBlock(config).to(dtype)
        else:
            config = qwen.Qwen3MoeConfig(**common, num_experts=sizes.experts, num_experts_per_tok=sizes.top_k)
            block = qwen.Qwen3MoeSparseMoeBlock(config).to(dtype)
        for weight in block.parameters():
            weight.copy_(torch.randn(weight.shape[-2:]) / 50)

        def run(x: Any, implementation: str, block: Any = block, config: Any = config) -> Any:
            config._experts_implementation = implementation
            return block(x)

        x = torch.randn([1, TOKENS, sizes.hidden], dtype=dtype)
        for implementation in ("eager", "grouped_mm"):
            with suppress(RuntimeError, NotImplementedError):
                run(x[:, :1], implementation)
                yield f"{implementation}, {str(dtype)[6:]}", partial(run, implementation=implementation), x


def measure(sizes: Sizes, threads: int, rounds: int) -> Iterator[list[str]]:
    x, layers = paddle.randn([TOKENS, sizes.hidden]), {mode: ours(sizes, MODES[mode][0]) for mode in MODES}
    one = {mode: in_turn(layer, list(x[:POOL, None])) for mode, layer in layers.items()}
    many = {mode: partial(layer, x) for mode, layer in layers.items()}
    many |= {f"dense {mode}": partial(dense(sizes, MODES[mode][0]), x) for mode in MODES}
    names = []
    for name, block, tokens in peers(sizes, threads) if find_spec("torch") else ():
        names.append(name)
        one[name] = in_turn(block, list(tokens[:, :POOL].split(1, dim=1)))
        # With no unit for it, PyTorch's bfloat16 takes minutes over many tokens. A sample shows that.
        sample = interleaved({"one": one[name], "some": partial(block, tokens[:, :16])}, 1, 0)
        if "float32" in name or sample["some"] < 12 * sample["one"]:
            many[name] = partial(block, tokens)
    with ThreadPoolExecutor(threads) as pool:
        meter = bandwidth_meter(POOL * sizes.used // 16, threads, pool)
        before, single = meter(), interleaved(one, 3 * rounds, 0.1, 0.02)
        limit = float(np.median([before, meter(), meter()]))
    batch = interleaved(many, rounds, 0, 0.02)
    for mode, (_, element) in MODES.items():
        size = element * sizes.used + 4 * sizes.hidden * sizes.experts
        row = [sizes.name, mode]
        for seconds, share, target in (
            (single, size / limit / single[mode], 0.8),
            (batch, batch[f"dense {mode}"] / batch[mode], 0.7),
        ):
            best = min((name for name in names if name in seconds), key=seconds.__getitem__, default=None)
            versus = f"{at_least(seconds[best] / seconds[mode], 2)}, {best}" if best else ""
            row += [milliseconds(seconds[mode]), at_least(share, target), versus]
        yield row


def head_norm_rows(rounds: int) -> Iterator[list[str]]:
    """Qwen3-8B's heads."""
    gain, heads = paddle.ones([128]), {"num_heads": 32, "num_kv_heads": 8}
    for tokens in (1, TOKENS):
        qkv, table, cache = (
            paddle.randn([1, tokens, 48 * 128]),
            paddle.randn([tokens, 128]),
            pf.nn.KVCache(1, 8, 128),
        )
        cache.append(*[paddle.randn([1, 256, 8, 128])] * 2)

        def attend(cache: Any = cache, qkv: Any = qkv, table: Any = table, **norms: Any) -> None:
            cache.truncate(256)
            cache.attend_qkv(qkv, table, table, num_heads=32, **norms)

        for name, call in (
            ("rope_qkv", partial(pf.rope_qkv, qkv, table, table, **heads)),
            ("attend_qkv", attend),
        ):
            seconds = interleaved(
                {"plain": call, "normed": partial(call, q_norm=gain, k_norm=gain)}, 5 * rounds
            )
            yield [
                name,
                str(tokens),
                *map(milliseconds, seconds.values()),
                at_most(seconds["normed"] / seconds["plain"], 1.15),
            ]


@paddle.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=("experts", "norms"), help="one of the two parts")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to prove that it runs")
    options = parser.parse_args()
    pf.set_num_threads(options.threads)
    rounds = 1 if options.quick else 3
    models = [x._replace(hidden=128, width=64) for x in MODELS] if options.quick else MODELS
    print_machine()
    print_units()
    if options.only != "experts":
        print_table(["Call", "Tokens", "Plain, ms", "With q/k norm, ms", "Ratio"], head_norm_rows(rounds))
    if options.only != "norms":
        header = ["Layer", "Mode", "One token, ms", "Share of the read limit", "Times Transformers' speed"]
        header += [f"{TOKENS} tokens, ms", "Share of a dense MLP's rate", "Times Transformers' speed"]
        print_table(header, (row for sizes in models for row in measure(sizes, options.threads, rounds)))


if __name__ == "__main__":
    main()
