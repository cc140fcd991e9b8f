"""Shims for code ported from PyTorch rebind Paddle's names. The patched model obeys them."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

import paddle_fusion as pf
from tests.integrations.handwritten.layers import WIDTH, rows
from tests.integrations.test_paddle_internals import either_order
from tests.integrations.tiny import assert_close, patched


class Square(nn.Layer):
    """With square weights and no bias, so that a transposed weight fits too."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, WIDTH, None, False), nn.Linear(WIDTH, WIDTH, None, False)

    def forward(self, x):
        return self.fc2(F.silu(self.fc1(x)))


def rounded_on_reading(layer, name, stock=nn.Layer.__getattr__):
    return (stock(layer, name) * 8).round() / 8 if name == "weight" else stock(layer, name)


SHIMS = {
    "PyTorch's forward": (nn.Linear, "forward", paddle.compat.nn.Linear.forward),
    "another layer's forward": (nn.Linear, "forward", nn.Identity.forward),
    "Layer's attributes": (nn.Layer, "__getattr__", rounded_on_reading),
    "Linear's attributes": (nn.Linear, "__getattr__", rounded_on_reading),
    "a function for the class": (nn, "Linear", lambda *sizes, stock=nn.Linear: stock(*sizes)),
    "shapes as tuples": (Tensor, "shape", property(lambda x, stock=Tensor.shape: tuple(stock.__get__(x)))),
}


@either_order
@pytest.mark.parametrize("shim", SHIMS.values(), ids=SHIMS)
def test_a_shim(shim, first, monkeypatch):
    layer, x = Square(), rows()
    if not first:
        patched(layer)(x)
    monkeypatch.setattr(*shim)
    found = (patched(layer) if first else layer)(x).numpy()
    pf.unpatch(layer)
    assert_close(found, layer(x).numpy())


def test_a_step_that_a_linear_takes_before_its_forward(monkeypatch):
    layer, built = patched(Square()), []
    monkeypatch.setattr(nn.Linear, "_build_once", lambda linear, _: built.append(linear))
    layer(rows())
    assert built == [layer.fc1, layer.fc2]


def test_a_namesake_from_paddle_compat_counts_as_a_replacement(monkeypatch):
    monkeypatch.setattr(paddle, "split", paddle.compat.split)
    assert "Paddle's split has been replaced" in pf.patch(Square(), verbose=False).left[""]


PROGRAM = """
import paddle
from paddle import nn

nn.Linear = paddle.compat.nn.Linear
import paddle_fusion as pf
from paddle_fusion.integrations import MLP

model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), paddle.randn([2, 8])
expected = model(x)
pf.patch(model, rules={nn.Sequential: MLP("0", "1", "2")})
assert paddle.allclose(model(x), expected, atol=1e-5)
"""


def test_pytorchs_linear_is_assigned_before_the_package_is_imported(run_python):
    assert "neither a Linear" in run_python("-c", PROGRAM).stdout


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x):
        return self.weight.astype(x.dtype) * (x * paddle.rsqrt(x.pow(2).mean(x.dim() - 1, True) + 1e-6))


@pytest.mark.parametrize(
    "shim",
    [
        (EagerParamBase, "__mul__", Tensor.__add__),
        (EagerParamBase, "astype", lambda x, _: -x),
        (Tensor, "dim", lambda x: 1),
    ],
)
def test_a_member_of_tensors_or_parameters(shim, monkeypatch):
    layer, x = Norm(), rows()
    assert pf.patch(layer, verbose=False)
    layer(x)
    monkeypatch.setattr(*shim)
    found = layer(x).numpy()
    pf.unpatch(layer)
    assert_close(found, layer(x).numpy())


def test_paddlenlps_method_for_moving_parameters_leaves_layers_fused(monkeypatch):
    monkeypatch.setattr(EagerParamBase, "to", lambda x, *_: x, raising=False)
    assert "" in pf.patch(Square(), verbose=False).replaced
