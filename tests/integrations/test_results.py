"""A patched layer returns its results in the same tuples and lists as before."""

import paddle
import pytest
from paddle import nn

from tests.integrations.handwritten.layers import WIDTH, Attention, Mlp, rows
from tests.integrations.tiny import assert_close, patched


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Gelu(nn.Layer):
    def forward(self, x):
        return nn.functional.gelu(x)


def alone(y):
    return (y,)


def with_none(y):
    return y, None


def assert_alike(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list | tuple):
        for x, y in zip(found, expected, strict=True):
            assert_alike(x, y)
    elif expected is not None:
        assert_close(found.numpy(), expected.numpy())


@pytest.mark.parametrize("pack", [alone, with_none])
@pytest.mark.parametrize("cls", [Mlp, Norm, Gelu])
def test_an_output_in_a_tuple(cls, pack):
    class PackingGelu(cls):  # an activation is recognised by its name
        def forward(self, x):
            return pack(super().forward(x))

    model = Mlp(PackingGelu()) if cls is Gelu else PackingGelu()
    layer = model.act if cls is Gelu else model
    expected = layer(rows())
    patched(model)
    assert_alike(layer(rows()), expected)


def test_keys_and_values_in_a_tuple_and_in_a_list():
    class Twice(Attention):
        def forward(self, x):
            q, k, v = self.heads(x)
            weights = nn.functional.softmax(q @ k.transpose([0, 1, 3, 2]) * self.head_dim**-0.5)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2)), (k, v), [k, v]

    expected = (layer := Twice())(rows())
    assert_alike(patched(layer)(rows()), expected)
