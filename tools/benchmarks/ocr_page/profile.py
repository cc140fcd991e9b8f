"""Profiles where the time for one page is spent."""

from __future__ import annotations

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from paddle_fusion.engine.step import Batch, Stepper
from paddle_fusion.integrations.paddlex import crops
from paddle_fusion.native.loader import kernels
from tools.benchmarks.ocr_page import reader

PHASES = ("vision", "prefill", "decode")


@contextmanager
def _around_phases(around: Callable[[str], Any]) -> Iterator[None]:
    """Vision is all from pixels to a prompt's embeddings. A step with any prompt token is prefill."""
    prompts_of, run = crops.prompts_of, Stepper.run

    def vision(*arguments: Any) -> Any:
        with around("vision"):
            return prompts_of(*arguments)

    def step(stepper: Stepper, batch: Batch) -> Any:
        with around("prefill" if any(x.stop - x.start > 1 for x in batch.values()) else "decode"):
            return run(stepper, batch)

    with patch.object(crops, "prompts_of", vision), patch.object(Stepper, "run", step):
        yield


def split(pipeline: Any, new_tokens: int) -> dict[str, float]:
    """Seconds in each phase, in our kernels, and in all. Tracing slows only what is outside the kernels."""
    seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[phase] += time.perf_counter() - start

    entered: list[float] = []
    ours = set(map(id, vars(kernels).values()))

    def trace(frame: Any, event: str, function: Any) -> None:
        if event.startswith("c_") and id(function) in ours:
            if event == "c_call":
                entered.append(time.perf_counter())
            elif (start := entered.pop()) and not entered:
                seconds["kernels"] += time.perf_counter() - start

    threading.setprofile(trace)
    sys.setprofile(trace)
    try:
        with _around_phases(timed):
            seconds["all"] = reader.read(pipeline, reader.CROPS, new_tokens)
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    return dict(seconds)


def measure(folder: str, dtypes: dict[str, str], threads: int, new_tokens: int) -> dict[str, float]:
    pipeline, _ = reader.load(folder, dtypes, threads)
    reader.read(pipeline, 1, 2)
    return split(pipeline, new_tokens)
