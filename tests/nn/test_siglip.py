from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_fusion.nn import SiglipAttention
from tests.nn.oracle import assert_close, attend, tensor, wide


@pytest.fixture
def layer():
    layer = SiglipAttention(24, 2, dropout=0.5)
    for parameter in layer.parameters():
        parameter.set_value(paddle.randn(parameter.shape) / 4)
    layer.eval()
    return layer


def expected(layer, x, bias):
    state = {key: wide(value) for key, value in layer.state_dict().items()}
    q, k, v = ((x @ state[f"{n}_proj.weight"] + state[f"{n}_proj.bias"]).reshape(2, -1, 2, 12) for n in "qkv")
    context, weights = attend(q, k, v, bias)
    return context @ state["out_proj.weight"] + state["out_proj.bias"], weights


@pytest.mark.parametrize("weight_dtype", [None, "int8"])
def test_both_paths_match_the_formula(kernels, layer, weight_dtype):
    rng = np.random.default_rng(0)
    x, mask = tensor(rng.normal(size=(2, 7, 24))), rng.normal(size=(2, 1, 7, 7))
    mask[0, :, :, 5:] = mask[1, :, 3] = -np.inf
    layer.pack(weight_dtype)
    output, weights = expected(layer, wide(x), wide(tensor(mask)))
    with paddle.no_grad():
        flash, slow = layer(x, tensor(mask)), layer(x, tensor(mask), output_attentions=True)
    assert flash[1] is None
    assert_close(flash[0], output)
    assert_close(slow[0], output)
    assert_close(slow[1], weights)


@pytest.mark.parametrize("compute", [None, "bfloat16", "int8"])
def test_a_norm_and_a_residual_join_in_any_arithmetic(layer, compute):
    x, norm = tensor(np.random.default_rng(0).normal(size=(2, 40, 24))), paddle.nn.LayerNorm(24)
    layer.pack(compute_dtype=compute).eval()
    with paddle.no_grad():
        output = wide(x) + expected(layer, wide(norm(x)), 0)[0]
        error = np.abs(wide(layer(x, norm=norm, residual=x)[0]) - output).max()
    assert error < (0.02 if compute else 1e-5) * np.abs(output).max()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("output_attentions", [False, True])
def test_sixteen_bits_forward_and_backward(layer, dtype, output_attentions):
    layer.to(dtype=dtype)
    x = tensor(np.random.default_rng(1).normal(size=(2, 5, 24)), dtype, trainable=True)
    output, _ = layer(x, output_attentions=output_attentions)
    output.astype("float32").sum().backward()
    assert output.dtype == x.grad.dtype == layer.q_proj.weight.grad.dtype == x.dtype
    np.testing.assert_allclose(wide(output), expected(layer, wide(x), 0)[0], atol=0.06)


def test_both_paths_give_the_same_gradients(layer):
    x, gradients = paddle.randn([2, 5, 24]), []
    for output_attentions in (False, True):
        loss = layer(x, None, output_attentions)[0].square().mean()
        gradients.append(paddle.grad(loss, layer.parameters()))
    for flash, slow in zip(*gradients, strict=True):
        assert_close(flash, wide(slow))


@pytest.mark.parametrize("output_attentions", [False, True])
def test_dropout_only_in_training_and_by_the_seed(layer, output_attentions):
    x = paddle.randn([2, 5, 24])

    def run(seed):
        paddle.seed(seed)
        return layer(x, None, output_attentions)[0].tolist()

    assert run(1) == run(2)
    layer.train()
    assert run(1) == run(1) != run(2)


def test_reads_a_config_and_refuses_bad_sizes():
    config = {"hidden_size": 24, "num_attention_heads": 3, "attention_dropout": 0.1}
    for layer in (SiglipAttention(config), SiglipAttention(SimpleNamespace(**config))):
        assert (layer.num_heads, layer.head_dim, layer.dropout) == (3, 8, 0.1)
    with pytest.raises(ValueError, match="num_heads is 5"):
        SiglipAttention(24, 5)
    with pytest.raises(TypeError, match="num_heads is missing"):
        SiglipAttention(24)
    with pytest.raises(ValueError, match=r"hidden_states has shape \[5, 24\]"):
        layer(paddle.ones([5, 24]))


@pytest.mark.parametrize("weight_dtype", [None, "int8"])
def test_it_runs_as_a_static_graph(cpu_only, backend, weight_dtype):
    class Tower(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.attention = SiglipAttention(18, 3)

        def forward(self, x):
            return self.attention(x)[0]

    tower, x = Tower(), paddle.randn([2, 5, 18])
    if weight_dtype:
        tower.attention.pack(weight_dtype)
    tower.eval()
    with paddle.no_grad():
        expected = wide(tower(x))
        static = paddle.jit.to_static(tower, [paddle.static.InputSpec([None, None, 18])], full_graph=True)
        assert_close(static(x), expected)
