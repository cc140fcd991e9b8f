"""Times workloads on whichever paddle_fusion is on the path, one request at a time. `releases` starts it.

It runs against older releases too, so it uses only the public interface and imports nothing from `tools`.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf

Run = Callable[[], object]
Shape = tuple[int, ...]

_VALUES = np.random.default_rng(0).standard_normal(1_000_003, "float32")


def draw(*shape: int, dtype: str = "float32", scale: float = 1.0) -> Tensor:
    """Repeats one random block, which is far quicker than drawing every value."""
    values = np.resize(_VALUES[: int(np.prod(shape))] * scale, shape)
    return paddle.to_tensor(values).astype(dtype)


def forward(function: Callable[..., object], *shapes: Shape, dtype: str = "float32") -> Run:
    return partial(function, *(draw(*shape, dtype=dtype) for shape in shapes))


def training(function: Callable[..., object], *shapes: Shape, trained: int | None = None) -> Run:
    """Forward, then backward to the first `trained` inputs, or to all."""
    inputs = [draw(*shape) for shape in shapes]
    leaves = inputs[:trained]
    for x in leaves:
        x.stop_gradient = False

    def outputs() -> list[Tensor]:
        result = function(*inputs)
        return list(result) if isinstance(result, tuple) else [result]

    incoming = [paddle.ones_like(y) for y in outputs()]
    return lambda: paddle.grad(outputs(), leaves, incoming)


def fused_linear(in_features: int, *widths: int, **options: str | None) -> Any:
    return pf.nn.FusedLinear([draw(in_features, width, scale=0.02) for width in widths], **options)


def linear(rows: int, in_features: int, width: int, weight_dtype: str | None) -> Run:
    return partial(fused_linear(in_features, width, weight_dtype=weight_dtype), draw(rows, in_features))


def filled_cache(length: int, num_kv_heads: int, head_dim: int) -> pf.nn.KVCache:
    cache = pf.nn.KVCache(1, num_kv_heads, head_dim, capacity=length + 1)
    past = draw(1, length, num_kv_heads, head_dim)
    cache.append(past, past)
    return cache


def attend_qkv(length: int) -> Run:
    cache, qkv, table = filled_cache(length, 2, 128), draw(1, 1, 16 * 128), draw(1, 128)

    def run() -> Tensor:
        cache.truncate(length)
        return cache.attend_qkv(qkv, table, table, num_heads=12)

    return run


def decoder_step(num_layers: int, length: int, weight_dtype: str) -> Run:
    """One token through layers of SmolLM2-135M's shape."""
    hidden, inner, num_heads, num_kv_heads, head_dim = 576, 1536, 9, 3, 64
    packed = partial(fused_linear, weight_dtype=weight_dtype)
    layers = [
        (
            packed(hidden, (num_heads + 2 * num_kv_heads) * head_dim),
            filled_cache(length, num_kv_heads, head_dim),
            packed(hidden, hidden),
            packed(hidden, inner, inner, activation="swiglu"),
            packed(inner, hidden),
        )
        for _ in range(num_layers)
    ]
    norm, token, table = pf.nn.RMSNorm(hidden), draw(1, 1, hidden), draw(1, head_dim)

    @paddle.no_grad()
    def run() -> Tensor:
        x = token
        for qkv, cache, out, gate_up, down in layers:
            cache.truncate(length)
            x = out(cache.attend_qkv(qkv(x, norm=norm), table, table, num_heads=num_heads), x)
            x = down(gate_up(x, norm=norm), x)
        return x

    return run


def loss(mode: Callable[..., Run], rows: int, vocab_size: int) -> Run:
    labels = paddle.arange(rows) % vocab_size
    function = partial(pf.linear_cross_entropy, labels=labels)
    return mode(lambda hidden, weight: function(hidden * 0.04, weight), (rows, 576), (576, vocab_size))


