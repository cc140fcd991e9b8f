"""Hand-written layers whose loops, generators or reshapes hide a step from probes."""

import paddle.nn.functional as F
import pytest

import paddle_fusion as pf
from tests.integrations.handwritten.layers import WIDTH, Mlp, assert_same_call, normal, rows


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
