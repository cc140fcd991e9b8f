import os
from contextlib import contextmanager

import paddle
import pytest
from paddle.base import core

from paddle_fusion.backends.vendor import ops, trial
from paddle_fusion.core import dispatch, registry


@pytest.fixture
def simulated():
    """The simulated device's name. Which kernels a real one has depends on the card and the build."""
    return os.environ.get("SIMULATED_DEVICE") or pytest.skip("only for a simulated device")


@pytest.fixture
def afresh():
    """Forgets what the accelerator backends have found out, before the test and after it."""

    def forget():
        for cached in (registry._kernel_registry, registry.registered_dtypes, ops.Extension.absence):
            cached.cache_clear()
        trial._verdicts.clear()
        trial.FAILURES.clear()
        dispatch.forget_decisions()

    forget()
    yield
    forget()


@pytest.fixture
def vendor_calls(monkeypatch, simulated):
    """The names of the custom ops and of Paddle's fused ops, as they are called."""
    calls = []

    def spy(owner, name):
        real = getattr(owner, name)

        def call(*arguments):
            calls.append(arguments[0] if name == "_run_custom_op" else name)
            return real(*arguments)

        monkeypatch.setattr(owner, name, call)

    spy(core.eager, "_run_custom_op")
    for name in ("fused_rotary_position_embedding", "flash_attn", "flash_attn_unpadded"):
        spy(paddle._C_ops, name)
    return calls


@pytest.fixture
def on_cpu():
    """A context in which the CPU is Paddle's default device."""

    @contextmanager
    def context():
        before = paddle.get_device()
        paddle.set_device("cpu")
        try:
            yield
        finally:
            paddle.set_device(before)

    return context
