"""Benchmarks float32 operators against plain Paddle, PyTorch and ONNX Runtime, on one thread and on all.

python -m tools.benchmarks.operators [--quick] [--threads N ...] [--only TEXT]

MALLOC_MMAP_THRESHOLD_=33000000 MALLOC_TRIM_THRESHOLD_=1000000000 spares the peers and `clone` their page
faults, which is the harder comparison for us.

To compare on AVX2, set PADDLE_FUSION_CPU_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2
ONEDNN_MAX_CPU_ISA=AVX2, and TORCHINDUCTOR_CACHE_DIR to a new folder: torch.compile's cached AVX-512 code
would give wrong results. ONNX Runtime has no such switch, so it is then left out.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
import torch

import paddle_fusion as pf
from paddle_fusion.native import loader
from paddle_fusion.testing.timing import interleaved
from tools.benchmarks import workloads
from tools.benchmarks.tables import at_least, at_most, milliseconds, print_machine, print_table
from tools.benchmarks.workloads import COMPILED, EAGER, ONNX, OURS, PEERS, PLAIN_PADDLE, Workload

SPIN_SECONDS = 0.22  # how long Intel's OpenMP threads spin after their work
NARROW, NARROW_PEER = "compute_dtype", "PyTorch in bfloat16"
Seconds = dict[str, float]


@dataclass
class Row:
    work: Workload
    lead: float  # the target: the fastest rival's time over ours
    clones: float = 0  # the target for a streaming operator: our time over a clone's
    rivals: tuple[str, ...] = PEERS


def rows_of(tokens: int) -> list[Row]:
    capped = loader.isa() == "avx2"
    prefill = partial(Row, lead=1.2, rivals=(EAGER, COMPILED)) if capped else partial(Row, lead=2)
    return [
        Row(workloads.rms_norm(tokens), 1, 1.2),
        Row(workloads.rope(tokens), 1, 1.2),
        Row(workloads.swiglu(tokens), 1, 1.6),
        prefill(workloads.attention(tokens, tokens, 12, 12, 64)),
        prefill(workloads.attention(2 * tokens, 2 * tokens, 16, 16, 72)),
        prefill(workloads.attention(tokens, tokens, 16, 16, 80)),
        prefill(workloads.attention(tokens, tokens, 12, 12, 128)),
        Row(workloads.attention(tokens, tokens, 12, 2, 128, causal=True), 1.3),
        Row(workloads.attention(1, 2 * tokens, 12, 2, 128), 3),
        Row(workloads.attention(1, 3000 * tokens // 1024, 16, 2, 128), 2.5, rivals=(EAGER,)),
        Row(workloads.rms_norm(1), 3, rivals=(PLAIN_PADDLE,)),
    ]


def is_prefill(work: Workload) -> bool:
    return work.flops > 0 and work.arrays[0].shape[1] > 1


def contenders_of(row: Row, threads: int) -> dict[str, Callable[[], Any]]:
    work, inputs, torch_inputs = row.work, row.work.paddle_inputs(), row.work.torch_inputs()
    contenders: dict[str, Callable[[], Any]] = {
        OURS: partial(work.ours, *inputs),
        PLAIN_PADDLE: partial(work.plain, *inputs),
        EAGER: partial(work.torch, *torch_inputs),
        COMPILED: partial(work.compiled(), *torch_inputs),
    }
    if work.onnx and loader.isa() == loader.supported_isas()[-1]:
        contenders[ONNX] = work.onnx(threads)
    work.check_agreement({name: run() for name, run in contenders.items()})
    if row.clones or is_prefill(work):
        contenders["bfloat16"] = partial(work.ours, *work.paddle_inputs("bfloat16"))
    if row.clones:
        contenders["clone"] = lambda: [x.clone() for x in inputs[: work.copied]]
    if is_prefill(work):
        keys = inputs[1].shape[1]
        contenders["padded"] = partial(work.ours, *inputs, paddle.arange(keys) < keys - 7)
        contenders |= matmuls(min(keys, 1024))
        if loader.matrix_units()["bfloat16"]:
            contenders[NARROW] = partial(work.ours, *inputs, compute_dtype="bfloat16")
            contenders[NARROW_PEER] = partial(work.torch, *(x.bfloat16() for x in torch_inputs))
    return contenders


def matmuls(size: int) -> dict[str, Callable[[], Any]]:
    """Square products by each library, ours too. The quickest sets the matmul rate."""
    a, b = paddle.randn([size, size]), torch.randn(size, size)
    return {
        "matmul, Paddle": partial(paddle.matmul, a, a),
        "matmul, PyTorch": partial(torch.matmul, b, b),
        "matmul, ours": partial(pf.nn.FusedLinear(a).forward, a),
    }


def lead_over(peers: tuple[str, ...], seconds: Seconds) -> float:
    return min(seconds[name] for name in peers if name in seconds) / seconds[OURS]


def peer_cells(row: Row, seconds: Seconds) -> list[str]:
    times = (milliseconds(seconds.get(name)) for name in (OURS, *PEERS))
    lead = at_least(lead_over(row.rivals, seconds), row.lead)
    if row.rivals != PEERS:  # the column is about every peer, whichever the target names
        lead = f"{lead_over(PEERS, seconds):.2f} (target over {row.rivals[0]}: {lead})"
    return [row.work.name, *times, lead]


def streaming_cells(row: Row, seconds: Seconds) -> list[str]:
    ours = seconds[OURS]
    return [
        row.work.name,
        at_most(ours / seconds["clone"], row.clones),
        at_least(ours / seconds["bfloat16"], 1.5),
    ]


def prefill_cells(row: Row, seconds: Seconds) -> list[str]:
    ours, size = seconds[OURS], min(row.work.arrays[1].shape[1], 1024)
    rate = row.work.flops / ours
    matmul_rate = 2 * size**3 / min(time for name, time in seconds.items() if name.startswith("matmul"))
    slowdowns = (at_most(seconds[name] / ours, 1.15) for name in ("padded", "bfloat16"))
    return [
        row.work.name,
        f"{rate / 1e9:.0f}",
        f"{matmul_rate / 1e9:.0f}",
        at_least(rate / matmul_rate, 0.8),
        *slowdowns,
    ]


def narrow_cells(row: Row, seconds: Seconds) -> list[str]:
    ours, quickest = seconds[NARROW], min(seconds[name] for name in PEERS if name in seconds)
    leads = at_least(quickest / ours, 2), at_least(seconds[NARROW_PEER] / ours, 1)
    return [row.work.name, milliseconds(ours), *leads]


def race(rows: list[Row], threads: int, rounds: int) -> None:
    pf.set_num_threads(threads)
    torch.set_num_threads(threads)
    results: list[Seconds] = []

    def measured() -> Iterator[list[str]]:
        for row in rows:
            rest = SPIN_SECONDS if threads > 1 and rounds > 1 else 0
            results.append(interleaved(contenders_of(row, threads), rounds, 0.1, rest))
            yield peer_cells(row, results[-1])

    print(f"\nThreads: {threads}. Milliseconds.")
    print_table(["Work", OURS, *PEERS, "Fastest peer ÷ ours"], measured())
    pairs = list(zip(rows, results, strict=True))
    if streaming := [streaming_cells(*pair) for pair in pairs if pair[0].clones]:
        print_table(["Work", "Ours ÷ clone", "float32 ÷ bfloat16"], streaming)
    header = ["Work", "GFLOP/s", "Matmul GFLOP/s", "Share", "Padding mask ÷ none", "bfloat16 ÷ float32"]
    print_table(header, (prefill_cells(*pair) for pair in pairs if is_prefill(pair[0].work)))
    if narrow := [narrow_cells(*pair) for pair in pairs if NARROW in pair[1]]:
        header = [
            "Work",
            'With `compute_dtype="bfloat16"`',
            "Fastest float32 peer ÷ ours",
            f"{NARROW_PEER} ÷ ours",
        ]
        print_table(header, narrow)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks.operators", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to show that it runs")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--only", default="", help="only the rows whose name holds this text")
    options = parser.parse_args()
    paddle.set_device("cpu")
    print_machine()
    print(f"PyTorch {torch.__version__}, ONNX Runtime {workloads.onnxruntime.__version__}")
    rows = [
        row for row in rows_of(32 if options.quick else 1024) if options.only.lower() in row.work.name.lower()
    ]
    with pf.use_backend("cpu"), paddle.no_grad(), torch.no_grad():
        for threads in options.threads:
            race(rows, threads, 1 if options.quick else 7)


if __name__ == "__main__":
    main()
