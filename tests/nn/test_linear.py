import gc
import weakref

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.nn import FusedLinear, RMSNorm
from tests.nn.oracle import ACTIVATIONS, as_kept, assert_close, tensor, wide

PACKED = ["float32", "bfloat16", "float16", "int8"]
# (rows, depth, widths): every tail of a row tile, a panel and a depth block.
SHAPES = [
    *[(rows, 37, (35,)) for rows in range(1, 15)],
    (1, 1, (1,)),
    (1, 1100, (200, 7, 64)),
    (3, 513, (65, 16)),
    (17, 64, (64, 64)),
    (49, 1030, (130,)),
    (200, 600, (81, 47, 3)),
    (0, 8, (5,)),
]


def parts(rng, depth, widths, dtype="float32", trainable=False):
    """Weights and biases; the second part has no bias."""
    weights = [tensor(rng.normal(0, depth**-0.5, (depth, n)), dtype, trainable) for n in widths]
    return weights, [
        None if i == 1 else tensor(rng.normal(size=n), dtype, trainable) for i, n in enumerate(widths)
    ]


def expected(x, weights, biases, weight_dtype=None, activation=None):
    sums = [
        x @ as_kept(weight, weight_dtype) + (0 if bias is None else wide(bias))
        for weight, bias in zip(weights, biases, strict=True)
    ]
    return ACTIVATIONS[activation](np.concatenate(sums, axis=-1))


@pytest.mark.parametrize("weight_dtype", [None, *PACKED])
def test_awkward_shapes(kernels, weight_dtype):
    rng = np.random.default_rng(0)
    for rows, depth, widths in SHAPES:
        weights, biases = parts(rng, depth, widths)
        x, residual = tensor(rng.normal(size=(rows, depth))), tensor(rng.normal(size=(rows, sum(widths))))
        with pf.record_backends() as served:
            y = FusedLinear(weights, biases, weight_dtype=weight_dtype)(x, residual)
        assert_close(y, expected(wide(x), weights, biases, weight_dtype) + wide(residual))
        assert {backend for _, backend in served} == {kernels}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("weight_dtype", [None, "bfloat16", "int8"])
def test_activations(kernels, weight_dtype, activation):
    rng = np.random.default_rng(1)
    for shape, widths in [
        ((40,), (21, 21)),
        ((1, 1, 530), (70,)),
        ((2, 13, 530), (67, 67)),
        ((26, 9), (134,)),
    ]:
        weights, biases = parts(rng, shape[-1], widths)
        layer = FusedLinear(weights, biases, weight_dtype=weight_dtype, activation=activation)
        x, residual = (
            tensor(rng.normal(size=shape)),
            tensor(rng.normal(size=(*shape[:-1], layer.out_features))),
        )
        result = expected(wide(x), weights, biases, weight_dtype, activation)
        assert_close(layer(x), result)
        assert_close(layer(x, residual), result + wide(residual))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("weight_dtype", [None, "float32", "int8"])
def test_sixteen_bit_inputs_are_summed_in_float32(kernels, weight_dtype, dtype):
    rng = np.random.default_rng(2)
    for rows in (1, 30):
        weights, biases = parts(rng, 700, (33, 33), dtype)
        x, residual = tensor(rng.normal(size=(rows, 700)), dtype), tensor(rng.normal(size=(rows, 33)), dtype)
        y = FusedLinear(weights, biases, weight_dtype=weight_dtype, activation="swiglu")(x, residual)
        assert y.dtype == x.dtype
        assert_close(y, expected(wide(x), weights, biases, weight_dtype, "swiglu") + wide(residual), dtype)


@pytest.mark.parametrize("weight_dtype", [None, "bfloat16"])
def test_a_norm_joins_the_call(kernels, weight_dtype):
    rng = np.random.default_rng(5)
    weights, biases = parts(rng, 70, (35, 35))
    layer, norm = (
        FusedLinear(weights, biases, weight_dtype=weight_dtype, activation="swiglu"),
        RMSNorm(70, 0.1),
    )
    norm.weight.set_value(tensor(rng.normal(size=70)))
    for rows in (1, 30):
        x, residual = tensor(rng.normal(size=(rows, 70))), tensor(rng.normal(size=(rows, 35)))
        normed = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 0.1) * wide(norm.weight)
        with paddle.no_grad(), pf.record_backends() as served:
            y = layer(x, residual, norm)
        assert_close(y, expected(normed, weights, biases, weight_dtype, "swiglu") + wide(residual))
        assert kernels == "paddle" or served == {("normed_linear", "cpu"): 1}
    fused, separate = (paddle.grad(y.sum(), norm.weight)[0] for y in (layer(x, norm=norm), layer(norm(x))))
    assert_close(fused, wide(separate))


