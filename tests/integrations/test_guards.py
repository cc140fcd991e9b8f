"""After any change to what its code reads, a patched layer gives what the stock one does."""

import copy
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations import blocks
from tests.integrations.handwritten.layers import WIDTH, Attention, normal, rows
from tests.integrations.test_verification import TABLES, plain
from tests.integrations.tiny import assert_close, patched

GAIN, GAINS = 1.0, {"out": [1.0]}


class Frozen(NamedTuple):
    gain: float = 1.0


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Ordinary:
    gain = 1.0


class Dotted(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def scaled(x, gain=1.0):
    return x * gain


def closure():
    gain = 1.0

    def change(value):
        nonlocal gain
        gain = value

    return lambda x: x * gain, change


class Mlp(nn.Layer):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.act = nn.Linear(8, 12), nn.Linear(12, 8), nn.Silu()
        self.steer, self.after, self.dropout = None, nn.LayerList([nn.Identity()]), nn.Dropout(0.0)
        self.configs = [Frozen(), Slotted(), Dotted(gain=1.0), SimpleNamespace(gain=1.0), Ordinary()]
        self.options, (self.scale, self.change_scale) = {}, closure()
        blocks.randomise(self, 0)

    @property
    def bonus(self):
        return getattr(self, "extra", 1.0) * getattr(self.configs[2], "extra", 1.0)

    def forward(self, x):
        y = self.dropout(self.fc2(self.act(self.fc1(x))))
        if self.steer is not None:
            y = self.steer(y) if isinstance(self.steer, nn.Layer) else y + self.steer
        for layer in self.after:
            y = layer(y)
        for config in self.configs:
            y = y * config.gain
        y = y * self.gain * self.bonus * GAIN * GAINS["out"][0] * self.options.get("gain", 1.0)
        return self.scale(scaled(y))


HERE = sys.modules[__name__]
CHANGES = {
    "None becomes a tensor": lambda x, _: setattr(x, "steer", paddle.ones([8])),
    "None becomes a layer": lambda x, _: setattr(x, "steer", nn.Tanh()),
    "a LayerList grows": lambda x, _: x.after.append(nn.Tanh()),
    "a sublayer": lambda x, _: setattr(x, "act", nn.Tanh()),
    "a sublayer's forward": lambda x, _: setattr(x.act, "forward", paddle.tanh),
    "a sublayer's class": lambda x, _: object.__setattr__(x.act, "__class__", nn.Tanh),
    "a hook": lambda x, _: x.act.register_forward_post_hook(lambda layer, inputs, y: y * 2),
    "a dropout rate": lambda x, _: setattr(x.dropout, "p", 1.0),
    "a dict gains a key": lambda x, _: x.options.update(gain=2.0),
    "a list grows": lambda x, _: x.configs.append(Frozen(2.0)),
    "a NamedTuple": lambda x, _: x.configs.__setitem__(0, Frozen(2.0)),
    "a slot": lambda x, _: setattr(x.configs[1], "gain", 2.0),
    "a dict-like config": lambda x, _: x.configs[2].update(gain=2.0),
    "a key that it lacked": lambda x, _: x.configs[2].update(extra=2.0),
    "a namespace": lambda x, _: setattr(x.configs[3], "gain", 2.0),
    "a config's dict": lambda x, _: setattr(x.configs[4], "__dict__", {"gain": 2.0}),
    "an attribute that it lacked": lambda x, _: setattr(x, "extra", 2.0),
    "an instance hides its class": lambda x, _: setattr(x, "gain", 2.0),
    "a closure": lambda x, _: x.change_scale(2.0),
    "a class attribute": lambda _, patch: patch.setattr(Mlp, "gain", 2.0),
    "a property": lambda _, patch: patch.setattr(Mlp, "bonus", property(lambda _: 2.0)),
    "the class's forward": lambda _, patch: patch.setattr(Mlp, "forward", lambda self, x: x * 2),
    "a global": lambda _, patch: patch.setattr(HERE, "GAIN", 2.0),
    "a global's entry": lambda _, patch: patch.setitem(GAINS, "out", [2.0]),
    "a function": lambda _, patch: patch.setattr(HERE, "scaled", lambda x: x * 2),
    "a function's default": lambda _, patch: patch.setattr(scaled, "__defaults__", (2.0,)),
    "Paddle's function": lambda _, patch: patch.setattr(F, "silu", lambda x, *_, **__: x.tanh()),
    "an operator": lambda _, patch: patch.setattr(paddle.Tensor, "__mul__", lambda x, y: x + y),
    "Paddle's layer": lambda _, patch: patch.setattr(nn.Silu, "forward", lambda self, x: x.tanh()),
    "Paddle's Linear": lambda _, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight),
}


@paddle.no_grad()
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_field_98_a_change_after_patching_is_obeyed(change, monkeypatch, cpu_only):
    stock, mlp, x = Mlp(), Mlp(), paddle.randn([2, 8])
    assert "inside the first linear" in pf.patch(mlp).replaced[""]
    before = mlp(x).numpy()
    change(stock, monkeypatch), change(mlp, monkeypatch)
    found, expected = mlp(x).numpy(), stock(x).numpy()
    assert abs(expected - before).max() > 0.01
    assert abs(found - expected).max() < 1e-5


@paddle.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x.self_attn, "reach", 2),
        lambda x: setattr(x.self_attn, "scaling", 2.0),
        lambda x: setattr(x.config, "sliding_window", 2),
        lambda x: setattr(x.input_layernorm, "variance_epsilon", 0.5),
        lambda x: setattr(x.mlp, "act_fn", nn.Tanh()),
        lambda x: x.mlp.register_forward_post_hook(lambda layer, inputs, y: y * 2),
    ],
)
@pytest.mark.slow
def test_a_block_obeys_a_change_to_one_of_its_parts(change):
    stock, block, x = plain(), patched(plain()), paddle.randn([1, 3, 32])
    for each in (stock, block):
        blocks.randomise(each, 0)
        change(each)
    assert_close(block(x, TABLES)[0].numpy(), stock(x, TABLES)[0].numpy())


