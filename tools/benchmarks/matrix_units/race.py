"""Interleaved timing across processes. Each process times itself, so messaging is not counted."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol


@dataclass(frozen=True)
class Settings:
    threads: Sequence[int]
    quick: bool
    peers: bool

    def size(self, full: int) -> int:
        return max(full // 8, 1) if self.quick else full

    def rounds(self, full: int) -> int:
        return 1 if self.quick else full


class Contender(Protocol):
    @property
    def library(self) -> str: ...

    def result(self) -> Any: ...

    def seconds(self, burst: float) -> float: ...


@dataclass(frozen=True)
class Local:
    """A contender in this process."""

    function: Callable[[], Any]
    library: str = "paddle_fusion"

    def result(self) -> Any:
        return self.function()

    def seconds(self, burst: float) -> float:
        """For one call, over at least one call and at least `burst` seconds."""
        start, calls, elapsed = time.perf_counter(), 0, -math.inf
        while elapsed < burst:
            self.function()
            calls, elapsed = calls + 1, time.perf_counter() - start
        return elapsed / calls


def race(
    contenders: Mapping[str, Contender], rounds: int, burst: float = 0.03, rest: float = 0.05
) -> dict[str, float]:
    """Each one's median seconds a call. They take turns, and a first round warms them up.

    A `rest` between libraries lets the last one's threads stop spinning.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    last = None
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            if contender.library != last:
                time.sleep(rest)
            last = contender.library
            samples[name].append(contender.seconds(burst))
    return {name: median(times[1:]) for name, times in samples.items()}
