"""A patched layer as an object: copied, inspected by tools, or with a parameter hidden by an attribute."""

import copy
import inspect
from functools import partial
from types import MethodType

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import WIDTH, Block, Mlp, normal, rows
from tests.integrations.tiny import assert_close

OVERRIDES = {}


@pytest.mark.parametrize("weight_dtype", [None, "float32"])
def test_a_shallow_copy_runs_itself(weight_dtype):
    layer = Mlp()
    layer.eval()
    silu, relu = layer(rows()), layer.fc2(F.relu(layer.fc1(rows())))
    assert pf.patch(layer, weight_dtype, verbose=False)
    other = copy.copy(layer)
    other.act = F.relu
    assert_close(other(rows()).numpy(), relu.numpy())
    assert_close(layer(rows()).numpy(), silu.numpy())


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_layer_that_took_a_patched_ones_attributes_runs_itself(is_hooked):
    class Doubled(Mlp):
        def __init__(self, layer):
            vars(self).update(vars(layer))

        def forward(self, x):
            return 2 * super().forward(x)

    layer = Mlp()
    expected = 2 * layer(rows()).numpy()
    assert pf.patch(layer, verbose=False)
    other = Doubled(layer)
    if is_hooked:
        other.register_forward_pre_hook(lambda *_: None)
    assert_close(other(rows()).numpy(), expected)
    pf.unpatch(other)
    assert_close(other.forward(rows()).numpy(), expected)


@pytest.mark.parametrize("patched_again", [False, True])
@pytest.mark.parametrize("name", ["mlp", "norm1"])
@paddle.no_grad()
def test_a_forward_that_is_borrowed_from_a_patched_layer(name, patched_again):
    def answer(patch):
        paddle.seed(0)
        blocks = nn.LayerList([Block(), Block()])
        blocks[1].norm1.weight.set_value(normal(WIDTH))
        if patch:
            assert "0" in pf.patch(blocks, verbose=False).replaced
        getattr(blocks[0], name).forward = getattr(blocks[1], name).forward
        if patch and patched_again:
            pf.patch(blocks, verbose=False)
        return blocks[0](rows(), use_cache=False)[0].numpy()

    assert_close(answer(patch=True), answer(patch=False))


def test_probes_do_not_reach_a_hook_through_a_list():
    class Listing(Mlp):
        def __init__(self):
            super().__init__()
            self.steps = [self.fc1, F.silu, self.fc2]

        def forward(self, x):
            for step in self.steps:
                x = step(x)
            return x

    layer, fired = Listing(), []
    layer.fc1.register_forward_pre_hook(lambda *_: fired.append(1))
    assert "hooked layer" in pf.patch(layer, verbose=False).left[""]
    assert not fired


def test_tools_that_read_a_patched_forwards_arguments():
    stock, ours = Mlp(), Mlp()
    ours.set_state_dict(stock.state_dict())
    assert "" in pf.patch(ours, verbose=False).replaced
    for read in (inspect.signature, inspect.getfullargspec, lambda x: x.__code__):
        assert read(ours.forward) == read(stock.forward)
    results = []
    for model in map(paddle.Model, (ours, stock)):  # it takes as many inputs as the forward has arguments
        model.prepare()
        results.append(model.predict(paddle.io.TensorDataset([rows()]), verbose=0, stack_outputs=True)[0])
    assert_close(*results)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("where", ["instance", "subclass", "class"])
@pytest.mark.parametrize("name", ["weight", "bias", "no bias"])
@pytest.mark.parametrize("path", ["mlp.fc1", "norm2"])
def test_an_attribute_that_hides_a_parameter(path, name, where, before, monkeypatch):
    model = Block()
    layer, attribute = dict(model.named_sublayers())[path], name.split()[-1]
    value = None if name == "no bias" else normal(*getattr(layer, name).shape)
    hiding = property(lambda self: value if self is layer else self._parameters[attribute])
    if not before:
        assert {"norm2", "mlp"} <= pf.patch(model, verbose=False).replaced.keys()
        model(rows())
    if where == "instance":
        vars(layer)[attribute] = value
    elif where == "subclass":
        layer.__class__ = type("Parametrised", (type(layer),), {attribute: hiding})
    else:
        monkeypatch.setattr(nn.LayerNorm if path == "norm2" else nn.Linear, attribute, hiding, raising=False)
    if before:
        pf.patch(model, verbose=False)
    norm, first, second = model.norm2, model.mlp.fc1, model.mlp.fc2
    hidden = F.linear(F.layer_norm(rows(), WIDTH, norm.weight, norm.bias), first.weight, first.bias)
    expected = F.linear(F.silu(hidden), second.weight, second.bias)
    assert_close(model.mlp(norm(rows())).numpy(), expected.numpy())


