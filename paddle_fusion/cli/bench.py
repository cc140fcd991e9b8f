"""Times the fused operators against plain Paddle on this device."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

import paddle_fusion as pf
from paddle_fusion.cli.info import environment, render_environment, served_by
from paddle_fusion.cli.text import table, with_progress
from paddle_fusion.testing.cases import BENCHMARKS, Case
from paddle_fusion.testing.operators import OPERATORS
from paddle_fusion.testing.timing import interleaved
from paddle_fusion.testing.verify import inputs_of, prepare


def _to_completion(function: Callable[[], object]) -> Callable[[], object]:
    return function if pf.get_env_device() == "cpu" else lambda: (function(), paddle.device.synchronize())


def _measure(case: Case, dtype: str) -> dict[str, Any]:
    fused = prepare(case, inputs_of(case, dtype)).run
    # Paddle has almost no 16-bit kernels on a CPU, where a model would run in float32 instead.
    plain_dtype = "float32" if pf.get_env_device() == "cpu" else dtype
    plain = partial(OPERATORS[case.operator].baseline, **inputs_of(case, plain_dtype), **case.options)
    seconds = interleaved({"fused": _to_completion(fused), "plain": _to_completion(plain)}, rounds=5)
    return {
        "operator": case.operator,
        "case": case.label,
        "dtype": dtype,
        **served_by(case.operator, fused),
        "fused_ms": 1e3 * seconds["fused"],
        "plain_dtype": plain_dtype,
        "plain_ms": 1e3 * seconds["plain"],
        "speedup": seconds["plain"] / seconds["fused"],
    }


def report(options: Namespace) -> dict[str, Any]:
    cases = with_progress("timing", BENCHMARKS, options.operator)
    return {**environment(), "results": [_measure(case, dtype) for case in cases for dtype in options.dtype]}


def render(facts: dict[str, Any]) -> str:
    rows = [("operator", "case", "dtype", "backend", "fused ms", "plain Paddle ms", "speedup")]
    for r in facts["results"]:
        plain = f"{r['plain_ms']:.3f}" + f" (in {r['plain_dtype']})" * (r["plain_dtype"] != r["dtype"])
        timings = (f"{r['fused_ms']:.3f}", plain, f"{r['speedup']:.1f}x")
        rows.append((r["operator"], r["case"], r["dtype"], r["backend"], *timings))
    return f"{render_environment(facts)}\n\n{table(rows)}"
