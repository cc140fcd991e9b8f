"""`to_static` and `jit.save` on a layer whose own forward is patched."""

import copy
import pickle

import paddle
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations.handwritten.layers import (
    WIDTH,
    Attention,
    Block,
    Mlp,
    PartlyTurned,
    Rotary,
    Turning,
    normal,
    positions,
    rows,
)
from tests.integrations.tiny import assert_close


class Dropping(Mlp):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.fc2(self.act(self.fc1(x))))


@pytest.fixture
def layer():
    layer = Dropping()
    layer.eval()
    assert "" in pf.patch(layer, verbose=False).replaced
    return layer


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_copy_runs_its_own_weights(layer, full_graph):
    expected = layer(rows()).numpy()
    paddle.jit.to_static(layer, full_graph=full_graph, backend=None)(rows())
    other = copy.deepcopy(layer)
    other.fc2.weight.set_value(2 * other.fc2.weight)
    assert_close(other(rows()).numpy(), 2 * expected)
    assert_close(layer(rows()).numpy(), expected)


def test_train_and_eval_are_obeyed(layer):
    compiled = paddle.jit.to_static(layer, full_graph=True, backend=None)
    for mode in ("eval", "train", "eval"):
        getattr(compiled, mode)()
        assert bool((compiled(rows()) == 0).any()) == (mode == "train")


def test_an_export_has_the_hooks_and_leaves_the_layer_patched(layer, tmp_path):
    hook = layer.register_forward_post_hook(lambda _, inputs, y: y + 1)
    expected, spec = layer(rows()).numpy(), paddle.static.InputSpec([None, 5, WIDTH])
    paddle.jit.save(layer, str(tmp_path / "model"), input_spec=[spec])
    assert_close(paddle.jit.load(str(tmp_path / "model"))(rows()).numpy(), expected)
    hook.remove()
    layer.act = nn.Silu()  # a function of Paddle's may not pickle
    assert_close(pickle.loads(pickle.dumps(layer))(rows()).numpy() + 1, expected)


@pytest.mark.parametrize("trains", [False, True])
def test_a_block_compiles_on_pure_paddle(trains):
    block = Block()
    expected = block(rows())[0].numpy()
    assert "" in pf.patch(block, verbose=False).replaced
    with pf.use_backend("paddle"), paddle.set_grad_enabled(trains):
        found = paddle.jit.to_static(block, full_graph=True)(rows())[0]
    assert_close(found.numpy(), expected)


def test_compiled_attention_that_returns_its_weights_has_the_stock_gradients():
    class Weighing(Attention):
        def forward(self, x):
            q, k, v = self.heads(x)
            weights = nn.functional.softmax(q @ k.mT * self.head_dim**-0.5)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2)), weights

    def gradient(call):
        return paddle.grad(call(rows())[0].square().sum(), layer.q_proj.weight)[0].numpy()

    expected = gradient(layer := Weighing())
    assert "" in pf.patch(layer, verbose=False).replaced
    assert_close(gradient(paddle.jit.to_static(layer, full_graph=True, backend=None)), expected)


class OffsetNorm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class HeldTables(nn.Layer):
    """`to_static` does not convert the tensors in a tuple that is handed on."""

    def __init__(self):
        super().__init__()
        self.part, self.tables = Turning(), Rotary()(None, positions())

    def forward(self, x):
        return self.part(x, self.tables)[0]


class Lookup(nn.Layer):
    def __init__(self):
        super().__init__()
        self.tables = tuple(x[0] for x in Rotary()(None, paddle.arange(32)[None]))

    def forward(self, x, position_ids):
        cos, sin = self.tables
        return cos[position_ids], sin[position_ids]


class OwnTables(nn.Layer):
    def __init__(self):
        super().__init__()
        self.part = PartlyTurned(Lookup())

    def forward(self, x):
        return self.part(x, positions())


@pytest.mark.parametrize("cls", [OffsetNorm, HeldTables, OwnTables])
def test_compiled_training_reads_tensors_that_only_fused_code_touches(cls):
    def gradient(call):
        return paddle.grad(call(rows()).square().sum(), model.parameters()[0])[0].numpy()

    expected = gradient(model := cls())
    assert {"", "part"} & set(pf.patch(model, verbose=False).replaced)
    assert_close(gradient(paddle.jit.to_static(model, full_graph=True, backend=None)), expected)


def test_compiled_attention_takes_an_empty_batch():
    assert "" in pf.patch(layer := Attention(), verbose=False).replaced
    spec = paddle.static.InputSpec([None, 5, WIDTH])
    assert paddle.jit.to_static(layer, [spec], full_graph=True)(rows()[:0])[0].shape == [0, 5, WIDTH]


def test_a_compiled_original_forward_appends_to_its_callers_list():
    class Tapped(Mlp):
        def forward(self, x, taps=None):
            if taps is not None:
                taps.append(x)
            return super().forward(x)

    class Parent(nn.Layer):
        def __init__(self):
            super().__init__()
            self.mlp = Tapped()

        def forward(self, x):
            taps = []
            return self.mlp(x, taps) + len(taps)

    expected = (model := Parent())(rows()).numpy()
    assert "mlp" in pf.patch(model, verbose=False).replaced
    assert_close(paddle.jit.to_static(model, full_graph=True)(rows()).numpy(), expected)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_causal_mask_and_its_weights_at_a_dynamic_length(is_causal):
    class Continuing(Attention):
        def forward(self, x, past_key_value=None):
            q, k, v = self.heads(x)
            mask = paddle.triu(paddle.full([q.shape[2], q.shape[2]], -1e9), 1)
            if past_key_value is not None:  # either way, one token sees every key
                seen = paddle.zeros([q.shape[2], past_key_value[0].shape[2]])
                mask = paddle.concat([seen, mask if self.is_causal else mask.transpose([1, 0])], 1)
                k, v = paddle.concat([past_key_value[0], k], 2), paddle.concat([past_key_value[1], v], 2)
            weights = nn.functional.softmax(q @ k.transpose([0, 1, 3, 2]) * self.head_dim**-0.5 + mask)
            return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2)), weights

        def heads(self, x):
            projections = self.q_proj, self.k_proj, self.v_proj
            return [p(x).reshape([0, 0, 4, 8]).transpose([0, 2, 1, 3]) for p in projections]

    layer, past = Continuing(), (normal(2, 4, 3, 8), normal(2, 4, 3, 8, seed=1))
    layer.is_causal = is_causal
    expected = layer(rows(), past)
    assert "" in pf.patch(layer, verbose=False).replaced
    spec = [paddle.static.InputSpec([None, None, WIDTH]), (paddle.static.InputSpec([None, 4, None, 8]),) * 2]
    found = paddle.jit.to_static(layer, spec, full_graph=True)(rows(), past)
    for x, y in zip(found, expected, strict=True):
        assert_close(x.numpy(), y.numpy())
