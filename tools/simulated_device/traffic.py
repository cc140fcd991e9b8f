"""Counts the device-to-host transfers that real hardware would make: CPU fallbacks and value reads."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from paddle.base import libpaddle

from tools.simulated_device.devices import DEVICES

# What Paddle logs as it runs the CPU's kernel for a device.
_FALLBACK = re.compile(r"kernel: (\w+), expected_kernel_key:\(.*, (\w+)\), fallbacking to CPU")
_LOG_ALL, _LOG_ERRORS = 0, 2


@dataclass
class Traffic:
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kernel and dtype
    reads: int = 0  # copies from the device to the host


@cache
def counters() -> tuple[ctypes.c_bool, ctypes.c_int, ctypes.c_int]:
    plugin = ctypes.CDLL(str(next(Path(os.environ["CUSTOM_DEVICE_ROOT"]).glob("*.so"))))
    log_level = ctypes.c_int.in_dll(ctypes.CDLL(libpaddle.__file__), "_ZN3fLI17FLAGS_minloglevelE")
    return (
        ctypes.c_bool.in_dll(plugin, "simulated_counts_reads"),
        ctypes.c_int.in_dll(plugin, "simulated_reads"),
        log_level,
    )


@contextmanager
def _counting(wanted: bool) -> Iterator[None]:
    counts_reads, _, log_level = counters()
    before = counts_reads.value, log_level.value
    counts_reads.value, log_level.value = wanted, _LOG_ALL if wanted else _LOG_ERRORS
    try:
        yield
    finally:
        counts_reads.value, log_level.value = before


@contextmanager
def paused() -> Iterator[None]:
    with _counting(False):
        yield


@contextmanager
def recorded() -> Iterator[Traffic]:
    """The result is filled in at the end of the block."""
    traffic, reads = Traffic(), counters()[1]
    reads.value, stderr = 0, os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            with _counting(True):
                yield traffic
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        on_host = _FALLBACK.findall(log.read())
    traffic.reads = reads.value
    if (real := DEVICES[os.environ["SIMULATED_DEVICE"]].ordinary_kernels) is not None:
        traffic.fallbacks.update(pair for pair in on_host if pair not in real)
