"""How many threads the kernels use: the user's count, or this process's share of the usable CPUs."""

from __future__ import annotations

import os
from itertools import pairwise

from paddle.base import core

from paddle_fusion.core import checks
from paddle_fusion.native import loader, system

_MAX_THREADS = 1024
_cpus_to_share: int | None = None  # None once the user has chosen a count
_count = 1


def set_num_threads(n: int) -> None:
    """Sets the threads of our kernels, in every Python thread, and of Paddle's matmul, in this one."""
    global _cpus_to_share
    checks.integer("n", n, 1)
    if n > _MAX_THREADS:
        raise ValueError(f"n is {n}; expected at most {_MAX_THREADS}")
    _cpus_to_share = None
    core.set_num_threads(int(n))
    _set_kernel_threads(int(n))


def get_num_threads() -> int:
    """The kernels' threads: the count that was set, or else this process's share of the usable CPUs."""
    update_default()
    return _count


def apply_threads_variable() -> None:
    """The default leaves Paddle's own count alone: on a busy host, threads slow its matmul down."""
    global _cpus_to_share
    if text := os.environ.get("PADDLE_FUSION_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
            raise ValueError(
                f"PADDLE_FUSION_NUM_THREADS is {text!r}; expected a count from 1 to {_MAX_THREADS}"
            )
        set_num_threads(int(text))
    elif count := _users_openmp_count():
        _set_kernel_threads(min(count, _MAX_THREADS))
    else:
        _cpus_to_share = min(system.usable_cpus(), _MAX_THREADS)
        update_default()


def update_default() -> None:
    """Not only on import: `paddle.distributed.spawn` tells a process its rank after its imports have run."""
    if _cpus_to_share:
        _set_kernel_threads(max(1, _cpus_to_share // _local_ranks()))


def _set_kernel_threads(n: int) -> None:
    global _count
    _count = n
    if not loader.failure():
        loader.kernels.set_num_threads(n)


def _users_openmp_count() -> int:
    """0 if there is none.

    Where they are unset, importing Paddle appends CUSTOM_DEVICE_ROOT and then OMP_NUM_THREADS=1 to the
    environment, and `paddle.distributed.launch` hands them on. Only that order tells its 1 from the user's.
    """
    count = int(os.environ.get("OMP_NUM_THREADS") or 0)  # Paddle has made it an integer
    is_paddles = count == 1 and ("CUSTOM_DEVICE_ROOT", "OMP_NUM_THREADS") in pairwise(os.environ)
    return 0 if is_paddles else max(count, 0)


def _local_ranks() -> int:
    """The processes of a distributed job on this host. `launch` gives their number; `spawn`, addresses."""
    if (size := os.environ.get("PADDLE_LOCAL_SIZE", "")).isdecimal():
        return max(1, int(size))
    host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    return max(1, sum(endpoint.rpartition(":")[0] == host for endpoint in endpoints))
