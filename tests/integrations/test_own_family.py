"""`patch` on a family defined here, which needs neither library."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fusion as pf
from paddle_fusion import integrations
from paddle_fusion.integrations import overrides
from paddle_fusion.integrations.forms.masks import AttentionMask, mask_of_row_indices
from paddle_fusion.native import loader
from tests.integrations.tiny import assert_close, patched

WIDTH, HEADS, KV_HEADS, HEAD = 32, 4, 2, 8


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Normal(1, 0.2))
        self.eps = 1e-3

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


class Attention(nn.Layer):
    num_heads, num_key_value_heads, head_dim = HEADS, KV_HEADS, HEAD

    def __init__(self):
        super().__init__()
        self.q_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(WIDTH, KV_HEADS * HEAD) for _ in range(2))

    def forward(self, hidden_states, position_embeddings, past_key_value=None, use_cache=False):
        cos, sin = (x[:, None] for x in position_embeddings)
        q, k, v = (
            f(hidden_states).reshape([0, 0, -1, HEAD]) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (
            x * cos + paddle.concat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin for x in (q, k)
        )
        if past_key_value is not None:
            k, v = paddle.concat([past_key_value[0], k], 1), paddle.concat([past_key_value[1], v], 1)
        keys, values = (x.repeat_interleave(HEADS // KV_HEADS, 2) for x in (k, v))
        future = paddle.full([q.shape[1], k.shape[1]], -1e9).triu(k.shape[1] - q.shape[1] + 1)
        weights = nn.functional.softmax(paddle.einsum("bshd,bkhd->bhsk", q, keys) / HEAD**0.5 + future)
        output = self.o_proj(paddle.einsum("bhsk,bkhd->bshd", weights, values).flatten(2))
        return output, None, (k, v) if use_cache else None


class FeedForward(nn.Layer):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.act_fn = nn.Silu()

    def forward(self, x):
        return self.w2(self.act_fn(self.w1(x)) * self.w3(x))


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(), Norm()
        self.self_attn, self.mlp = Attention(), FeedForward()

    def forward(self, hidden_states, position_embeddings, past_key_value=None, use_cache=False):
        normed = self.input_layernorm(hidden_states)
        attended, _, pair = self.self_attn(normed, position_embeddings, past_key_value, use_cache)
        x = hidden_states + attended
        x = x + self.mlp(self.post_attention_layernorm(x))
        return (x, pair) if use_cache else x


RULES = {
    Norm: integrations.RMSNorm(eps="eps"),
    Attention: integrations.DecoderAttention(),
    FeedForward: integrations.GatedMLP(gate="w1", up="w3", down="w2"),
    Block: integrations.DecoderBlock(),
}


@pytest.fixture
def block(seeded):
    block = Block()
    block.eval()
    return block


@paddle.no_grad()
def outputs(block):
    """Of five tokens at once, then one, then two."""
    x = paddle.to_tensor(np.random.default_rng(0).normal(size=[2, 8, WIDTH]), "float32")
    angles = paddle.outer(paddle.arange(8.0), paddle.to_tensor([1, 0.3, 0.1, 0.03] * 2))
    past, parts = None, []
    for rows in (slice(0, 5), slice(5, 6), slice(6, 8)):
        y, past = block(x[:, rows], (angles[rows].cos(), angles[rows].sin()), past, use_cache=True)
        parts.append(y.numpy())
    return np.concatenate(parts, axis=1)


def structure(model):
    return [(type(x), sorted(vars(x)), list(map(id, x.parameters()))) for x in model.sublayers(True)]


@pytest.mark.parametrize("rules", [RULES, None], ids=["rules", "recognised"])
@pytest.mark.parametrize("training", [False, True])
def test_a_family_is_patched_and_restored(block, backend, training, rules):
    block.training = training
    expected, before = outputs(block), structure(block)
    report = pf.patch(block, rules=rules)
    assert not report.left
    with pf.record_backends() as served:
        assert_close(outputs(block), expected, 1e-5)
    assert sum(count for (operator, _), count in served.items() if "norm" in operator) == 6
    pf.unpatch(block)
    assert structure(block) == before
    np.testing.assert_array_equal(outputs(block), expected)


@pytest.mark.parametrize("compute", ["bfloat16", "int8"])
def test_compute_dtype_is_near_reported_and_undone(block, native, compute):
    expected, unit = outputs(block), loader.matrix_units()[compute]
    report = pf.patch(block, compute_dtype=compute, rules=RULES)
    assert f"linears use {f'{compute} on {unit}' if unit else 'float32'}" in report.notes[-1]
    with pf.record_backends() as served:
        narrow = outputs(block)
    assert_close(narrow, expected, 0.03)
    assert served["mlp", "cpu"] == 3

    pf.patch(block, compute, rules=RULES)
    wide = outputs(block)
    assert np.array_equal(narrow, wide) == (unit is None)
    pf.unpatch(block)
    assert_close(outputs(block), wide, 1e-5)


def test_the_report_says_when_float32_serves(block, set_isa):
    set_isa("baseline")
    assert "linears use float32" in pf.patch(block, None, "int8", rules=RULES).notes[-1]


def test_the_report_is_printed_unless_asked_not_to(block, capsys):
    report = pf.patch(block, "bfloat16", rules=RULES)
    assert capsys.readouterr().out == f"{report}\n"
    assert "rms_norm (2): input_layernorm, post_attention_layernorm" in str(report)
    assert report.replaced["mlp.w1"] == "fused linear, bfloat16 weights"
    assert pf.patch(block, rules=RULES, verbose=False) == report
    assert not capsys.readouterr().out


def test_a_layer_that_a_rule_declines_is_listed_and_still_right(block):
    block.mlp.act_fn = nn.Tanh()
    expected = outputs(block)
    assert "differs from the fused implementation" in pf.patch(block, rules=RULES).left["mlp"]
    assert_close(outputs(block), expected, 1e-5)


@pytest.mark.parametrize(("name", "reason"), [("act_fn", None), ("gelu", "no gelu")])
def test_a_rule_names_the_activation(block, name, reason):
    report = pf.patch(
        block.mlp, rules={FeedForward: integrations.GatedMLP("w1", "w3", "w2", activation=name)}
    )
    assert reason in report.left[""] if reason else "SwiGLU" in report.replaced[""]


@paddle.no_grad()
@pytest.mark.parametrize("weight_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("full_graph", [False, True])
def test_a_patched_model_compiles(block, weight_dtype, full_graph):
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.block = block

        def forward(self, x, tables):
            return self.block(x, tables)

    model, inputs = Model(), (paddle.randn([2, 5, WIDTH]), paddle.randn([2, 5, HEAD]).unbind())
    model.eval()
    expected = patched(model, weight_dtype)(*inputs).numpy()
    assert_close(paddle.jit.to_static(model, full_graph=full_graph)(*inputs).numpy(), expected)


@paddle.no_grad()
@pytest.mark.parametrize("weight_dtype", [None, "bfloat16"])
def test_an_unfused_layer_round_patched_linears_compiles_in_the_default_mode(weight_dtype):
    class Head(nn.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

        def forward(self, x):
            return self.b(nn.functional.leaky_relu(self.a(x)))

    model, x = patched(Head(), weight_dtype), paddle.randn([2, 5, WIDTH])
    expected = model(x).numpy()
    assert_close(paddle.jit.to_static(model)(x).numpy(), expected)


def test_a_model_with_nothing_to_patch_says_so():
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    before = structure(block)
    report = pf.patch(block, "bfloat16")
    assert not report
    assert "Sequential: nothing to patch" in str(report)
    assert structure(block) == before


def test_an_interruption_leaves_the_model_as_it_was(block, monkeypatch):
    expected, before, install = outputs(block), structure(block), overrides.install

    def interrupted(owner, *change):
        if owner is block.mlp:
            raise KeyboardInterrupt
        install(owner, *change)

    monkeypatch.setattr(overrides, "install", interrupted)
    with pytest.raises(KeyboardInterrupt):
        patched(block, "int8", rules=RULES)
    assert structure(block) == before
    np.testing.assert_array_equal(outputs(block), expected)


@pytest.mark.parametrize("stop", range(0, 12, 3))
def test_an_interrupted_unpatch_leaves_the_model_patched(block, monkeypatch, stop):
    expected, before, remove_all = outputs(patched(block, "int8")), structure(block), overrides.remove_all

    def interrupted(owner):
        if owner is block.sublayers()[stop]:
            raise KeyboardInterrupt
        remove_all(owner)

    monkeypatch.setattr(overrides, "remove_all", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pf.unpatch(block)
    assert structure(block) == before
    np.testing.assert_array_equal(outputs(block), expected)


def test_weights_may_be_frozen_after_narrowing(block):
    patched(block, "bfloat16").train()
    for name, parameter in block.state_dict().items():
        parameter.stop_gradient = "norm" not in name
    block(paddle.randn([1, 3, WIDTH]), paddle.randn([2, 3, HEAD]).unbind()).sum().backward()
    assert [x.grad is None for x in block.parameters()] == [x.stop_gradient for x in block.parameters()]


def test_threads_continue_from_one_past(block):
    tokens, tables = paddle.randn([9, 1, 1, WIDTH]).unbind(), paddle.randn([2, 1, HEAD]).unbind()

    @paddle.no_grad()
    def step(token, past):
        return block(token, tables, past, use_cache=True)

    def two_steps(token, past):
        return step(token, step(token, past)[1])[0].numpy()

    expected = [two_steps(token, step(tokens[0], None)[1]) for token in tokens]
    patched(block)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(30):
            found = pool.map(two_steps, tokens, [step(tokens[0], None)[1]] * 9)
            assert_close(np.stack(list(found)), np.stack(expected))


def test_an_override_of_sight_is_proved_too(block):
    @dataclass(frozen=True)
    class Seeing(integrations.DecoderAttention):
        causal: bool = True

        def sight(self, layer, call, qkv, keys, packable):
            return AttentionMask(causal=self.causal)

    assert "self_attn" in pf.patch(block, rules={Attention: Seeing()}).replaced
    assert "self_attn" in pf.patch(block, rules={Attention: Seeing(causal=False)}).left


def test_bad_arguments(block):
    for function in (pf.patch, pf.unpatch):
        with pytest.raises(TypeError, match="model is of type str"):
            function("PaddleOCR-VL")
    with pytest.raises(ValueError, match="weight_dtype is 'int4'"):
        pf.patch(block, "int4", rules=RULES)
    with pytest.raises(TypeError, match="rules is"):
        pf.patch(block, rules={Norm: integrations.RMSNorm})


def test_row_indices_that_are_whole_documents_become_offsets():
    def sight(*ends):
        return mask_of_row_indices(
            paddle.to_tensor(ends)[:, None], True, paddle.ones([len(ends), 4]), 2, True
        )

    assert sight([1, 4, 4, 4], [2, 2, 4, 4]).offsets.tolist() == [0, 1, 4, 6, 8]
    window = sight([2, 3, 4, 4])
    assert window.offsets is None
    assert window.mask[0, 0].tolist() == [[0 <= query - key < 2 for key in range(4)] for query in range(4)]


def test_neither_library_is_imported(run_python):
    script = "import sys, paddle, paddle_fusion as pf; pf.patch(paddle.nn.Linear(2, 2)); print(*sys.modules)"
    assert not {"paddlex", "paddleformers"} & set(run_python("-c", script).stdout.split())


class Peaking(nn.Layer):
    peak = 0.0

    def forward(self, x):
        self.peak = max(self.peak, float(x.max()))
        return nn.functional.relu(x) / self.peak


@pytest.mark.parametrize("create", [Peaking, nn.Dropout, lambda: nn.LayerNorm(48), lambda: nn.PReLU(48)])
def test_a_rule_runs_no_activation_that_is_not_verified(create):
    def answer(rules):
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, 48), create(), nn.Linear(48, WIDTH))
        if rules:
            assert "" in pf.patch(model, rules=rules, verbose=False).left
        return model(paddle.randn([4, WIDTH])).numpy()

    assert_close(answer({nn.Sequential: integrations.MLP("0", "1", "2")}), answer(None))


def test_a_rule_for_a_subclass_of_sequential():
    class FeedForward(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    model, x = FeedForward(), paddle.randn([4, WIDTH])
    expected = model(x).numpy()
    assert "" in pf.patch(model, rules={FeedForward: integrations.MLP("0", "1", "2")}, verbose=False).replaced
    assert_close(model(x).numpy(), expected)
    model.append(nn.Linear(WIDTH, 3))
    assert model(x).shape == [4, 3]


def test_a_rule_names_an_eps_that_is_none():
    class Defaulting(Norm):
        def forward(self, x):
            return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + (self.eps or 1e-6)) * self.weight

    layer, x = Defaulting(), paddle.randn([4, WIDTH])
    layer.eps = None
    expected = layer(x).numpy()
    assert pf.patch(layer, rules={Defaulting: integrations.RMSNorm("eps")}, verbose=False)
    assert_close(layer(x).numpy(), expected)
