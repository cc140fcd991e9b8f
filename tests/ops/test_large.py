"""Offsets past 2^31 elements, in the native forward kernels. Needs about 9 GB."""

import os

import paddle
import pytest

import paddle_fusion as pf
from tests.ops.helpers import assert_close, randn

ROWS, WIDTH = 2**23 + 16, 256
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(MEMORY < 12 * 2**30, reason="needs 12 GiB")]


def heads(x):
    return x.reshape([-1, 1, 1, WIDTH])


def history(x):
    return paddle.full([x.shape[0], 1], 3, "int32")


OPERATORS = {
    "rms_norm": pf.rms_norm,
    "layer_norm": pf.layer_norm,
    "swiglu": pf.swiglu,
    "bias_act": pf.bias_act,
    "rope": lambda x: pf.rope(heads(x), None, randn(1, WIDTH), randn(1, WIDTH, seed=1))[0],
    "attention": lambda x: pf.attention(*[heads(x)] * 3),
    "masked_softmax": pf.masked_softmax,
    "repetition_penalty": lambda x: pf.repetition_penalty(x, history(x), 2.0),
}


def zeros_then_a_row(rows):
    x = paddle.zeros([rows, WIDTH], "bfloat16")
    x[-1] = randn(WIDTH, dtype="bfloat16")
    return x


@pytest.fixture(scope="module")
def large():
    return zeros_then_a_row(ROWS)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_last_row_is_read_and_written_in_its_own_place(native, set_threads, large, name):
    set_threads(os.cpu_count())
    with pf.use_backend("cpu"):
        expected, found = (OPERATORS[name](x) for x in (zeros_then_a_row(17), large))
    assert_close(found[:16], expected[:16], 0)  # where a wrapped offset would land
    assert_close(found[-17:], expected, 0)