def test_any_other_norm_is_called_first():
    layer, x, hooked = FusedLinear(paddle.randn([6, 4])), paddle.randn([2, 6]), RMSNorm(6)
    hooked.register_forward_post_hook(lambda layer, inputs, output: output + 1)
    for norm in (hooked, paddle.nn.LayerNorm(6)):
        assert_close(layer(x, norm=norm), wide(norm(x)) @ wide(layer.weight))


def test_threads_and_strides_change_nothing(kernels, set_threads):
    rng = np.random.default_rng(3)
    weights, biases = parts(rng, 300, (250, 250))
    layer = FusedLinear(weights, biases, weight_dtype="bfloat16")
    set_threads(3)
    for rows in (1, 77):
        x = tensor(rng.normal(size=(600, rows))).T[:, ::2]
        assert_close(layer(x), expected(wide(x), weights, biases, "bfloat16"))


@pytest.mark.parametrize("weight_dtype", [None, *PACKED])
def test_gradients(kernels, weight_dtype):
    rng = np.random.default_rng(4)
    weights, biases = parts(rng, 19, (21, 21), trainable=True)
    layer = FusedLinear(weights, biases, weight_dtype=weight_dtype, activation="swiglu")
    x, residual = (tensor(rng.normal(size=(2, 3, n)), trainable=True) for n in (19, 21))
    upstream = tensor(rng.normal(size=(2, 3, 21)))
    (layer(x, residual) * upstream).sum().backward()

    gate, up = np.split(expected(wide(x), weights, biases, weight_dtype), 2, axis=-1)
    sigmoid = 1 / (1 + np.exp(-gate))
    d_gate, d_up = wide(upstream) * up * sigmoid * (1 + gate * (1 - sigmoid)), wide(upstream) * gate * sigmoid
    assert_close(
        x.grad, d_gate @ as_kept(weights[0], weight_dtype).T + d_up @ as_kept(weights[1], weight_dtype).T
    )
    assert_close(residual.grad, wide(upstream))
    if weight_dtype is None:
        assert_close(layer.weight_1.grad, np.einsum("bsk,bsn->kn", wide(x), d_up))
        assert_close(layer.bias_0.grad, d_gate.sum((0, 1)))
    else:
        assert all(parameter.stop_gradient for parameter in layer.parameters())


def test_unpacked_layer_shares_the_original_parameters():
    linears = [paddle.nn.Linear(6, 4), paddle.nn.Linear(6, 2, bias_attr=False)]
    layer, x = FusedLinear.from_linear(*linears), paddle.randn([3, 6])
    optimizer = paddle.optimizer.SGD(0.5, parameters=[p for linear in linears for p in linear.parameters()])
    before = wide(linears[1].weight)
    layer(x).sum().backward()
    optimizer.step()
    assert_close(linears[1].weight, before - 0.5 * wide(x).sum(0)[:, None])
    assert_close(layer(x), np.concatenate([wide(linear(x)) for linear in linears], axis=1))


@pytest.mark.parametrize("weight_dtype", PACKED)
def test_packing_leaves_its_source_and_keeps_no_copy_of_it(weight_dtype):
    linear, x = paddle.nn.Linear(16, 16), paddle.randn([2, 16])
    before = wide(linear.weight)
    layer = FusedLinear.from_linear(linear, weight_dtype=weight_dtype)
    assert type(linear) is paddle.nn.Linear and not linear.weight.stop_gradient
    np.testing.assert_array_equal(wide(linear.weight), before)
    y, source = wide(layer(x)), weakref.ref(linear.weight)
    linear.weight.set_value(paddle.zeros([16, 16]))
    linear.bias.set_value(paddle.ones([16]))
    np.testing.assert_array_equal(wide(layer(x)), y)
    del linear
    gc.collect()
    assert source() is None


