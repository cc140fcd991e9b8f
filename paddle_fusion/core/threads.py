"""One thread count for our kernels and for Paddle's matmul."""

from __future__ import annotations

import os

from paddle.base import core

from paddle_fusion.core import checks
from paddle_fusion.native import loader

_MAX_THREADS = 1024


def set_num_threads(n: int) -> None:
    """Sets the threads of our kernels, in every Python thread, and of Paddle's matmul, in this one."""
    checks.integer("n", n, 1)
    if n > _MAX_THREADS:
        raise ValueError(f"n is {n}; expected at most {_MAX_THREADS}")
    core.set_num_threads(int(n))
    loader.set_threads(int(n))


def get_num_threads() -> int:
    """The count last set here; until then Paddle's (one) on Linux, and the usable CPUs elsewhere."""
    return loader.threads()


def apply_threads_variable() -> None:
    if text := os.environ.get("PADDLE_FUSION_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
            raise ValueError(
                f"PADDLE_FUSION_NUM_THREADS is {text!r}; expected a count from 1 to {_MAX_THREADS}"
            )
        set_num_threads(int(text))
