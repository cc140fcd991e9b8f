"""Hand-written layers whose settings, modes or hooks are unusual, or change after patching."""

import threading
from collections import OrderedDict

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    HEAD_DIM,
    HEADS,
    WIDTH,
    Attention,
    Block,
    CachingAttention,
    Mlp,
    Rotary,
    Turning,
    assert_same_call,
    normal,
    positions,
    rows,
    same_when_patched,
)
from tests.integrations.tiny import assert_close

LOCAL = threading.local()


@same_when_patched
def test_a_thread_local_flag_is_set_after_patching():
    class Skipping(Mlp):
        def forward(self, x):
            return x if getattr(LOCAL, "skip", False) else self.fc2(self.act(self.fc1(x)))

    def run(model):
        LOCAL.skip = True
        return model(rows())

    LOCAL.skip = False
    return Skipping(), run


@same_when_patched
def test_the_head_dim_is_a_float():
    layer = Attention()
    layer.head_dim = WIDTH / HEADS
    return layer, lambda model: model(rows())[0]


@same_when_patched
def test_a_hook_gives_one_row_for_the_batch():
    def run(model):
        model.attn.v_proj.register_forward_post_hook(lambda *_: normal(1, 5, WIDTH))
        return model(rows(), use_cache=True)[0]

    return Block(), run


@same_when_patched
def test_hooks_are_cleared_and_one_is_added():
    def run(model):
        model(rows())
        model.act._forward_post_hooks = OrderedDict()
        model.act.register_forward_post_hook(lambda layer, inputs, y: y / 2)
        return model(rows())

    return Mlp(nn.GELU()), run


@same_when_patched
def test_a_config_raises_key_error():
    class Config(dict):
        __getattr__ = dict.__getitem__

    block = Block()
    block.config = block.attn.config = block.mlp.config = Config(width=WIDTH)
    return block, lambda model: model(rows())[0]


@same_when_patched
def test_a_head_dim_that_the_forward_does_not_read_is_changed():
    class Literal(Turning):
        def attend(self, q, k, v):
            weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) * HEAD_DIM**-0.5)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))

    def run(model):
        model.head_dim *= 2
        return model(rows(), Rotary()(None, positions()))[0]

    return Literal(), run


@pytest.mark.parametrize("name", ["head_dim", "num_heads"])
@pytest.mark.parametrize("array", [np.array, paddle.to_tensor])
def test_an_array_of_sizes_does_not_stop_patch(name, array):
    layer = CachingAttention()
    del layer.head_dim
    setattr(layer, name, array([8, 8]))
    expected = layer(rows()).numpy()
    assert pf.patch(layer, verbose=False)
    assert_close(layer(rows()).numpy(), expected)


class CallsForward(Mlp):
    def __init__(self):
        super().__init__(F.relu)
        self.dropout = nn.Dropout(1.0)

    def forward(self, x):
        return self.dropout.forward(super().forward(x))


def test_dropout_that_is_called_as_forward_keeps_its_own_mode():
    layer = CallsForward()
    layer.eval()
    assert "" in pf.patch(layer, verbose=False).replaced
    layer.dropout.train()
    assert not layer(rows()).numpy().any()


def test_a_layer_in_training_mode_compiles_with_no_gradient():
    model = nn.Sequential(Mlp())
    expected = model(rows()).numpy()
    assert pf.patch(model, verbose=False)
    with paddle.no_grad():
        assert_close(paddle.jit.to_static(model, full_graph=True)(rows()).numpy(), expected)


def test_a_scale_so_small_that_probes_attend_uniformly():
    class Cold(Attention):
        scale = 1e-7

        def forward(self, x):
            q, k, v = self.heads(x)
            weights = F.softmax(q @ k.transpose([0, 1, 3, 2]) * self.scale * 4)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))

    assert_same_call(Cold(), rows() * 1000)


@pytest.mark.parametrize("training", [False, True])
def test_a_closure_that_reads_the_mode(training):
    layer = Mlp()
    layer.act = lambda x: F.gelu(x) * (0.5 if layer.training else 1.0)
    layer.training = training
    expected = layer(rows()).numpy()
    layer.training = not training
    pf.patch(layer, verbose=False)
    layer.training = training
    assert_close(layer(rows()).numpy(), expected)


class OwnParameters(Attention):
    def parameters(self):
        return super().parameters()


class AbstractSettings(Attention):
    @property
    def scale(self):
        raise NotImplementedError


class OwnNew(Attention):
    def __new__(cls, rotary):
        return super().__new__(cls)


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


@pytest.mark.parametrize("cls", [OwnParameters, AbstractSettings, OwnNew])
def test_a_layer_that_is_hard_to_inspect_or_copy(cls):
    block = Block()
    block.attn = cls(None)
    block.attn.config = ReadOnly(width=WIDTH)
    expected = block(rows())[0].numpy()
    assert "" in pf.patch(block, verbose=False).replaced
    assert_close(block(rows())[0].numpy(), expected)


def test_a_setting_in_a_slot():
    class Slotted(Mlp):
        __slots__ = ("gain",)

        def forward(self, x):
            return super().forward(x) * getattr(self, "gain", 1.0)

    layer = Slotted()
    layer.gain = 2.0
    expected = layer(rows()).numpy()
    pf.patch(layer, verbose=False)
    assert_close(layer(rows()).numpy(), expected)


@same_when_patched
def test_attributes_that_hide_those_of_every_layer():
    class Selecting(Mlp):
        forward = property(lambda self: super().forward)

    model = nn.Sequential(Selecting(), Mlp())
    model[1].children = model[1].sublayers = model[1].parameters = []
    return model, lambda model: model(rows())
