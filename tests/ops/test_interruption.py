"""Ctrl-C reaches a long kernel. The signal's timer and the bound both count this thread's own work."""

import signal
import time

import paddle
import pytest

import paddle_fusion as pf
from tests.ops.helpers import assert_close

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def after_a_moment():
    def arm(handler):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)

    yield arm
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)


def attention():
    q = paddle.ones([1, 20000, 8, 128])
    return lambda: pf.attention(q, q, q)


def attention_that_trains():
    q = paddle.ones([1, 20000, 8, 128])
    q.stop_gradient = False
    return lambda: pf.attention(q, q, q)


def linear():
    x, layer = paddle.ones([8000, 4096]), pf.nn.FusedLinear(paddle.ones([4096, 4096]))
    return lambda: layer(x)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("job", [attention, attention_that_trains, linear])
def test_a_long_call_is_cut_short(after_a_moment, set_threads, job, threads):
    set_threads(threads)
    run = job()
    after_a_moment(signal.default_int_handler)
    start = time.thread_time()
    with pytest.raises(KeyboardInterrupt):
        run()
    assert time.thread_time() - start < 0.55  # the whole job takes several seconds
    assert_close(pf.rms_norm(paddle.ones([512, 512])), paddle.ones([512, 512]))


def test_a_handler_that_returns_may_call_a_kernel_and_the_job_goes_on(after_a_moment, set_threads):
    set_threads(2)
    q, heard = paddle.randn([1, 4000, 8, 64]), []
    expected = pf.attention(q, q, q)
    after_a_moment(lambda *_: heard.append(pf.attention(q[:, :300], q, q)))
    assert_close(pf.attention(q, q, q), expected, 0)
    assert_close(heard[0], expected[:, :300])
