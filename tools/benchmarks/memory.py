"""Measures peak memory on Linux. Use a new process, because an old one reuses memory that it has freed."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import paddle

import paddle_fusion as pf


def resident_mib(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def release_idle_memory() -> None:
    """Freed memory that is still resident would hide part of a peak."""
    for rows in range(1, 33):  # the `cpu` backend keeps its last 32 outputs
        pf.swiglu(paddle.ones([rows, 2]))
    ctypes.CDLL(None).malloc_trim(0)


def peak_rise_mib(work: Callable[[], object]) -> float:
    """How far `work` raises the resident memory above where it stands now."""
    release_idle_memory()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = resident_mib()
    work()
    return resident_mib("VmHWM") - before
