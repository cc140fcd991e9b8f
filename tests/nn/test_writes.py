"""Every way of writing to a packed weight, or to the source of a narrow copy, takes effect or raises."""

import copy

import numpy as np
import paddle
import pytest

from paddle_fusion.nn import FusedLinear, watched
from paddle_fusion.nn.model_linears import pack_linear, restore_linear

N = 8


def twos():
    return paddle.full([N, N], 2.0)


def step(weight):
    weight.stop_gradient = False
    (-weight).sum().backward()
    paddle.optimizer.SGD(1.0, parameters=[weight]).step()
    weight.stop_gradient = True


def by_rows(weight):
    for row in range(N):
        weight[row].add_(paddle.ones([N]))


# Each turns a weight of ones into twos.
WRITES = {
    "add_": lambda w: w.add_(paddle.ones([N, N])),
    "fill_": lambda w: w.fill_(2),
    "setitem": lambda w: w.__setitem__(slice(None), 2.0),
    "set_value": lambda w: w.set_value(twos()),
    "set_value of itself": lambda w: w.set_value(w * 2),
    "copy_": lambda w: w.copy_(twos(), True),
    "assign": lambda w: paddle.assign(twos(), w),
    "assign from NumPy": lambda w: paddle.assign(twos().numpy(), w),
    "get_tensor": lambda w: w.get_tensor().set(twos().numpy(), paddle.CPUPlace()),
    "data": lambda w: setattr(w, "data", twos()),
    "through data": lambda w: w.data.scale_(2.0),
    "through detach": lambda w: w.detach().set_value(twos()),
    "through rows": by_rows,
    "initializer": lambda w: paddle.nn.initializer.Constant(2.0)(w),
    "optimiser": step,
}


def ones():
    linear = paddle.nn.Linear(N, N, paddle.nn.initializer.Constant(1.0), bias_attr=False)
    linear.weight.stop_gradient = True
    return linear


def packed_in_place(weight_dtype):
    linear = ones()
    pack_linear(linear, weight_dtype)
    return linear


def fused(weight_dtype):
    return FusedLinear.from_linear(ones(), weight_dtype=weight_dtype)


def total(layer):
    return pytest.approx(layer(paddle.ones([1, N]))[0, -1].item(), rel=1e-6)


@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("make", [packed_in_place, fused])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_takes_effect(write, make, weight_dtype):
    for reach in (lambda x: x.weight, lambda x: x.state_dict()["weight"]):
        layer = make(weight_dtype)
        write(reach(layer))
        assert total(layer) == 2 * N

    layer = make(weight_dtype)
    held = layer.weight
    assert total(layer) == N
    write(held)
    assert total(layer) == total(copy.deepcopy(layer)).expected == 2 * N


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_through_parameters_outlives_unpacking(write):
    layer = packed_in_place("bfloat16")
    write(layer.parameters()[0])
    assert total(copy.deepcopy(layer)) == 2 * N
    restore_linear(layer)
    assert total(layer) == 2 * N


def test_a_view_keeps_its_weight_open():
    layer = packed_in_place("bfloat16")
    view = layer.weight.detach()
    assert total(layer) == N
    view.scale_(2.0)
    assert total(layer) == 2 * N


def test_one_element_of_a_large_weight():
    layer = FusedLinear(paddle.zeros([300, 300]), weight_dtype="bfloat16")
    held = layer.weight
    for value, write in enumerate((lambda x: held.copy_(x, True), lambda x: paddle.assign(x, held)), 1):
        values = paddle.zeros([300, 300])
        values[7, 11] = value
        write(values)
        assert layer(paddle.ones([1, 300])).sum().item() == value


def test_reading_changes_no_bit():
    layer = FusedLinear(paddle.randn([70, 40]).astype("bfloat16"), weight_dtype="int8")
    x = paddle.randn([2, 70])
    before = layer(x).numpy()
    layer.weight.numpy()
    np.testing.assert_array_equal(layer(x).numpy(), before)


def test_a_step_that_would_skip_a_packed_weight_raises():
    layer = paddle.nn.Linear(N, N)
    optimiser = paddle.optimizer.SGD(1.0, parameters=layer.parameters())
    pack_linear(layer, "bfloat16")
    layer.eval()
    layer(paddle.ones([1, N])).sum().backward()
    with pytest.raises(ValueError, match="stop_gradient=True"):
        optimiser.step()
    layer.weight.stop_gradient = True
    optimiser.step()
    assert layer.bias.tolist() == [-1] * N


def test_a_weight_that_is_held_but_not_written_is_not_read_again(monkeypatch):
    linear = packed_in_place("bfloat16")
    held = linear.weight
    linear(twos())
    for method in ("store", "unpacked"):
        monkeypatch.setattr(watched.PackedCopy, method, lambda *_: pytest.fail("the copy was checked anew"))
    for _ in range(4):
        assert linear(twos())[0].tolist() == [2 * N] * N
        held.clear_gradient()
    assert held._is_initialized()
