"""Hand-written MLPs, and projections that are not what a Linear's constructor makes."""

import copy

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    WIDTH,
    Attention,
    Block,
    Mlp,
    assert_same_call,
    normal,
    rows,
    same_when_patched,
)
from tests.integrations.tiny import assert_close


@same_when_patched
def test_the_forward_reads_an_attribute_of_a_projection():
    class Scaled(Mlp):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x))) * getattr(self.fc2, "multiplier", 1.0)

    layer = Scaled()
    layer.fc2.multiplier = 0.25
    return layer, lambda model: model(rows())


@same_when_patched
def test_the_forward_asks_for_the_class_of_a_projection():
    class Halving(nn.Linear):
        pass

    class ByClass(Mlp):
        def forward(self, x):
            hidden = self.act(self.fc1(x))
            return self.fc2(hidden * 0.5 if isinstance(self.fc2, Halving) else hidden)

    layer = ByClass()
    layer.fc2 = Halving(48, WIDTH)
    return layer, lambda model: model(rows())


@same_when_patched
def test_two_activations_share_a_decorator():
    return nn.Sequential(Mlp(F.log_sigmoid), Mlp(F.silu), Mlp(F.log_sigmoid)), lambda model: model(rows())


@same_when_patched
def test_a_layout_is_harmless_for_two_rows_only():
    class Shuffling(Mlp):
        def forward(self, x):
            y = self.fc2(self.act(self.fc1(x)))
            for _ in range(2):
                y = y.reshape([x.shape[0], 2, -1]).transpose([1, 0, 2]).reshape(x.shape)
            return y

    return Shuffling(), lambda model: model(normal(3, 5, WIDTH))


@same_when_patched
def test_random_projections_are_called_in_another_order():
    class Dropping(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.3))

    class UpFirst(nn.Layer):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = Dropping(WIDTH, 48), Dropping(WIDTH, 48), nn.Linear(48, WIDTH)

        def forward(self, x):
            return self.down(self.up(x) * F.silu(self.gate(x)))

    return UpFirst(), lambda model: model(rows())


@same_when_patched
def test_a_bias_is_a_plain_tensor():
    def run(model):
        del model.fc1.bias
        model.fc1.bias = normal(48)
        return model(rows())

    return Mlp(), run


@same_when_patched
def test_a_bias_broadcasts():
    def run(model):
        model.fc2.bias = model.create_parameter([1])
        return model(rows())

    layer = Mlp()
    layer.fc1.bias = layer.create_parameter([1, 48])
    return layer, run


@same_when_patched
def test_a_subclass_of_linear_drops_heads_after_patching():
    class Elastic(nn.Linear):
        inputs = outputs = WIDTH

        def forward(self, x):
            return F.linear(x, self.weight[: self.inputs, : self.outputs], self.bias[: self.outputs])

    class AnyHeads(Attention):
        def heads(self, x):
            projections = self.q_proj, self.k_proj, self.v_proj
            return [p(x).reshape([0, 0, -1, HEAD_DIM]).transpose([0, 2, 1, 3]) for p in projections]

    def run(model):
        layer = model[1]
        layer.q_proj.outputs = layer.k_proj.outputs = layer.v_proj.outputs = layer.o_proj.inputs = 16
        return model(rows())[0]

    layer = AnyHeads()
    layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj = (Elastic(WIDTH, WIDTH) for _ in range(4))
    return nn.Sequential(Mlp(), layer), run


@same_when_patched
def test_a_linear_gets_a_weight_for_each_row():
    def run(model):
        model.fc1.weight = model.create_parameter([2, WIDTH, 48])
        return model(rows())

    return Mlp(), run


@same_when_patched
def test_weights_are_initialised_after_patching():
    def run(model):
        for weight in model.parameters():
            weight.initialize()
        return model(rows())

    with paddle.LazyGuard():
        return Mlp(), run


@pytest.mark.parametrize("cls", [nn.Linear, nn.Layer])
def test_a_replaced_call_of_linear_is_not_skipped(cls, monkeypatch):
    stock = Mlp()
    layer = copy.deepcopy(stock)
    assert pf.patch(layer, verbose=False)
    monkeypatch.setattr(cls, "__call__", lambda self, x: 2 * self.forward(x), raising=False)
    assert_close(layer(rows()).numpy(), stock(rows()).numpy())


@same_when_patched
def test_a_bias_that_is_added_between_two_factors():
    class Rescaled(Mlp):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x)) / 8) * 8

    def run(model):
        model(rows())
        model.fc2.bias = model.create_parameter([WIDTH])
        return model(rows())

    layer = Rescaled()
    layer.fc2.bias = None
    return layer, run


def test_a_forward_that_looks_for_exactly_linear():
    class ByType(Mlp):
        def forward(self, x):
            for layer in (self.fc1, self.fc2):
                x = F.tanh(layer(x)) if type(layer) is nn.Linear else layer(x)
            return x

    assert_same_call(layer := ByType(), rows())
    pf.patch(layer, verbose=False)
    with pf.record_backends() as served, paddle.no_grad():
        layer(rows())
    assert [(name, count) for (name, _), count in served.items()] == [("linear", 2)]


@same_when_patched
def test_a_linear_that_gets_another_class_or_borrows_a_forward():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def run(model):
        model[0].fc1.__class__ = Doubling
        model[1].fc2.forward = model[0].fc2.forward
        return model(rows())

    return nn.Sequential(Mlp(), Mlp()), run


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_pruned_mlp_still_adds_its_bias(with_gradient):
    layer = Mlp()
    layer.fc1, layer.fc2 = nn.Linear(WIDTH, 0), nn.Linear(0, WIDTH)
    layer.fc2.bias.set_value(normal(WIDTH))
    assert pf.patch(layer, verbose=False)
    with paddle.set_grad_enabled(with_gradient):
        y = layer(rows())
    assert_close(y.numpy(), normal(WIDTH).expand([2, 5, WIDTH]).numpy())
    if with_gradient:
        y.sum().backward()
        assert layer.fc2.bias.grad.tolist() == [10.0] * WIDTH


@same_when_patched
def test_an_mlp_with_linear_in_its_name_is_no_projection():
    class NonLinear(Mlp):
        def __init__(self, outputs):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, outputs)

    layer = Attention()
    layer.q_proj, layer.k_proj, layer.v_proj = (NonLinear(WIDTH) for _ in range(3))
    layer.o_proj = NonLinear(2 * WIDTH)
    return layer, lambda model: model(rows())[0]


@same_when_patched
def test_only_one_layer_of_a_class_has_an_index():
    class Residual(Mlp):
        def forward(self, x):
            return super().forward(x) if hasattr(self, "layer_idx") else x + super().forward(x)

    layers = nn.LayerList([Residual(), Residual()])
    layers[1].layer_idx = 1

    def run(model):
        first = model[0](rows())
        del model[1].layer_idx
        return first + model[1](rows())

    return layers, run


@pytest.mark.parametrize(("part", "name", "inputs"), [("attn", "o_proj", WIDTH), ("mlp", "fc2", 48)])
@paddle.no_grad()
def test_a_branch_broadcasts_into_the_residual(part, name, inputs):
    block = Block()
    setattr(getattr(block, part), name, nn.Linear(inputs, 1))
    expected = block(rows(), use_cache=False)[0].numpy()
    assert part in pf.patch(block, verbose=False).replaced
    assert_close(block(rows(), use_cache=False)[0].numpy(), expected)
