"""Keeps verification from disturbing the program around it, and that program's other threads."""

from __future__ import annotations

import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import paddle

from paddle_fusion.core.amp import amp_off
from paddle_fusion.core.dispatch import in_scope
from paddle_fusion.core.tensors import eagerly

LOCK = threading.RLock()  # one thread at a time verifies, patches or unpatches


@contextmanager
def isolated() -> Iterator[None]:
    """Probes run eagerly, with no forced backend, recorder or AMP."""
    with (
        LOCK,
        eagerly(),
        # Another thread may draw meanwhile, and would then get the same numbers again.
        _same_random_state() if _is_the_only_thread() else nullcontext(),
        in_scope((None, ())),
        amp_off(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """For the tensors that a forward creates. Threads share the default device, so beside others it stays."""
    if not _is_the_only_thread():
        yield
        return
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)


def _is_the_only_thread() -> bool:
    return threading.active_count() == 1


@contextmanager
def _same_random_state() -> Iterator[None]:
    """Of all the code that probes run, only a user's rotary layer can draw."""
    cpu = paddle.base.core.default_cpu_generator()
    states = paddle.get_rng_state(), cpu.get_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        paddle.set_rng_state(states[0])
        cpu.set_state(states[1])
        np.random.set_state(states[2])
        random.setstate(states[3])
