"""Peak memory, as Linux counts it. Measure in a new process: an old one reuses what it freed."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def resident_mib(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_rise_mib(work: Callable[[], object]) -> float:
    """How far `work` raises the resident memory above where it stands now."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = resident_mib()
    work()
    return resident_mib("VmHWM") - before


def in_new_process(function: Callable[..., float], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