def workloads(shrink: int) -> dict[str, Callable[[], Run]]:
    """What builds each workload. `shrink` divides the large sizes; the names give them undivided."""
    n = 1024 // shrink
    hidden, token, channels, mlp = (n, 1536), (1, 1, 1024), (1536,), (n, 4864)
    causal = partial(pf.attention, causal=True)
    rope_qkv = partial(pf.rope_qkv, num_heads=12, num_kv_heads=2)

    def rotary(tokens: int) -> list[Shape]:
        return [(1, tokens, 12, 128), (1, tokens, 2, 128), (tokens, 128), (tokens, 128)]

    def grouped(queries: int, keys: int) -> list[Shape]:
        return [(1, queries, 12, 128), (1, keys, 2, 128), (1, keys, 2, 128)]

    inference = {
        "rms_norm, one token": (pf.rms_norm, token, (1024,)),
        "rms_norm, 1024x1536": (pf.rms_norm, hidden, channels),
        "add_rms_norm, 1024x1536": (pf.add_rms_norm, hidden, hidden, channels),
        "layer_norm, 1024x1536": (pf.layer_norm, hidden, channels, channels),
        "rope, one token": (pf.rope, *rotary(1)),
        "rope, 1024x12/2x128": (pf.rope, *rotary(n)),
        "rope_qkv, 1024x12/2x128": (rope_qkv, (1, n, 16 * 128), (n, 128), (n, 128)),
        "swiglu, 1024x4864": (pf.swiglu, mlp, mlp),
        "masked_softmax, 12x512x512": (pf.masked_softmax, (1, 12, n // 2, 512), (1, 1, n // 2, 512)),
        "attention, prefill 1024x12x64": (pf.attention, *[(1, n, 12, 64)] * 3),
        "attention, causal 1024x12/2x128": (causal, *grouped(n, n)),
        "attention, decode 2048x12/2x128": (pf.attention, *grouped(1, 2 * n)),
    }
    also_in_bfloat16 = ("rms_norm, 1024", "rope, 1024", "swiglu", "attention, causal", "attention, decode")
    builders: dict[str, Callable[[], Run]] = {}
    for name, arguments in inference.items():
        builders[name] = partial(forward, *arguments)
        if name.startswith(also_in_bfloat16):
            builders[f"{name}, bfloat16"] = partial(forward, *arguments, dtype="bfloat16")
    for weight_dtype in (None, "float32", "bfloat16", "int8"):
        weights = f"{weight_dtype or 'shared'} weights"
        builders[f"FusedLinear, 1x1536x8960, {weights}"] = partial(
            linear, 1, 1536, 8960 // shrink, weight_dtype
        )
        builders[f"FusedLinear, 1024x768x3072, {weights}"] = partial(
            linear, n, 768, 3072 // shrink, weight_dtype
        )
    builders["KVCache.attend_qkv, 2048x12/2x128"] = partial(attend_qkv, 2 * n)
    for weight_dtype in ("bfloat16", "int8"):
        name = f"decoder step, 8 layers, {weight_dtype} weights"
        builders[name] = partial(decoder_step, max(8 // shrink, 1), n // 4, weight_dtype)
    builders["linear_cross_entropy, 256x576x16384"] = partial(loss, forward, n // 4, 16 * n)
    trained = {
        "rms_norm, one token": partial(training, pf.rms_norm, token, (1024,)),
        "rms_norm, 1024x1536": partial(training, pf.rms_norm, hidden, channels),
        "rope, one token": partial(training, pf.rope, *rotary(1), trained=2),
        "rope, 1024x12/2x128": partial(training, pf.rope, *rotary(n), trained=2),
        "swiglu, one token": partial(training, pf.swiglu, token, token),
        "swiglu, 1024x4864": partial(training, pf.swiglu, mlp, mlp),
        "attention, causal 16x12/2x128": partial(training, causal, *grouped(16, 16)),
        "attention, causal 512x12/2x128": partial(training, causal, *grouped(n // 2, n // 2)),
        "linear_cross_entropy, 128x576x8192": partial(loss, training, n // 8, 8 * n),
    }
    return builders | {f"{name}, with backward": build for name, build in trained.items()}


def seconds_per_call(run: Run, burst: float) -> float:
    """Calls it for at least `burst` seconds, in growing batches so that the clock costs nothing."""
    start = time.perf_counter()
    run()  # wakes the threads and refills the caches, so it counts only if it is a burst by itself
    if (elapsed := time.perf_counter() - start) >= burst:
        return elapsed
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < burst or not calls:
        batch = max(calls // 2, 1)
        for _ in range(batch):
            run()
        calls += batch
    return elapsed / calls


def serve(connection: Connection, shrink: int) -> None:
    """Answers each (workload, threads, burst) with the seconds per call.

    With no burst it warms up, and answers with the backends that served. It holds one workload at a time.
    """
    builders = workloads(shrink)
    connection.send((pf.__file__, list(builders)))
    built: dict[str, Run] = {}
    while True:
        name, threads, burst = connection.recv()
        pf.set_num_threads(threads)
        if name not in built:
            built.clear()
            built[name] = builders[name]()
        if burst is None:
            with pf.record_backends() as served:
                for _ in range(2):  # the second call still meets fresh memory
                    built[name]()
            connection.send("+".join(sorted({backend for _, backend in served})))
        else:
            connection.send(seconds_per_call(built[name], burst))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