class Redirecting(Mlp):
    def __getattr__(self, name):
        return OVERRIDES.get(name) or super().__getattr__(name)


class Overridable:
    def __set__(self, owner, value):
        vars(owner)["act"] = value

    def __get__(self, owner, cls):
        return self if owner is None else OVERRIDES.get("act", vars(owner)["act"])


class Described(Mlp):
    act = Overridable()


@pytest.mark.parametrize(("cls", "reason"), [(Redirecting, "__getattr__"), (Described, "Overridable")])
def test_an_attribute_that_code_looks_up_is_not_plain(cls, reason):
    assert reason in pf.patch(cls(), verbose=False).left[""]


@paddle.no_grad()
def test_a_part_still_builds_itself_at_its_first_call():
    class Lazy(nn.LayerNorm):
        def _build_once(self, x):
            self.weight.set_value(x[0, 0])

    block = Block()
    block.norm1 = Lazy(WIDTH)
    assert "norm1" in pf.patch(block, verbose=False).replaced
    block(rows(), use_cache=False)
    assert_close(block.norm1.weight.numpy(), rows()[0, 0].numpy())


@pytest.mark.parametrize("action", [partial(pf.patch, verbose=False), pf.unpatch], ids=["patch", "unpatch"])
@pytest.mark.parametrize("name", ["", "fc1"])
def test_a_wrapper_keeps_the_forward_that_it_saved(name, action):
    pf.patch(model := Mlp(), verbose=False)
    layer = getattr(model, name, model)
    layer._old_forward = layer.forward
    layer.forward = MethodType(lambda self, x: self._old_forward(x) * 2, layer)
    assert layer._old_forward.__qualname__ == type(layer).forward.__qualname__
    expected = model(rows()).numpy()
    action(model)
    assert_close(model(rows()).numpy(), expected)


@pytest.mark.parametrize("change", ["method", "class"])
@pytest.mark.parametrize("name", ["", "fc1"])
def test_a_saved_forward_is_refused_once_its_class_has_changed(name, change, monkeypatch):
    pf.patch(model := Mlp(), verbose=False)
    layer = getattr(model, name, model)
    saved, before, cls = layer.forward, layer(rows()), type(layer)
    borrower = nn.Layer()
    borrower.forward = saved

    def doubled(self, x, stock=cls.forward):
        return 2 * stock(self, x)

    if change == "method":
        monkeypatch.setattr(cls, "forward", doubled)
    else:
        object.__setattr__(layer, "__class__", type("Doubled", (cls,), {"forward": doubled}))
    for result in (layer(rows()), layer.forward(rows()), copy.deepcopy(layer)(rows())):
        assert_close(result.numpy(), 2 * before.numpy())
    for stale in (saved, borrower):
        with pytest.raises(RuntimeError, match="the old code or the new"):
            stale(rows())


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_runs_a_forward_that_changed_after_patching(full_graph, monkeypatch):
    def doubled(self, x):
        return x * 2

    pf.patch(model := nn.Sequential(Mlp()), verbose=False)
    monkeypatch.setattr(Mlp, "forward", doubled)
    for layer in (model, model[0]):
        compiled = paddle.jit.to_static(layer, full_graph=full_graph)
        assert_close(compiled(rows()).numpy(), 2 * rows().numpy())


def test_a_compiled_layer_keeps_the_forward_that_it_was_compiled_with(monkeypatch):
    pf.patch(layer := Mlp(), verbose=False)
    expected = layer(rows()).numpy()
    compiled = paddle.jit.to_static(layer, full_graph=False)
    monkeypatch.setattr(Mlp, "forward", lambda self, x: x * 2)
    assert_close(compiled(rows()).numpy(), expected)


class WrapsOnce(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mlp = Mlp()

    def forward(self, x):
        if "forward" not in vars(self.mlp.fc1):
            self.mlp.fc1.forward = partial(lambda inner, x: 2 * inner(x), self.mlp.fc1.forward)
        return self.mlp(x)


class Rebinds(WrapsOnce):
    def forward(self, x):
        return self.mlp.forward.__func__(self.mlp, x)


@pytest.mark.parametrize("cls", [WrapsOnce, Rebinds])
def test_the_sublayers_of_a_layer_that_inspects_forwards_are_left(cls):
    model = nn.Sequential(cls(), Mlp())
    expected = copy.deepcopy(model)(rows())
    report = pf.patch(model, verbose=False)
    assert "inspects" in report.left["0"] and list(report.replaced) == ["1", "1.fc1", "1.fc2"]
    assert_close(model(rows()).numpy(), expected.numpy())
