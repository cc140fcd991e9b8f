"""Keeps verification from disturbing the program around it, and that program's other threads."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from paddle_fusion.core.amp import amp_off
from paddle_fusion.core.dispatch import in_scope
from paddle_fusion.core.tensors import eagerly

LOCK = threading.RLock()  # one thread at a time verifies, patches or unpatches


@contextmanager
def isolated() -> Iterator[None]:
    """Probes run eagerly, with no forced backend, recorder or AMP."""
    with LOCK, eagerly(), in_scope((None, ())), amp_off(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """For the tensors that a forward creates. Threads share the default device, so beside others it stays."""
    if threading.active_count() > 1:
        yield
        return
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)
