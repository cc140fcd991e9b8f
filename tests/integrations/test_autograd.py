"""Less common uses of autograd give the stock result or a clear error."""

import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.core.autograd import Function, record
from paddle_fusion.integrations import MLP

WIDTH, HEADS, SIZE = 32, 2, 16


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head_dim = SIZE
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, attention_mask=None, position_embeddings=None, past_key_value=None):
        q, k, v = (
            f(x).reshape([*x.shape[:2], HEADS, SIZE]).transpose([0, 2, 1, 3])
            for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        if position_embeddings is not None:
            cos, sin = (table.unsqueeze(1) for table in position_embeddings)
            q, k = (y * cos + paddle.concat([-y[..., 8:], y[..., :8]], -1) * sin for y in (q, k))
        if past_key_value is not None:
            k, v = paddle.concat([past_key_value[0], k], 2), paddle.concat([past_key_value[1], v], 2)
        scores = paddle.matmul(q, k, transpose_y=True) * SIZE**-0.5
        weights = F.softmax(scores if attention_mask is None else scores + attention_mask)
        return self.o_proj(paddle.matmul(weights, v).transpose([0, 2, 1, 3]).flatten(2)), (k, v)


class Rectified(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.act = nn.Linear(WIDTH, WIDTH), nn.ReLU()

    def forward(self, x):
        hidden = self.first(x)
        y = self.act(hidden)
        hidden[:, 0] = 0
        return y + hidden


def trained(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x


def assert_as_stock(make, run):
    """`run(layer, x, tables)` gives a list of tensors."""
    results = []
    for is_patched in (False, True):
        paddle.seed(0)
        layer, x, tables = make(), paddle.randn([2, 6, WIDTH]), paddle.randn([2, 2, 6, SIZE]).unbind()
        if is_patched:
            report = pf.patch(layer, verbose=False)
            assert make is Rectified or not report.left
        results.append(run(layer, x, tuple(tables)))
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-3, atol=1e-3)


def erf_gelu(x):
    with pf.use_backend("paddle"):
        return pf.bias_act(x, None, "gelu")


def chunked_loss(x):
    with pf.use_backend("paddle"):
        return pf.linear_cross_entropy(x, trained(16, 8), paddle.zeros(x.shape[:-1], "int64"))


OPERATORS = {
    "one input": pf.rms_norm,
    "two inputs": lambda x: pf.rms_norm(x, trained(16)),
    "second output": lambda x: pf.attention(x, x * 2, x, return_lse=True)[1],
    "empty": lambda x: pf.swiglu(x[:0]),
    "erf": erf_gelu,
    "chunked": chunked_loss,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_retained_graph_takes_any_passes(name):
    x = trained(1, 4, 2, 16)
    loss = OPERATORS[name](x).sum()
    (first,) = paddle.grad(loss, x, retain_graph=True)
    loss.backward(retain_graph=True)
    (second,) = paddle.grad(loss, x, retain_graph=True)
    loss.backward()
    np.testing.assert_array_equal(first.numpy(), second.numpy())
    np.testing.assert_allclose(2 * first.numpy(), x.grad.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("again", [lambda loss, x: loss.backward(), paddle.grad], ids=["backward", "grad"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_freed_graph_is_an_error(name, again):
    x = trained(1, 4, 2, 16)
    y = OPERATORS[name](x)
    y.sum().backward()
    with pytest.raises(SystemError, match="retain_graph"):
        again(y.sum(), x)


@pytest.mark.parametrize("retain", [False, True])
def test_backward_frees_what_was_saved_unless_the_graph_is_retained(retain):
    class Double(Function):
        def forward(self, x):
            return [2 * x]

        def backward(self, incoming):
            return [2 * incoming]

    function = Double()
    (y,) = record(function, trained(3))
    function = weakref.ref(function)
    y.sum().backward(retain_graph=retain)
    assert (function() is not None) == retain


def test_hooks_see_the_real_gradients():
    x, seen = trained(3, 16) * 1, []
    y = pf.rms_norm(x, trained(16))
    for tensor in (x, y):
        tensor.register_hook(lambda gradient: seen.append(gradient.shape))
    y.sum().backward()
    assert seen == [[3, 16], [3, 16]]


def test_two_losses_through_a_patched_layer():
    def run(layer, x, tables):
        y, (k, _) = layer(x, None, tables)
        y.square().sum().backward(retain_graph=True)
        (alone,) = paddle.grad(k.square().sum(), layer.k_proj.weight, retain_graph=True)
        (y.sum() + k.sum()).backward()
        return [alone, layer.q_proj.weight.grad, layer.k_proj.weight.grad]

    assert_as_stock(Attention, run)


def test_frozen_keys_and_values_carry_no_graph():
    def run(layer, x, tables):
        for parameter in (*layer.k_proj.parameters(), *layer.v_proj.parameters()):
            parameter.stop_gradient = True
        past = None
        for _ in range(2):
            y, past = layer(x, None, tables, past)
            assert past[0].stop_gradient and past[1].stop_gradient
            y.square().sum().backward()
        return [layer.q_proj.weight.grad]

    assert_as_stock(Attention, run)


def test_gradient_of_the_returned_cache():
    def run(layer, x, tables):
        y, pair = layer(x, None, tables)
        return paddle.grad(y.square().sum(), list(pair))

    assert_as_stock(Attention, run)


def test_mask_written_before_backward():
    def run(layer, x, tables):
        mask = paddle.zeros([2, 1, 6, 6])
        y, _ = layer(x, mask, tables)
        mask[..., 5] = -1e9
        y.square().sum().backward()
        return [layer.q_proj.weight.grad]

    assert_as_stock(Attention, run)


def test_input_of_relu_written_before_backward():
    def run(layer, x, tables):
        layer(x).square().sum().backward()
        return [layer.first.weight.grad]

    assert_as_stock(Rectified, run)


def test_a_pass_that_raised_leaves_nothing_for_the_next():
    def interrupt(_):
        raise KeyError

    x = trained(1, 4, 2, 16)
    (expected,) = paddle.grad(pf.attention(x, x, x, return_lse=True)[1].sum(), x)
    out, lse = pf.attention(x, x, x, return_lse=True)
    late = lse * 1 * 1 * 1
    hook = late.register_hook(interrupt)
    with pytest.raises(OSError, match="KeyError"):
        paddle.grad(out.sum() + (late * 1 * 1 * 1 * 1).sum(), x, retain_graph=True)
    hook.remove()
    np.testing.assert_array_equal(paddle.grad(lse.sum(), x)[0].numpy(), expected.numpy())


def test_projections_that_the_loss_does_not_use_get_no_gradient():
    def run(layer, x, tables):
        layer(x, None, tables)[1][0].square().sum().backward()
        assert layer.q_proj.weight.grad is None and layer.v_proj.weight.grad is None
        return [layer.k_proj.weight.grad]

    assert_as_stock(Attention, run)


class CopyingNorm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])

    def forward(self, x):
        x = paddle.cast(x, "float32")
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def test_input_of_a_norm_written_before_backward():
    def run(layer, x, tables):
        x.stop_gradient = False
        hidden = x * 1
        hidden.add_(layer(hidden)).square().sum().backward()
        return [x.grad, layer.weight.grad]

    assert_as_stock(CopyingNorm, run)


class CopyingMLP(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return self.fc2(F.gelu(self.fc1(paddle.cast(x, self.fc1.weight.dtype))))


def test_an_input_buffer_filled_again_before_backward():
    def run(layer, x, tables):
        first = layer(x)
        x.set_value(x * 3)
        (first + layer(x)).square().sum().backward()
        return [layer.fc1.weight.grad]

    assert_as_stock(CopyingMLP, run)


def test_a_bias_written_before_backward():
    def run(layer, x, tables):
        loss = layer(x).pow(3).sum()
        with paddle.no_grad():
            layer.fc2.bias.scale_(bias=1.0)
        loss.backward()
        return [parameter.grad for parameter in layer.parameters()]

    assert_as_stock(CopyingMLP, run)


@pytest.mark.parametrize("norm", [pf.layer_norm, lambda x, *rest: pf.add_layer_norm(x, x, *rest)[0]])
def test_a_norms_bias_written_before_backward(norm):
    x, weight, bias = trained(3, 16), trained(16), trained(16)
    total = norm(x, weight, bias).sum()
    with paddle.no_grad():
        bias.scale_(2.0)
    total.backward()
    np.testing.assert_array_equal(bias.grad.numpy(), 3)


@pytest.mark.parametrize("how", ["data", "vector", "set_value"])
def test_weights_exchanged_before_backward(how):
    def run(layer, x, tables):
        x.stop_gradient = False
        loss, parameters = layer(x, None, tables)[0].square().sum(), layer.parameters()
        if how == "vector":
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters) * 2, parameters)
        for parameter in parameters:
            if how == "data":
                parameter.data = parameter.detach() * 2
            elif how == "set_value":
                parameter.set_value(parameter * 2)
        loss.backward()
        return [x.grad]

    assert_as_stock(Attention, run)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_inputs_data_exchanged_before_backward(name):
    def gradient(exchanges):
        paddle.seed(0)
        x = trained(1, 4, 2, 16)
        hidden = x * 1
        loss = OPERATORS[name](hidden).square().sum()
        if exchanges:
            hidden.data = paddle.ones_like(x)
        return paddle.grad(loss, x)[0].numpy()

    np.testing.assert_array_equal(gradient(True), gradient(False))


class OffsetNorm(CopyingNorm):
    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


def test_an_offset_weight_updated_before_backward():
    def run(layer, x, tables):
        x.stop_gradient = False
        loss = layer(x).square().sum()
        layer.weight.set_value(layer.weight * 3)
        return paddle.grad(loss, [x, layer.weight])

    assert_as_stock(OffsetNorm, run)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_cast_to_the_weights_dtype_is_kept(dtype):
    def run(layer, x, tables):
        y = layer((x * 1e4).astype(dtype))
        assert y.dtype == paddle.float32
        return [y / 1e4]

    assert_as_stock(CopyingMLP, run)


@pytest.mark.parametrize("part", [nn.GELU, nn.Swish, lambda: nn.LayerNorm(16)])
def test_a_slice_is_written_back_over_itself(part):
    class Partly(nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc1, self.act, self.fc2 = nn.Linear(WIDTH, 48), part(), nn.Linear(48, WIDTH)

        def forward(self, x):
            h = self.fc1(x)
            h[..., :16] = self.act(h[..., :16])
            return self.fc2(h)

    def gradient():
        return paddle.grad(layer(x).square().sum(), layer.fc1.weight)[0].numpy()

    layer, x = Partly(), paddle.randn([2, 5, WIDTH])
    expected = gradient()
    assert "act" in pf.patch(layer, rules={Partly: MLP("fc1", None, "fc2")}, verbose=False).replaced
    np.testing.assert_allclose(gradient(), expected, atol=1e-4 * np.abs(expected).max())
