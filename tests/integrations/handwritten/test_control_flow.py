"""Hand-written layers whose loops, generators or reshapes hide a step from probes."""

from functools import partial

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    HEADS,
    WIDTH,
    Attention,
    Mlp,
    assert_same_call,
    normal,
    rows,
)


def generator_read_twice(x):
    flags = (flag for flag in [True])
    return x if any(flags) and any(flags) else x.clip(-200, 200)


def zip_read_twice(x):
    pairs = zip([1], [2], strict=False)
    return x if list(pairs) and list(pairs) else x.clip(-200, 200)


def generator_bound_late(x):
    clips = False
    flags = (clips for _ in [0])
    clips = True
    return x.clip(-200, 200) if any(flags) else x


def list_that_grows_in_its_loop(x):
    steps = ["first"]
    for step in steps:
        if step == "first":
            steps.append("clip")
        else:
            x = x.clip(-200, 200)
    return x


def range_is_no_list(x):
    return x if isinstance(range(2), list) else x.clip(-200, 200)


@pytest.mark.parametrize(
    "clip",
    [
        generator_read_twice,
        zip_read_twice,
        generator_bound_late,
        list_that_grows_in_its_loop,
        range_is_no_list,
    ],
)
def test_the_tracer_iterates_as_python_does(clip):
    assert_same_call(Mlp(lambda x: F.relu(clip(x))), rows() * 1000)


def swapped(y, batch, length):
    return y.transpose([1, 0, 2]).reshape([batch, length, -1])


def swapped_by_way_of_rows(y, batch, length):
    return y.transpose([1, 0, 2]).flatten(0, 1).reshape([batch, length, -1])


def unchanged_by_way_of_rows(y, batch, length):
    return y.flatten(0, 1).reshape([batch, length, -1])


@pytest.mark.parametrize("shuffle", [swapped, swapped_by_way_of_rows, unchanged_by_way_of_rows])
def test_a_shuffle_that_undoes_itself_at_the_sizes_of_probes(shuffle):
    class Shuffling(Mlp):
        def forward(self, x):
            y = super().forward(x)
            for _ in range(6 if x.ndim == 3 else 0):
                y = shuffle(y, *x.shape[:2])
            return y

    assert_same_call(Shuffling(), normal(2, 6, WIDTH))
    assert ("" in pf.patch(Shuffling(), verbose=False).replaced) == (shuffle is unchanged_by_way_of_rows)


@pytest.mark.parametrize("shape", [[WIDTH, 48], (WIDTH, 48)])
def test_a_branch_on_a_weights_shape(shape):
    class ClipsIfSmall(Mlp):
        def forward(self, x):
            return super().forward(x.clip(-200, 200) if self.fc1.weight.shape == shape else x)

    assert_same_call(ClipsIfSmall(), rows() * 1000)


def test_a_reshape_in_place_that_exposes_a_length():
    class Sharpening(Attention):
        def forward(self, x):
            q, k, v = self.heads(x)
            batch, length, _ = x.shape
            scores = paddle.matmul(q, k, transpose_y=True) * HEAD_DIM**-0.5
            scores.reshape_([batch * HEADS, length, length])
            scores = scores * 1.5 if scores.shape[1] > 32 else scores
            weights = F.softmax(scores.reshape([batch, HEADS, length, length]))
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))

    assert_same_call(Sharpening(), normal(1, 40, WIDTH))


@pytest.mark.skipif(not hasattr(nn.Silu(), "_inplace"), reason="this Paddle has no in-place activations")
@pytest.mark.parametrize("build", [lambda: nn.Silu(inplace=True), lambda: partial(F.silu, inplace=True)])
def test_an_activation_in_place(build):
    class PositiveGain(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight, self.rectify = self.create_parameter([WIDTH]), [build()]

        def forward(self, x):
            gain = self.weight * 100
            self.rectify[0](gain)
            return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * gain / 100

    assert_same_call(PositiveGain(), rows())
    assert "" in pf.patch(Mlp(build()), verbose=False).replaced


def test_a_branch_on_whether_the_input_is_empty():
    class Expert(Mlp):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x))) if x.size else x

    assert "size" in pf.patch(Expert(), verbose=False).left[""]