def test_training_a_packed_weight_is_an_error_unless_it_was_frozen():
    linear, x = paddle.nn.Linear(4, 4), paddle.randn([2, 4])
    layer = FusedLinear.from_linear(linear, weight_dtype="bfloat16")
    layer.train()
    with pytest.raises(ValueError, match="cannot be trained"):
        layer(x)
    linear.weight.stop_gradient = True
    frozen = FusedLinear.from_linear(linear, weight_dtype="bfloat16")
    frozen.train()
    assert_close(frozen(x), expected(wide(x), [linear.weight], [linear.bias], "bfloat16"))


@pytest.mark.parametrize("weight_dtype", PACKED)
@pytest.mark.usefixtures("cpu_only")
def test_casting_the_layer_leaves_packed_weights_alone(weight_dtype):
    model = paddle.nn.Sequential(FusedLinear(paddle.randn([9, 20]), weight_dtype=weight_dtype))
    x = paddle.randn([2, 9])
    y = wide(model(x))
    model.to(device="cpu", dtype="float16")
    assert model.state_dict()["0.weight"].dtype == paddle.float16
    model.astype("bfloat16")
    assert model.state_dict()["0.weight"].dtype == paddle.bfloat16
    assert_close(model(x), y)


def test_float16_weights_flush_tiny_values_and_refuse_huge_ones():
    layer = FusedLinear(tensor([[6e-24, 1.0]]), weight_dtype="float16")
    assert layer(tensor([[1000.0]])).tolist() == [[0.0, 1000.0]]
    with pytest.raises(ValueError, match="holds 70000; expected values that float16"):
        FusedLinear(tensor([[-7e4]]), weight_dtype="float16")


def test_int8_keeps_a_column_of_zeros():
    assert FusedLinear(tensor([[0, 127]]), weight_dtype="int8")(tensor([[2]])).tolist() == [[0, 254]]


class Normed(paddle.nn.Layer):
    def __init__(self, linear):
        super().__init__()
        self.norm, self.linear = RMSNorm(linear.in_features), linear

    def forward(self, x):
        return self.linear(x, norm=self.norm)


@pytest.mark.parametrize("weight_dtype", [None, "bfloat16", "int8"])
def test_static_graph_saves_and_loads(weight_dtype, tmp_path):
    gated = FusedLinear.from_linear(paddle.nn.Linear(8, 40), weight_dtype=weight_dtype, activation="swiglu")
    model = Normed(gated)
    model.eval()
    inputs = [paddle.randn([batch, length, 8]) for batch, length in ((1, 1), (2, 17))]
    eager = [wide(model(x)) for x in inputs]
    static = paddle.jit.to_static(model, [paddle.static.InputSpec([None, None, 8])], full_graph=True)
    paddle.jit.save(static, str(tmp_path / "model"))
    for run in (static, paddle.jit.load(str(tmp_path / "model"))):
        for x, y in zip(inputs, eager, strict=True):
            assert_close(run(x), y)


def test_options_in_any_spelling():
    layer = FusedLinear(paddle.ones([2, 2]), weight_dtype=paddle.bfloat16, activation="SwiGLU")
    assert (layer.weight_dtype, layer.activation, layer.out_features) == ("bfloat16", "swiglu", 1)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([], {}, "weights is empty"),
        ([(4, 2), (5, 2)], {}, r"weights\[1\] has shape \[5, 2\]"),
        ([(4, 2), (4, 4)], {"activation": "swiglu"}, r"widths \[2, 4\]"),
        ([(4, 3)], {"activation": "swiglu"}, r"widths \[3\]"),
        ([(4, 2)], {"activation": "tanh"}, "activation is 'tanh'"),
        ([(4, 2)], {"weight_dtype": "int4"}, "weight_dtype is 'int4'"),
    ],
)
def test_bad_layers(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        FusedLinear.from_linear(*(paddle.nn.Linear(*shape) for shape in shapes), **options)


def test_bad_calls():
    layer = FusedLinear.from_linear(paddle.nn.Linear(4, 2), weight_dtype="int8")
    with pytest.raises(ValueError, match=r"x has shape \[1, 5\]"):
        layer(paddle.ones([1, 5]))
    with pytest.raises(ValueError, match=r"residual has shape \[2\]"):
        layer(paddle.ones([1, 4]), paddle.ones([2]))
    with pytest.raises(TypeError, match="x is of type ndarray"):
        layer(np.ones([1, 4]))
    with pytest.raises(TypeError, match=r"linears\[0\] cannot be fused"):
        FusedLinear.from_linear(paddle.nn.ReLU())
