"""A patched layer casts and moves tensors wherever Paddle would."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from paddle.nn import functional

import paddle_fusion as pf
from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.autograd import moved_with_gradient
from paddle_fusion.integrations.forms.masks import AttentionMask, attend_with_weights
from paddle_fusion.integrations.serving import fused_forward
from paddle_fusion.integrations.verify.isolation import isolated
from tests.backends.on_device.contract import INFERENCE_ONLY
from tests.backends.on_device.test_patched_layers import MLP, WIDTH, rows


@pytest.mark.parametrize(
    ("dtype", "options", "is_fused"),
    [
        ("float32", {}, False),
        ("float16", {}, False),
        ("float16", {"custom_black_list": {"matmul", "matmul_v2", "linear", "linear_v2"}}, False),
        ("float32", {"level": "O2"}, True),  # only its second Linear
        ("float16", {"level": "O2", "custom_black_list": {"matmul_v2", "elementwise_add"}}, False),
        ("float16", {"level": "O2", "use_promote": False}, True),
        ("float16", {"level": "O2"}, True),
        ("float16", {"level": "O2", "custom_black_list": {"reduce_sum"}}, True),
    ],
    ids=str,
)
def test_auto_cast_is_obeyed(dtype, options, is_fused, simulated, seeded):
    if simulated == "intel_hpu" and "level" in options:
        pytest.skip("it has no float16 SiLU")
    layer = MLP()
    if "level" in options:
        layer.to(dtype="float16")
    with paddle.amp.auto_cast(**options):
        expected = layer(rows(dtype)).numpy()
        pf.patch(layer, verbose=False)
        with pf.record_backends() as served:
            found = layer(rows(dtype)).numpy()
    assert (found.dtype, bool(served)) == (expected.dtype, is_fused)
    np.testing.assert_allclose(found, expected, atol=1e-2 * is_fused)


def test_a_float32_linear_under_o2_gives_float32(simulated):
    layer = MLP(functional.relu)
    layer.fc1.to(dtype="float16")
    layer.fc2.bias.set_value(np.full(WIDTH, 1e5, "float32"))
    with paddle.amp.auto_cast(level="O2"):
        expected = layer.fc2(layer.fc1(rows("float16"))).numpy()
        pf.patch(layer, verbose=False)
        found = layer.fc2(layer.fc1(rows("float16"))).numpy()
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_plain_code_is_not_fused_under_auto_cast(simulated):
    layer = MLP(functional.relu)
    layer.to(dtype="float16")
    pf.patch(layer, verbose=False)
    assert fused_forward(layer).form_for(layer, (rows("float16"),), {})[0]
    with paddle.amp.auto_cast(level="O2"):
        assert fused_forward(layer).form_for(layer, (rows("float16"),), {})[0] is None


def test_the_amp_lists_that_threads_share_are_left_alone(simulated):
    with paddle.amp.auto_cast(level="O2", custom_black_list={"matmul_v2"}):
        lists = core._get_amp_op_list()
        assert without_amp(lambda: (core._get_amp_op_list(), (rows() @ rows().mT).dtype))() == (
            lists,
            paddle.float32,
        )
        with isolated():
            assert core._get_amp_op_list() == lists


@pytest.mark.parametrize("on_the_cpu", ["input", "layer"])
def test_an_input_on_another_device_than_the_layer(on_the_cpu, simulated, seeded):
    layer, x = MLP(), rows()
    expected = layer(x).numpy()
    pf.patch(layer, verbose=False)
    if on_the_cpu == "layer":
        layer.to(device="cpu")
    np.testing.assert_allclose(layer(x.cpu() if on_the_cpu == "input" else x).numpy(), expected, atol=2e-5)


@pytest.mark.parametrize("first_on_the_cpu", [True, False])
def test_a_gradient_from_another_device(first_on_the_cpu, simulated):
    def gradient(prepare):
        paddle.seed(0)
        model, x = nn.Sequential(MLP(), MLP()), rows()
        model[int(not first_on_the_cpu)].to(device="cpu")
        prepare(model)
        model(x.cpu() if first_on_the_cpu else x).square().sum().backward()
        return model[0].fc1.weight.grad.numpy()

    np.testing.assert_allclose(gradient(pf.patch), gradient(id), atol=1e-4)


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head_dim = 16
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, attention_mask):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(x).reshape([0, 0, -1, 16]).transpose([0, 2, 1, 3]) for p in projections)
        weights = functional.softmax(q @ k.transpose([0, 1, 3, 2]) * 0.25 + attention_mask)
        return self.o_proj((weights.astype(v.dtype) @ v).transpose([0, 2, 1, 3]).flatten(2)), weights


def test_float16_attention_weights_get_their_gradient(simulated, seeded):
    if simulated in INFERENCE_ONLY:
        pytest.skip("it has no gradients")

    def gradient():
        y, weights = layer(rows("float16"), paddle.zeros([2, 1, 5, 5], "float16"))
        weights.retain_grads()
        y.astype("float32").sum().backward()
        return weights.grad.numpy()

    layer = Attention()
    layer.to(dtype="float16")
    expected = gradient()
    assert "" in pf.patch(layer, verbose=False).replaced
    np.testing.assert_allclose(gradient(), expected, atol=0.05)


class AttentionAlone(Attention):
    def forward(self, x, attention_mask):
        return super().forward(x, attention_mask)[0]


@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("lowest", [-1e9, np.finfo("float32").min])
def test_a_padding_query_averages_the_values(lowest, with_gradient, seeded):
    layer, mask = AttentionAlone(), np.zeros([2, 1, 5, 5], "float32")
    mask[0, 0, 2] = lowest

    def results():
        x = rows()
        x.stop_gradient = False
        with paddle.set_grad_enabled(with_gradient):
            y = layer(x, paddle.to_tensor(mask))
        return [z.numpy() for z in (y, *(paddle.grad(y, x) if with_gradient else ()))]

    expected = results()
    assert "" in pf.patch(layer, verbose=False).replaced
    np.testing.assert_allclose(results(), expected, atol=1e-4)


@pytest.mark.parametrize("write", [paddle.Tensor.set_value, lambda x, y: setattr(x, "data", y)])
@paddle.no_grad()
def test_a_causal_mask_that_is_overwritten(write, seeded):
    class Stack(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = nn.LayerList([AttentionAlone()])

        def _update_causal_mask(self):
            return paddle.to_tensor(np.triu(np.full([2, 1, 5, 5], -1e9, "float32"), 1))

        def forward(self, x):
            mask = self._update_causal_mask()
            write(mask, paddle.zeros_like(mask))
            return self.layers[0](x, mask)

    model = Stack()
    expected = model(rows()).numpy()
    assert {"", "layers.0"} <= pf.patch(model, verbose=False).replaced.keys()
    np.testing.assert_allclose(model(rows()).numpy(), expected, atol=1e-4)


def test_a_moved_tensor_keeps_its_gradient(simulated):
    x = paddle.ones([2]).cpu()
    x.stop_gradient = False
    moved = moved_with_gradient(rows(), x * 2)
    (slope,) = paddle.grad((moved * moved).sum(), x, create_graph=True)
    slope.sum().backward()
    assert moved.place._equals(rows().place) and slope.tolist() == x.grad.tolist() == [8, 8]


def test_a_trained_mask_on_the_cpu(simulated):
    def gradient(layer):
        mask = paddle.zeros([2, 1, 5, 5]).cpu()
        mask.stop_gradient = False
        output = pf.attention(*[rows().reshape([2, 5, 4, 16]).cpu()] * 3, mask)
        assert output.place.is_cpu_place()
        layer(rows().cpu(), mask)[0].square().sum().backward()
        return mask.grad.numpy()

    layer = Attention()
    layer.to(device="cpu")
    expected = gradient(layer)
    assert "" in pf.patch(layer, verbose=False).replaced
    np.testing.assert_allclose(gradient(layer), expected, atol=1e-3)


class CausalAttention(Attention):
    def forward(self, x):
        return super().forward(x, paddle.full([x.shape[1]] * 2, -1e9, x.dtype).triu(1))


def test_a_causal_mask_does_not_follow_the_default_device_or_dtype():
    layer, x = CausalAttention(), rows().cpu()
    expected = layer(rows())[1].numpy()
    assert "" in pf.patch(layer, verbose=False).replaced
    layer.to(device="cpu")
    paddle.set_default_dtype("bfloat16")
    try:
        np.testing.assert_allclose(layer(x)[1].numpy(), expected, atol=1e-5)
    finally:
        paddle.set_default_dtype("float32")


def test_a_wider_mask_promotes_the_attention_weights(simulated):
    layer, arguments = Attention(), (rows("float16"), paddle.zeros([2, 1, 5, 5]))
    layer.to(dtype="float16")
    expected = [x.dtype for x in layer(*arguments)]
    assert "" in pf.patch(layer, verbose=False).replaced
    assert [x.dtype for x in layer(*arguments)] == expected == [paddle.float16, paddle.float32]


def test_a_mask_of_the_default_dtype_promotes_the_attention_weights(cpu_only):
    class WithDefaultMask(Attention):
        def forward(self, x):
            return super().forward(x, paddle.full([x.shape[1]] * 2, -1e9).triu(1))

    layer = WithDefaultMask()
    assert "" in pf.patch(layer, verbose=False).replaced
    paddle.set_default_dtype("float64")
    try:
        assert layer(rows())[1].dtype == paddle.float64
    finally:
        paddle.set_default_dtype("float32")


def test_a_wider_bias_promotes_the_result(cpu_only):
    layer = MLP()
    layer.fc2.bias = layer.create_parameter([WIDTH], dtype="float64")
    pf.patch(layer, verbose=False)
    assert layer(rows()).dtype == paddle.float64


def test_attention_weights_are_computed_outside_auto_cast(simulated):
    """Without promotion, O2 would compute these scores in float16, where they overflow."""
    if simulated in INFERENCE_ONLY:
        pytest.skip("it lacks the kernels for attention's weights")
    q, k = (paddle.to_tensor(np.full([1, 3, heads, 8], 200, "float16")) for heads in (4, 2))
    with paddle.amp.auto_cast(level="O2", use_promote=False):
        _, weights = attend_with_weights(q, k, k, AttentionMask(), None)
    np.testing.assert_allclose(weights.numpy(), 1 / 3, atol=1e-3)
