"""However a block deviates, patching changes no answer. A plain one is fused. Probes leave no trace."""

import random

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fusion as pf
from tests.integrations import blocks
from tests.integrations.blocks import Block, answers, config_for, randomise
from tests.integrations.tiny import assert_close, patched

PARTS = {"", "input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
TABLES = paddle.ones([1, 3, 8]), paddle.ones([1, 3, 8])


def patch_and_compare(config):
    stock, block = Block(config), Block(config)
    report = pf.patch(block, verbose=False)
    randomise(stock, 0), randomise(block, 0)
    with pf.record_backends() as served:
        for found, expected in zip(answers(block), answers(stock), strict=True):
            assert_close(found, expected)
    return report, {operator for operator, _ in served}


def plain(**changes):
    config = config_for(0)
    vars(config).update(head_dim=8, cache_object=False, gives_weights=False, **changes)
    block = Block(config)
    block.eval()
    return block


@pytest.mark.parametrize("seed", range(9))
def test_a_plain_block_is_fused(seed):
    report, operators = patch_and_compare(config_for(seed))
    assert report.replaced.keys() >= PARTS and not report.left
    assert "attention" in operators


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "deviation"), list(enumerate(blocks.DEVIATIONS * 2)))
def test_a_deviation_changes_no_answer(seed, deviation):
    report, _ = patch_and_compare(config_for(seed + seed // len(blocks.DEVIATIONS), deviation))
    untouched = {"mlp"} if deviation not in blocks.MLP else {"self_attn"}
    assert report.replaced.keys() >= untouched and "mlp.up_proj" in report.replaced


@pytest.mark.parametrize(
    ("deviation", "path", "reason"),
    [
        ("far window", "self_attn", "with a small reach"),
        ("config window", "self_attn", "with a small sliding_window"),
        ("far cap", "self_attn", "differs"),
        ("mlp far clamp", "mlp", "differs"),
        ("counter", "self_attn", "keeps state in calls"),
        ("uses weights", "self_attn", "uses the attention weights"),
        ("layer scale", "", "its gamma is not part"),
    ],
)
def test_the_report_says_why(deviation, path, reason):
    assert reason in pf.patch(Block(config_for(0, deviation))).left[path]


@pytest.mark.parametrize("variant", ["qk norm", "four norms", "unit offset"])
def test_the_blocks_of_newer_families_are_fused(variant):
    assert pf.patch(Block(config_for(0, variant))).replaced.keys() >= PARTS


def test_layers_of_one_class_are_proved_apart():
    stack = nn.LayerList([plain() for _ in range(3)])
    stack[1].self_attn.reach = 4096
    assert set(pf.patch(stack).left) == {"1", "1.self_attn"}


def test_a_difference_that_only_the_layers_own_weights_show():
    class Clamped(blocks.Mlp):
        def forward(self, x):
            return super().forward(x) * (self.up_proj.weight.max() < 50).astype("float32")

    mlps = nn.LayerList([Clamped(config_for(0)) for _ in range(2)])
    mlps[1].up_proj.weight.set_value(paddle.full([32, 48], 51.0))
    assert list(pf.patch(mlps).left) == ["1"]


@paddle.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x.self_attn, "reach", 2),
        lambda x: setattr(x.self_attn, "scaling", 2.0),
        lambda x: setattr(x.config, "sliding_window", 2),
        lambda x: setattr(x.input_layernorm, "variance_epsilon", 0.5),
        lambda x: setattr(x.mlp, "act_fn", nn.Tanh()),
        lambda x: x.mlp.act_fn.register_forward_post_hook(lambda layer, inputs, y: y * 2),
    ],
)
def test_a_change_after_patching_is_obeyed(change):
    stock, block, x = plain(), patched(plain()), paddle.randn([1, 3, 32])
    for each in (stock, block):
        randomise(each, 0)
        change(each)
    assert_close(block(x, TABLES)[0].numpy(), stock(x, TABLES)[0].numpy())


def test_probing_leaves_no_trace():
    block, fired = Block(config_for(0, "dropout")), []
    for layer in block.sublayers(include_self=True):
        layer.register_forward_pre_hook(lambda *_: fired.append(1))
        layer.register_forward_post_hook(lambda *_: fired.append(1))
    for parameter in block.parameters():
        parameter.register_hook(fired.append)

    def draws(between):
        paddle.seed(1), np.random.seed(1), random.seed(1)
        between()
        return paddle.rand([2]).tolist(), np.random.rand(), random.random()

    with pf.use_backend("npu"), pf.record_backends() as served:
        assert draws(lambda: patched(block)) == draws(lambda: None)
    assert not fired and not served
    assert all(x.training for x in block.sublayers()) and all(x.grad is None for x in block.parameters())


@paddle.no_grad()
def test_arguments_mean_what_they_do_to_the_layer():
    class Caching(blocks.Attention):
        def forward(self, hidden_states, position_embeddings, use_cache=True, **kwargs):
            return super().forward(hidden_states, position_embeddings, None, kwargs.get("past"), use_cache)

    stock, attention, x = Caching(plain().config, 0), Caching(plain().config, 0), paddle.randn([1, 3, 32])
    assert pf.patch(attention).replaced[""]
    randomise(stock, 0), randomise(attention, 0)
    found, expected = (f(x, TABLES, past=f(x, TABLES)[2])[0].numpy() for f in (attention, stock))
    assert_close(found, expected)
    with pytest.raises(TypeError, match="use_cahce"):
        patched(plain()).mlp(x, use_cahce=True)
