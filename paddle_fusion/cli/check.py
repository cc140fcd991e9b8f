"""Tests every operator, its gradients and a small model on this device against a float64 reference."""

from __future__ import annotations

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from paddle_fusion.backends.vendor import trial
from paddle_fusion.cli.info import environment, render_environment
from paddle_fusion.cli.text import table, with_progress
from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.generation import verify_generation
from paddle_fusion.testing.reference import expect
from paddle_fusion.testing.verify import Verdict, verify

GENERATION = "generation"


def _result(run: Callable[[], Verdict], **names: object) -> dict[str, Any]:
    try:
        verdict = run()
        status = "passed" if verdict.ok else "failed"
    except Exception as error:  # a device's failure belongs in the report
        verdict = Verdict(math.inf, 0.0, (), (f"{type(error).__name__}: {' '.join(str(error).split())}",))
        # A backend forced by PADDLE_FUSION_BACKEND may decline a case.
        status = (
            "skipped" if isinstance(error, ValueError) and " was not served: " in str(error) else "failed"
        )
    return {
        **names,
        "backend": "+".join(verdict.backends) or None,
        "status": status,
        "error": verdict.error if math.isfinite(verdict.error) else None,
        "bound": verdict.bound,
        "faults": list(verdict.faults),
    }


def _results(operators: list[str], dtypes: list[str]) -> Iterator[dict[str, Any]]:
    for case in with_progress("checking", CASES, operators):
        for dtype in dtypes:
            expected = expect(case, dtype, gradients=True)
            for gradients in (False, True):  # another backend may serve without them
                run = partial(verify, case, dtype, gradients=gradients, expected=expected)
                yield _result(run, operator=case.operator, case=case.label, dtype=dtype, gradients=gradients)
    for dtype in dtypes if GENERATION in operators else ():
        run = partial(verify_generation, dtype)
        yield _result(run, operator=GENERATION, case="batch", dtype=dtype, gradients=False)


def report(options: Namespace) -> dict[str, Any]:
    results = list(_results(options.operator, options.dtype))
    counts = {s: sum(result["status"] == s for result in results) for s in ("passed", "failed", "skipped")}
    return {**environment(), "failed_trials": dict(trial.FAILURES), "results": results, **counts}


def _summary(results: list[dict[str, Any]]) -> tuple[str, ...]:
    ran = [result for result in results if result["status"] != "skipped"]
    passed = [result for result in ran if result["status"] == "passed"]
    worst = max((result["error"] / result["bound"] for result in passed if result["bound"]), default=0)
    served = Counter(result["backend"] for result in ran if result["backend"])
    backends = ", ".join(f"{name} {count}" for name, count in served.most_common())
    return f"{len(passed)}/{len(ran)}", f"{worst:.2f}", backends


def render(facts: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [("operator", "passed", "error/bound", "served by")]
    rows += [
        (name, *_summary(list(group))) for name, group in groupby(facts["results"], lambda r: r["operator"])
    ]
    failures = "\n".join(
        f"FAILED {r['operator']} {r['case']}, {r['dtype']}{', with gradients' * r['gradients']}, "
        f"backend {r['backend'] or 'unknown'}: {'; '.join(r['faults'])}"
        for r in facts["results"]
        if r["status"] == "failed"
    )
    trials = "\n".join(f"PASSED OVER {op}: {reason}" for op, reason in facts["failed_trials"].items())
    total = f"{facts['passed']} passed, {facts['failed']} failed"
    total += f", {facts['skipped']} declined by the forced backend" if facts["skipped"] else ""
    return "\n\n".join(filter(None, [render_environment(facts), table(rows), trials, failures, total]))
