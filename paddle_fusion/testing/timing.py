"""Times several implementations in alternation, so that drift in the machine's speed affects all equally."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median


def _seconds_per_call(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, burst: float = 0.03, rest: float = 0.0
) -> dict[str, float]:
    """Each contender's median seconds per call, after a warm-up.

    They take turns, about `burst` seconds each, so that drift in the machine's speed falls on all. A
    `rest` before each turn lets the previous library's worker threads stop spinning.
    """
    calls = {}
    for name, function in contenders.items():
        function()
        calls[name] = max(1, int(burst / _seconds_per_call(function, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(rest)
            samples[name].append(_seconds_per_call(function, calls[name]))
    return {name: median(times) for name, times in samples.items()}
