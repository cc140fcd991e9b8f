"""A packed weight is a plain value: its setters take effect, and every other use is right or raises."""

import copy
import pickle

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.nn import FusedLinear, FusedMoE
from tests.nn.oracle import assert_close, wide

N = 8
MODES = [{"weight_dtype": x} for x in ("float32", "bfloat16", "int8")] + [{"compute_dtype": "int8"}]


def twos():
    return paddle.full([N, N], 2.0)


# Each turns a weight of ones into twos.
SETTERS = {
    "a tensor": lambda layer: layer.weight.set_value(twos()),
    "an array": lambda layer: layer.weight.set_value(twos().numpy()),
    "its own values": lambda layer: layer.weight.set_value(layer.weight.unpack() * 2),
    "set_state_dict": lambda layer: paddle.nn.Sequential(layer).set_state_dict({"0.weight": twos()}),
    "a state_dict entry": lambda layer: layer.state_dict()["weight"].set_value(twos()),
    "copy_ to an entry": lambda layer: layer.state_dict()["weight"].copy_(twos(), True),
    "scale_ on an entry": lambda layer: paddle.no_grad()(layer.state_dict()["weight"].scale_)(2.0),
    "items of an entry": lambda layer: paddle.no_grad()(layer.state_dict()["weight"].__setitem__)(..., 2.0),
    "a new parameter": lambda layer: setattr(layer, "weight", linear_of(2.0).weight),
}
OTHER_USES = {
    "add_": lambda w: w.add_(twos()),
    "fill_": lambda w: w.fill_(2),
    "setitem": lambda w: w.__setitem__(slice(None), 2.0),
    "copy_": lambda w: w.copy_(twos(), True),
    "assign": lambda w: paddle.assign(twos(), w),
    "assign from NumPy": lambda w: paddle.assign(twos().numpy(), w),
    "get_tensor": lambda w: w.get_tensor(),
    "data": lambda w: setattr(w, "data", twos()),
    "detach": lambda w: w.detach(),
    "a row": lambda w: w[0],
    "field 79: T": lambda w: w.T,
    "field 79: reshape": lambda w: paddle.reshape(w, [-1]),
    "field 79: a tie": lambda w: setattr(linear_of(2.0), "weight", w),
    "field 78: copied from": lambda w: twos().copy_(w, True),
    "matmul": lambda w: paddle.matmul(twos(), w),
}


def linear_of(value):
    linear = paddle.nn.Linear(N, N, paddle.nn.initializer.Constant(value), bias_attr=False)
    linear.weight.stop_gradient = True
    return linear


