"""On an accelerator, `patch` is as strict as on a CPU."""

import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

import paddle_fusion as pf
from paddle_fusion.integrations.verify import plain, trial
from tests.integrations.handwritten import layers as handwritten

WIDTH = 64


class MLP(nn.Layer):
    def __init__(self, activation=functional.silu, scale=1.0):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.activation, self.scale = activation, scale

    def forward(self, x):
        return self.fc2(self.activation(self.fc1(x)) * self.scale)


def gelu_tanh(x):
    return functional.gelu(x, approximate=True)


def quick_gelu(x):
    return x * functional.sigmoid(1.702 * x)


def almost_quick_gelu(x):
    return x * functional.sigmoid(1.69 * x)


def rows(dtype="float32"):
    return paddle.to_tensor(np.random.default_rng(0).normal(0, 2, [2, 5, WIDTH]).astype(dtype))


@pytest.fixture(params=["float32", "TF32"])
def arithmetic(request, monkeypatch):
    """Under TF32, no two results from the device are the same."""
    observed, rng = trial._observed, np.random.default_rng(0)

    def rounded(result, call):
        error = 0 if call.x.place.is_cpu_place() else 1e-3
        return [
            x * rng.uniform(1 - error, 1 + error, x.shape).astype(x.dtype) for x in observed(result, call)
        ]

    if request.param == "TF32":
        monkeypatch.setattr(trial, "_observed", rounded)


@pytest.mark.parametrize("activation", [functional.gelu, gelu_tanh, quick_gelu])
def test_an_activation_is_told_from_one_that_is_near(activation, arithmetic, seeded):
    layer, device = MLP(activation), paddle.get_device()
    expected = layer(rows()).numpy()
    assert pf.patch(layer, verbose=False).replaced[""].split()[0] == activation.__name__.lstrip("_")
    np.testing.assert_allclose(layer(rows()).numpy(), expected, atol=2e-5)
    assert paddle.get_device() == device


@pytest.mark.parametrize(
    "options", [{"activation": almost_quick_gelu}, {"scale": 0.999}], ids=["slope", "scale"]
)
def test_a_constant_that_is_only_near_is_not_fused(options, arithmetic):
    assert "differs" in pf.patch(MLP(**options), verbose=False).left[""]


def test_the_default_device_and_the_unique_names_that_threads_share_are_kept(arithmetic, monkeypatch):
    """An optimiser keeps its state by a parameter's name."""
    devices, names = set(), []

    def watched(function):
        def call(*arguments):
            devices.add(paddle.get_device())
            names.append(paddle.utils.unique_name.generate("watched"))
            return function(*arguments)

        return call

    monkeypatch.setattr(plain._Trace, "forms_among", watched(plain._Trace.forms_among))
    monkeypatch.setattr(trial, "_observed", watched(trial._observed))
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert pf.patch(MLP(), verbose=False).replaced[""]
    assert devices == {paddle.get_device()} and len(set(names)) == len(names)


@paddle.no_grad()
def test_to_static_keeps_a_fused_layer_on_its_device(seeded):
    layer, tables = handwritten.Turning(), handwritten.Rotary()(None, handwritten.positions())
    expected = layer(handwritten.rows(), tables)[0].numpy()
    assert pf.patch(layer, verbose=False).replaced[""]
    found = paddle.jit.to_static(layer, full_graph=False)(handwritten.rows(), tables)[0]
    np.testing.assert_allclose(found.numpy(), expected, atol=2e-5)
