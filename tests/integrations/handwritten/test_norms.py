"""Hand-written norms that differ from a fused one only on inputs which probes do not hold."""

import copy
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations import blocks
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    WIDTH,
    Attention,
    Block,
    assert_same_call,
    normal,
    rows,
    same_when_patched,
)
from tests.integrations.tiny import assert_close


class NormInFloat64(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = self.create_parameter([WIDTH]), 1e-6

    def forward(self, x):
        wide = x.astype("float64")
        return (wide * paddle.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).astype(
            x.dtype
        ) * self.weight


class NormWithTinyEps(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.dropout, self.eps = self.create_parameter([WIDTH]), 0.0, 1e-36

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("norm", "size"), [(NormInFloat64, 1e20), (NormWithTinyEps, 0.0)])
def test_patching_changes_no_answer_on_huge_or_zero_rows(norm, size, rank):
    stock, x = norm(), (rows() * size)[(0,) * (3 - rank)]
    layer = copy.deepcopy(stock)
    pf.patch(layer, verbose=False)
    assert_close(layer(x).numpy(), stock(x).numpy())


class NormThatIgnoresItsBias(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])
        self.register_buffer("bias", paddle.zeros([WIDTH]))

    def forward(self, x):
        return F.layer_norm(x, WIDTH, self.weight, None, 1e-5)


def test_a_bias_that_the_forward_ignores_is_not_added():
    layer = NormThatIgnoresItsBias()
    expected = layer(rows()).numpy()
    pf.patch(layer, verbose=False)
    layer.bias.set_value(paddle.ones([WIDTH]))
    assert_close(layer(rows()).numpy(), expected)


def test_freezing_a_layer_norm_leaves_its_input_gradient():
    """Paddle 3.3.1's own CPU kernel then ignores the weight."""
    model = Block()
    model.norm1.weight.set_value(normal(WIDTH))

    def gradient():
        x = rows()
        x.stop_gradient = False
        model(x)[0].square().sum().backward()
        return x.grad.numpy()

    expected = gradient()
    model.norm1.weight.stop_gradient = True
    assert "norm1" in pf.patch(model, verbose=False).replaced
    assert_close(gradient(), expected)


@pytest.mark.parametrize("scale", [lambda x: x * 0.5, nn.Dropout(0.5, mode="downscale_in_infer")])
def test_a_factor_that_a_norm_hides_from_the_probes(scale):
    class NormedKeys(Attention):
        def __init__(self):
            super().__init__()
            self.q_norm, self.k_norm = (
                blocks.Norm(SimpleNamespace(deviation=None, eps=1e-8), 8) for _ in "qk"
            )
            self.scale = scale

        def forward(self, x):
            q, k, v = self.heads(x)
            return self.attend(self.q_norm(q), self.k_norm(self.scale(k)), v)

    layer, x = NormedKeys(), rows() * 1e-4
    layer.eval()
    expected = layer(x).numpy()
    assert "it scales the input of k_norm" in pf.patch(layer, verbose=False).left[""]
    assert_close(layer(x).numpy(), expected)


@same_when_patched
def test_a_norms_bias_is_a_buffer():
    def run(model):
        del model.norm2.bias
        model.norm2.register_buffer("bias", normal(WIDTH))
        return model(rows())[0]

    return Block(), run


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])

    def forward(self, x):
        return self.weight * x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def test_a_norms_weight_is_reshaped_through_its_data():
    stock, norm = Norm(), Norm()
    assert pf.patch(norm, verbose=False).replaced[""] == "rms_norm"
    norm(rows())
    for layer in (stock, norm):
        layer.weight.data = paddle.full([1], 2.0)
    assert_close(norm(rows()).numpy(), stock(rows()).numpy())


def test_a_head_norm_whose_eps_depends_on_the_rank():
    class ByRank(nn.Layer):
        eps, head_eps = 1e-6, 1e-8

        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([HEAD_DIM], default_initializer=nn.initializer.Constant(1))

        def forward(self, x):
            eps = self.head_eps if x.ndim == 4 else self.eps
            return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + eps) * self.weight

    class Normed(Attention):
        def forward(self, x):
            q, k, v = self.heads(x)
            return self.attend(self.q_norm(q), self.k_norm(k), v)

    layer = Normed()
    layer.q_norm, layer.k_norm = ByRank(), ByRank()
    assert_same_call(layer, rows() * 0.002)


def test_a_long_table_of_weights_is_not_tried_as_a_norm():
    class ItemBias(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([2**17 + 1])

        def forward(self, ids):
            return self.weight[ids]

    assert "more than 131072 channels" in pf.patch(ItemBias(), verbose=False).left[""]
