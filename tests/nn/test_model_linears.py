import copy
import weakref

import numpy as np
import paddle
import pytest

from paddle_fusion.nn.model_linears import pack_linears, project
from paddle_fusion.nn.packed import frozen_weights, thaw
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


def pack_linear(linear, weight_dtype):
    pack_linears([linear], weight_dtype)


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

    thaw([mlp.gate])
    assert not mlp.gate.weight.stop_gradient
    assert layout(model) == before
    assert_close(mlp.gate.weight, kept)


def test_packing_lets_the_parameter_go():
    linear = paddle.nn.Linear(8, 8)
    weight = weakref.ref(linear.weight)
    pack_linear(linear, "bfloat16")
    assert weight() is None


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
    assert not frozen_weights(plain)


def test_a_merged_call_follows_whatever_happens_to_its_layers():
    mlp, x, residual = Mlp(), paddle.randn([3, 8]), paddle.randn([3, 18])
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
            assert_close(
                project([mlp.gate, mlp.up], x, residual, activation="swiglu"), mlp.plain(x) + wide(residual)
            )


def test_gate_and_up_that_were_packed_as_one():
    mlp, x = Mlp(), paddle.randn([3, 8])
    y = wide(mlp.gate(x))
    pack_linear(mlp.gate, "float32")
    with paddle.no_grad():
        assert_close(project([mlp.gate], x, activation="swiglu"), swiglu(y))