@paddle.no_grad()
def test_each_of_several_layers_that_are_alike_has_guards_of_its_own():
    mlps, stock, x = patched(nn.LayerList([Mlp(), Mlp(), Mlp()])), Mlp(), paddle.randn([2, 8])
    for mlp in mlps:
        mlp.configs[1].gain = 2.0
        assert_close(mlp(x).numpy(), 2 * stock(x).numpy())


@paddle.no_grad()
@pytest.mark.slow
def test_a_copy_is_fused_and_guarded_by_itself(native):
    block, x = patched(plain()), paddle.randn([1, 3, 32])
    twin, expected = copy.deepcopy(block), block(x, TABLES)[0].numpy()
    block.self_attn.scaling = 2.0
    with pf.record_backends() as served:
        assert_close(twin(x, TABLES)[0].numpy(), expected)
    assert served["normed_linear", "cpu"] == 2
    twin.self_attn.scaling = 2.0
    assert_close(twin(x, TABLES)[0].numpy(), block(x, TABLES)[0].numpy())


def test_a_base_class_that_is_added_after_patching():
    class Doubling:
        doubles = True

    class Optional(nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = nn.Linear(8, 12), nn.Linear(12, 8)

        def forward(self, x):
            y = self.fc2(F.silu(self.fc1(x)))
            return 2 * y if getattr(self, "doubles", False) else y

    layer, x = Optional(), paddle.randn([2, 8])
    assert "" in pf.patch(layer, verbose=False).replaced
    before = layer(x).numpy()
    Optional.__bases__ += (Doubling,)
    assert_close(layer(x).numpy(), 2 * before)


class Base(nn.Layer):
    def __init__(self, config=None):
        super().__init__()
        self.fc1, self.fc2, self.config = nn.Linear(8, 12), nn.Linear(12, 8), config

    def forward(self, x):
        return self.fc2(F.silu(self.fc1(x)))


def test_a_method_that_super_finds_only_after_patching():
    class Middle(Base):
        pass

    class Leaf(Middle):
        def forward(self, x):
            return super().forward(x)

    layer, x = Leaf(), paddle.randn([2, 8])
    assert "" in pf.patch(layer, verbose=False).replaced
    layer(x)
    Middle.forward = lambda self, x: x
    assert layer(x) is x


class Bypassed(Base):
    def forward(self, x):
        return x if getattr(self.config, "bypass", False) else super().forward(x)


@pytest.mark.integration
@pytest.mark.parametrize("holder", [type, lambda config: config], ids=["class", "instance"])
def test_an_alias_that_a_config_gains(holder):
    from paddleformers.transformers import LlamaConfig

    config = type("Config", (LlamaConfig,), {})(skip=True)
    holder(config).attribute_map = aliases = {}
    layer, x = Bypassed(config), paddle.randn([2, 8])
    assert "" in pf.patch(layer, verbose=False).replaced
    layer(x)
    aliases["bypass"] = "skip"
    assert layer(x) is x


class Sliced(nn.Layer):
    def __init__(self, gate=slice(0, 12), up=slice(12, 24), root=np.sqrt, limits=paddle.float32):
        super().__init__()
        self.up_gate_proj, self.down_proj = nn.Linear(8, 24), nn.Linear(12, 8)
        self.gate, self.up, self.root, self.limits = gate, up, root, paddle.finfo(limits)

    def forward(self, x):
        both = self.up_gate_proj(x)
        y = self.down_proj(F.silu(both[..., self.gate]) * both[..., self.up])
        return y if self.root(4) == 2 and self.limits.bits == 32 else -y


@pytest.mark.parametrize(
    "trait",
    [{"gate": slice(0, None, 2), "up": slice(1, None, 2)}, {"root": np.cbrt}, {"limits": paddle.float16}],
    ids=["slice", "ufunc", "finfo"],
)
def test_siblings_that_differ_inside_a_native_object_are_verified_apart(trait):
    layers, x = nn.LayerList([Sliced(), Sliced(**trait), Sliced()]), paddle.randn([2, 8])
    expected = layers[1](x).numpy()
    assert {"0", "2"} <= pf.patch(layers, verbose=False).replaced.keys()
    assert_close(layers[1](x).numpy(), expected)


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_bias_that_is_added_after_a_call_and_is_no_parameter(is_buffer):
    class NegatedFirst(Attention):
        def forward(self, x):
            projected = self.q_proj(x.neg()) * -(self.head_dim**-0.5), self.k_proj(x), self.v_proj(x)
            q, k, v = (y.reshape([0, 0, 4, 8]).transpose([0, 2, 1, 3]) for y in projected)
            out = F.softmax(q @ k.transpose([0, 1, 3, 2])) @ v
            return self.o_proj(out.transpose([0, 2, 1, 3]).flatten(2))

    layer, bias = NegatedFirst(), 3 * normal(WIDTH)
    layer.q_proj = nn.Linear(WIDTH, WIDTH, bias_attr=False)
    assert "" in pf.patch(layer, verbose=False).replaced
    layer(rows())
    del layer.q_proj.bias
    layer.q_proj.register_buffer("bias", bias) if is_buffer else setattr(layer.q_proj, "bias", bias)
    found = layer(rows()).numpy()
    pf.unpatch(layer)
    assert_close(found, layer(rows()).numpy())
