import copy
import weakref

import numpy as np
import paddle
import pytest

from paddle_fusion.nn.model_linears import (
    FusedView,
    is_packed,
    pack_linear,
    pack_linears,
    restore_linear,
    tied_weights,
)
from tests.nn.oracle import as_kept, assert_close, swiglu, wide


class Doubled(paddle.nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Mlp(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate = paddle.nn.Linear(8, 18, bias_attr=paddle.nn.initializer.Normal())
        self.up = paddle.nn.Linear(8, 18, bias_attr=False)
        self.eval()

    def plain(self, x):
        return swiglu(np.concatenate([wide(self.gate(x)), wide(self.up(x))], axis=-1))


def layout(model):
    return [(key, value.name, list(value.shape), value.dtype) for key, value in model.state_dict().items()]


@pytest.mark.parametrize("weight_dtype", [None, "float32", "bfloat16", "float16", "int8"])
def test_checkpoints_pass_through_packing(weight_dtype, tmp_path):
    model, other, x = paddle.nn.Sequential(Mlp()), paddle.nn.Sequential(Mlp()), paddle.randn([3, 8])
    mlp, before = model[0], layout(model)
    pack_linear(mlp.gate, weight_dtype)
    assert layout(model) == before

    assert model.set_state_dict(other.state_dict()) == ([], [])
    kept = as_kept(other[0].gate.weight, weight_dtype)
    assert_close(mlp.gate(x), wide(x) @ kept + wide(other[0].gate.bias))
    assert_close(copy.deepcopy(mlp).gate(x), wide(mlp.gate(x)))
    paddle.save({"model": model.state_dict()}, str(tmp_path / "saved"))
    assert_close(paddle.load(str(tmp_path / "saved"))["model"]["0.gate.weight"], kept)

    restore_linear(mlp.gate)
    assert type(mlp.gate) is paddle.nn.Linear and not mlp.gate.weight.stop_gradient
    assert layout(model) == before
    assert_close(mlp.gate.weight, kept)


def test_a_packed_weight_holds_values_only_while_it_is_held():
    linear, x = paddle.nn.Linear(8, 8), paddle.ones([1, 8])
    linear.eval()
    weight = weakref.ref(linear.weight)
    pack_linear(linear, "bfloat16")
    assert linear.parameters()[0] is weight() and weight().numel() == 64
    assert not weight()._is_initialized()
    held = linear.state_dict()
    assert_close(linear(x), wide(paddle.matmul(x, held["weight"])))
    del held
    linear(x)
    assert not weight()._is_initialized()


def test_writing_a_packed_weight_takes_effect():
    mlp, x = Mlp(), paddle.ones([1, 8])
    pack_linear(mlp.up, "bfloat16")
    entry = mlp.up.weight
    entry.set_value(np.ones((8, 18), "float32"))
    assert mlp.up(x).tolist() == [[8] * 18] and entry.sum().item() == 8 * 18
    mlp.up.weight = paddle.full([8, 18], 2.0)
    assert mlp.up(x).tolist() == [[16] * 18]


def test_a_packed_linear_refuses_to_train_but_passes_gradients_when_frozen():
    model = paddle.nn.Sequential(*(paddle.nn.Linear(4, 4) for _ in range(3)))
    model[1].weight.stop_gradient = True
    reference, x = copy.deepcopy(model), paddle.randn([2, 4])
    pack_linear(model[1], "float32")
    for each in (model, reference):
        each(x).square().sum().backward()
    assert_close(model[0].weight.grad, wide(reference[0].weight.grad))
    assert_close(model[1].bias.grad, wide(reference[1].bias.grad))
    pack_linear(model[2], "bfloat16")
    with pytest.raises(ValueError, match="cannot be trained"):
        model(x)


def test_packing_several_changes_all_or_none():
    plain, huge = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2, paddle.nn.initializer.Constant(1e6))
    with pytest.raises(TypeError, match="it is a Doubled"):
        pack_linears([plain, Doubled(2, 2)], "int8")
    with pytest.raises(ValueError, match="float16 can hold"):
        pack_linears([plain, huge], "float16")
    assert not is_packed(plain)


def test_finds_tied_weights():
    mlp = Mlp()
    assert not tied_weights(mlp)
    mlp.up.weight = mlp.gate.weight
    assert tied_weights(mlp) == {mlp.gate.weight}


def test_a_view_follows_whatever_happens_to_its_layers():
    mlp, x, residual = Mlp(), paddle.randn([3, 8]), paddle.randn([3, 18])
    view = FusedView(mlp, "gate", "up", activation="swiglu")
    for change in (
        lambda: None,
        lambda: setattr(mlp.up, "weight", paddle.nn.Linear(8, 18).weight),
        lambda: pack_linear(mlp.gate, "int8"),
        lambda: mlp.set_state_dict(Mlp().state_dict()),
        lambda: mlp.up.register_forward_post_hook(lambda layer, inputs, output: output + 1),
        lambda: setattr(mlp, "up", Doubled(8, 18)),
    ):
        change()
        with paddle.no_grad():
            assert_close(view(x, residual), mlp.plain(x) + wide(residual))


@pytest.mark.parametrize("gated", [False, True])
def test_a_view_of_one_packed_gate_and_up(gated):
    mlp, x = Mlp(), paddle.randn([3, 8])
    y = wide(mlp.gate(x))
    pack_linear(mlp.gate, "float32", gated=gated)
    with paddle.no_grad():
        assert_close(mlp.gate(x), y)
        assert_close(FusedView(mlp, "gate", activation="swiglu")(x), swiglu(y))