class Mlp(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = linear_of(1.0), paddle.nn.Linear(N, N)
        self.eval()

    def forward(self, x):
        return self.fc2(paddle.nn.functional.relu(self.fc1(x)))


def patched(**mode):
    model = Mlp()
    assert pf.patch(model, **mode, verbose=False).replaced[""]
    return model


def in_a_model(**mode):
    return patched(**mode).fc1


def fused(**mode):
    return FusedLinear.from_linear(linear_of(1.0), **mode)


def total(layer):
    return round(layer(paddle.ones([1, N]))[0, -1].item(), 3)


each_layer = pytest.mark.parametrize("make", [in_a_model, fused])
each_mode = pytest.mark.parametrize("mode", MODES, ids=str)


@each_layer
@each_mode
@pytest.mark.parametrize("setter", SETTERS.values(), ids=SETTERS)
def test_a_setter_takes_effect(setter, make, mode):
    layer = make(**mode)
    twin = copy.deepcopy(layer)
    setter(layer)
    assert (total(layer), total(copy.deepcopy(layer)), total(twin)) == (2 * N, 2 * N, N)
    assert_close(layer.state_dict()["weight"], wide(twos()))


@each_layer
@pytest.mark.parametrize("use", OTHER_USES.values(), ids=OTHER_USES)
def test_any_other_use_raises_and_says_what_to_do(use, make):
    layer = make(weight_dtype="float32")
    with pytest.raises((AttributeError, TypeError, ValueError), match="set_value"):
        use(layer.weight)
    assert total(layer) == N


@pytest.mark.parametrize("use", [lambda w: paddle.add_n([twos(), w]), paddle.nn.initializer.Constant(2.0)])
def test_paddle_refuses_it_where_its_error_names_no_type(use):
    with pytest.raises((AssertionError, ValueError)):
        use(fused(weight_dtype="float32").weight)


@each_mode
def test_field_78_parameters_are_ordinary_tensors(mode):
    model = patched(**mode)
    assert [name for name, _ in model.named_parameters()] == ["fc2.bias"]
    assert list(model.state_dict()) == list(Mlp().state_dict())
    np.testing.assert_allclose(np.asarray(model.fc1.weight), np.ones([N, N]), 1e-6)


@each_mode
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("make", [patched, fused])
def test_field_80_a_static_graph_follows_set_state_dict(make, mode, full_graph):
    model, x = paddle.nn.Sequential(make(**mode)), paddle.ones([1, N])
    model.eval()
    static = paddle.jit.to_static(copy.deepcopy(model), full_graph=full_graph)
    for _ in range(2):
        np.testing.assert_allclose(static(x).numpy(), model(x).numpy(), atol=0.5)
        for each in (static, model):
            each.set_state_dict({key: 3 * value for key, value in each.state_dict().items()})


@each_mode
@pytest.mark.parametrize("make", [patched, fused])
@pytest.mark.skipif("__reduce_ex__" not in vars(paddle.Tensor), reason="this Paddle pickles no tensor")
def test_field_81_pickling(make, mode):
    model, x = make(**mode), paddle.randn([3, N])
    other = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(other(x).numpy(), model(x).numpy())
    assert list(other.state_dict()) == list(model.state_dict())


def test_field_84_a_view_is_shared_or_refused():
    embedding = paddle.nn.Embedding(4, N)
    for weight in (embedding.weight.T, embedding.weight * 2):
        with pytest.raises(ValueError, match="could not train"):
            FusedLinear(weight)
    with pytest.raises(ValueError, match="could not train"):
        FusedMoE(embedding.weight.T, paddle.ones([4, N, 4]), paddle.ones([4, 2, N]), 1)
    head = FusedLinear(embedding.weight.detach()[1:].T)
    embedding.weight.set_value(paddle.arange(4.0)[:, None].expand([4, N]))
    assert head(paddle.ones([1, N])).tolist() == [[N, 2 * N, 3 * N]]


def test_a_parameter_from_before_packing_is_readable_and_never_written_unseen():
    model = Mlp()
    old, snapshot = model.fc1.weight, model.state_dict()
    pf.patch(model, "bfloat16", verbose=False)
    model.fc1.weight.set_value(twos())
    model.set_state_dict(snapshot)
    assert total(model.fc1) == N
    old.set_value(twos())
    assert total(model.fc1) == old.sum(0)[0].item() == 2 * N


WRITES = {
    "scale_": lambda w, values: w.scale_(2.0),
    "assign": lambda w, values: paddle.assign(values, w),
    "copy_": lambda w, values: w.copy_(paddle.to_tensor(values), True),
    "get_tensor": lambda w, values: w.get_tensor().set(values, paddle.CPUPlace()),
    "data": lambda w, values: setattr(w, "data", paddle.to_tensor(values)),
    "detach": lambda w, values: w.detach().set_value(values),
    "an initialiser": lambda w, values: paddle.nn.initializer.Assign(values)(w),
}


@pytest.mark.parametrize("write", WRITES)
def test_any_other_write_to_a_parameter_from_before_packing_raises(write):
    model = Mlp()
    old, values = model.fc1.weight, model.fc1.weight.numpy()
    pf.patch(model, "int8", verbose=False)
    total(model.fc1)
    values[5, 3] += 1e-3
    with paddle.no_grad():
        WRITES[write](old, values)
    with pytest.raises(RuntimeError, match="set_value"):
        total(model.fc1)


def test_an_optimiser_from_before_packing_raises_until_unpatch():
    model = Mlp()
    weight, optimiser = model.fc2.weight, paddle.optimizer.SGD(1.0, parameters=model.parameters())
    pf.patch(model, "bfloat16", verbose=False)
    model(paddle.ones([1, N])).sum().backward()
    with pytest.raises(ValueError, match="cannot be trained"):
        optimiser.step()
    pf.unpatch(model)
    before = wide(weight)
    model(paddle.ones([1, N])).sum().backward()
    optimiser.step()
    assert model.fc2.weight is weight
    assert_close(weight, before - N)


@pytest.mark.parametrize("reach", [lambda x: x.fc2.weight, lambda x: x.state_dict()["fc2.weight"]])
def test_training_is_refused_until_the_weight_is_frozen(reach):
    model = patched(weight_dtype="int8")
    model.train()
    with pytest.raises(ValueError, match="cannot be trained"):
        model(twos())
    reach(model).stop_gradient = True
    model(twos()).sum().backward()
    assert model.fc2.bias.grad.tolist() == [N] * N


def test_reading_and_loading_it_back_changes_no_bit():
    layer, x = FusedLinear(paddle.randn([70, 40]), weight_dtype="bfloat16"), paddle.randn([2, 70])
    before = layer(x).numpy()
    layer.set_state_dict(copy.deepcopy(layer.state_dict()))
    np.testing.assert_array_equal(layer(x).numpy(), before)


@pytest.mark.parametrize("value", [paddle.ones([N, N + 1]), paddle.full([N, N], 1e6)])
def test_a_bad_value_changes_nothing(value):
    layer = fused(weight_dtype="float16")
    with pytest.raises(ValueError, match="value "):
        layer.weight.set_value(value)
    assert total(layer) == N
