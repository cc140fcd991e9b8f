"""The memory of a released output serves a later one."""

import resource

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from tests.ops.helpers import randn
from tools.benchmarks.memory import resident_mib

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y.detach(),
        lambda y: y[1:].T,
        lambda y: paddle.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(y)),
    ],
    ids=["itself", "detached", "view", "dlpack"],
)
@pytest.mark.parametrize("width", [64, 1 << 16], ids=["paddles-memory", "pooled"])
def test_an_output_that_is_still_held_is_not_reused(keep, width):
    held = keep(pf.rms_norm(randn(4, width)))
    before = held.numpy().copy()
    other = randn(4, width, seed=1)
    later = [pf.rms_norm(other) for _ in range(40)]
    np.testing.assert_array_equal(held.numpy(), before)
    assert len({y.data_ptr() for y in later}) == len(later)


HELD_AT_EXIT = """
import paddle, paddle_fusion as pf
x = paddle.randn([512, 1024])
x.stop_gradient = False
y = pf.rms_norm(x)
doubled = paddle.jit.to_static(paddle.nn.Linear(1024, 4), full_graph=True)(y)
doubled.sum().backward(retain_graph=True)
"""


def test_a_process_exits_cleanly_while_graphs_hold_pooled_outputs(run_python):
    assert run_python("-c", HELD_AT_EXIT, check=False).returncode == 0


def test_a_graph_that_is_never_differentiated_is_freed():
    q = randn(1, 1024, 8, 64, trainable=True)
    addresses = {pf.attention(q, q[:, :1], q[:, :1]).data_ptr() for _ in range(12)}
    assert len(addresses) < 4


def test_repeated_calls_fault_no_pages_in():
    x = paddle.ones([10 << 10, 1024])  # 40 MiB, which glibc always hands back: at least 20 faults a call
    pf.rms_norm(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        pf.rms_norm(x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 200


def test_at_most_128_mib_is_kept():
    x = paddle.ones([11 << 10, 1024])
    before = resident_mib()
    for rows in range(10 << 10, 11 << 10, 64):  # 16 sizes, 670 MiB in all
        pf.rms_norm(x[:rows])
    assert resident_mib() - before < 128 + 8
