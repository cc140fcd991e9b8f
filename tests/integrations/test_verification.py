"""However a block deviates, patching changes no answer. A plain one is fused. Verifying leaves no trace."""

import math
import random

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fusion as pf
from paddle_fusion.integrations import forms
from paddle_fusion.integrations.serving import fused_forward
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
    vars(config).update({"head_dim": 8, "cache_object": False, "gives_weights": False} | changes)
    config.sliding_window = blocks.FAR if config.deviation == "config window" else None
    block = Block(config)
    block.eval()
    return block


@pytest.mark.parametrize("seed", [pytest.param(x, marks=() if x < 3 else pytest.mark.slow) for x in range(9)])
def test_a_plain_block_is_fused(seed):
    report, operators = patch_and_compare(config_for(seed))
    assert report.replaced.keys() >= PARTS and not report.left
    assert "attention" in operators


@pytest.mark.parametrize(
    "shift",
    [
        pytest.param(0, marks=pytest.mark.slow),
        pytest.param(len(blocks.DEVIATIONS) + 1, marks=pytest.mark.platforms),
    ],
)
@pytest.mark.parametrize(("seed", "deviation"), list(enumerate(blocks.DEVIATIONS)))
def test_a_deviation_changes_no_answer(seed, deviation, shift):
    report, _ = patch_and_compare(config_for(seed + shift, deviation))
    untouched = {"mlp"} if deviation not in blocks.MLP else {"self_attn"}
    assert report.replaced.keys() >= untouched and "mlp.up_proj" in report.replaced


@pytest.mark.parametrize(
    ("deviation", "path", "reason"),
    [
        ("tiny eps", "input_layernorm", "differs from the fused implementation"),
        ("norm detach", "input_layernorm", "variance.detach()"),
        ("mlp far clamp", "mlp", "Tensor.clip (blocks.py:"),
        ("tiny term", "mlp", "up_proj(x)·up_proj(x)·up_proj(x)"),
        ("far batch", "mlp", "compares, a length"),
        ("rare noise", "mlp", "it calls random"),
        ("logs", "mlp", "LOG.append"),
        ("global counter", "mlp", "`global` or `nonlocal`"),
        ("late layer", "mlp", "Tensor.clip"),
        ("far window", "self_attn", "it calls arange"),
        ("numpy window", "self_attn", "it calls arange"),
        ("config window", "self_attn", "it calls arange"),
        ("far band", "self_attn", "not the causal one"),
        ("weak causal", "self_attn", "too weak"),
        ("far cap", "self_attn", "tanh(matmul"),
        ("far position", "self_attn", "position_ids"),
        ("far heads", "self_attn", "slices by a length"),
        ("tiny alibi", "self_attn", "Tensor.cumsum"),
        ("trimmed cache", "self_attn", "slices by a length"),
        ("counter", "self_attn", "`self.calls += 1`"),
        ("uses weights", "", "Tensor.max"),
        ("layer scale", "", "its gamma is not part"),
        ("far skip", "", "x.shape[1] > FAR"),
        ("block logs", "", "LOG.append(y)"),
        ("tiny residual", "", "differs from the fused implementation"),
    ],
)
def test_what_no_probe_could_show_is_left_and_the_report_says_where(deviation, path, reason):
    block = plain(deviation=deviation, causal_by_itself=False, gives_weights=True)
    before = (len(blocks.LOG), blocks.CALLS)
    layer = block.get_sublayer(path) if path else block
    assert reason in pf.patch(layer, verbose=False).left[""]
    assert (len(blocks.LOG), blocks.CALLS) == before  # code that is not accounted for is never run


def test_field_96_a_call_that_shares_another_layers_cache_is_left():
    config = plain(deviation="shared cache").config
    config.cache_object = True
    assert (
        "except where it updates another entry of the cache"
        in pf.patch(blocks.Attention(config, 1)).replaced[""]
    )


@pytest.mark.parametrize("deviation", ["float16 clamp", "float16 norm"])
def test_a_branch_on_the_dtype_leaves_that_dtype_to_the_layer(deviation):
    config = plain(deviation=deviation).config
    served = []
    for dtype in ("bfloat16", "float16"):
        layer = patched(blocks.Mlp(config) if deviation in blocks.MLP else blocks.Norm(config, 32))
        x = paddle.ones([2, 32]).astype(dtype)
        served.append(fused_forward(layer.to(dtype=dtype)).form_for(layer, (x,), {})[0])
    assert [form is not None for form in served] == [True, False]


def test_dropout_however_rare_is_fused_outside_training_only():
    assert "outside training" in pf.patch(plain(deviation="tiny dropout").self_attn).replaced[""]


@pytest.mark.parametrize("variant", ["qk norm", "four norms", "unit offset"])
@pytest.mark.slow
def test_the_blocks_of_newer_families_are_fused(variant):
    assert pf.patch(Block(config_for(0, variant))).replaced.keys() >= PARTS


@pytest.mark.slow
def test_layers_of_one_class_are_verified_apart():
    stack = nn.LayerList([plain() for _ in range(3)])
    stack[1].self_attn.reach = 4096
    assert set(pf.patch(stack).left) == {"1", "1.self_attn"}


def test_a_weight_that_a_layer_reads_itself_is_not_packed():
    class Clamped(blocks.Mlp):
        def forward(self, x):
            return super().forward(x) * (self.up_proj.weight.max() < 50).astype("float32")

    mlp, x = Clamped(config_for(0)), paddle.randn([2, 32])
    expected = mlp(x).numpy()
    assert "weight.max()" in pf.patch(mlp, "int8").left[""]
    assert_close(mlp(x).numpy(), expected)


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
@pytest.mark.slow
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


@paddle.no_grad()
def test_field_100_attention_gives_its_weights_to_any_caller_that_may_use_them():
    stock, block, x = plain(gives_weights=True), patched(plain(gives_weights=True)), paddle.randn([1, 3, 32])
    randomise(stock, 0), randomise(block, 0)
    with pf.record_backends() as served:
        weights = block.self_attn(x, TABLES)[1]
    assert_close(weights.numpy(), stock.self_attn(x, TABLES)[1].numpy())
    assert "rope_qkv" in {name for name, _ in served}


@pytest.mark.slow
def test_a_block_that_drops_the_weights_trains_without_them():
    block = patched(plain(gives_weights=True))
    block.train()
    with pf.record_backends() as served:
        block(paddle.randn([1, 3, 32]), TABLES)
    assert "attention" in {name for name, _ in served}


@paddle.no_grad()
def test_field_104_and_105_a_returned_cache_has_memory_of_its_own():
    stock, block, x = plain(), patched(plain()), paddle.randn([2, 3, 32])
    randomise(stock, 0), randomise(block, 0)

    def steps(block):
        first = block(x, TABLES, use_cache=True)[1]
        first[0][:, :, paddle.to_tensor([0, 2])] = 0
        second = block(x, TABLES, past_key_value=first, use_cache=True)[1]
        first[0].scale_(2.0), second[1].scale_(3.0)
        return [*first, *second, block(x, TABLES, past_key_value=second)[0]]

    for found, expected in zip(steps(block), steps(stock), strict=True):
        assert_close(found.numpy(), expected.numpy())
    keys = block(x, TABLES, use_cache=True)[1][0]
    assert keys.strides[0] * len(keys) <= 2 * math.prod(keys.shape)


@pytest.mark.parametrize("error", [ZeroDivisionError, ValueError])
def test_a_fault_in_our_own_form_is_warned_of(error, monkeypatch):
    def broken(*_):
        raise error("ours")

    monkeypatch.setattr(forms.mlp, "project", broken)
    with pytest.warns(RuntimeWarning, match="own form, FusedMLP, failed"):
        assert "ours" in pf.patch(plain().mlp).left[""]


def test_a_forward_with_no_source_or_an_edited_one_is_left(tmp_path):
    text = "def forward(self, x):\n    return self.down_proj(self.act_fn(self.up_proj(x){}))\n"
    for name, reason in (("<string>", "no source"), (tmp_path / "edited.py", "changed since it was loaded")):
        scope = {"__name__": "edited"}
        exec(compile(text.format(".clip(-1e4, 1e4)"), name, "exec"), scope)
        (tmp_path / "edited.py").write_text(text.format(""))
        mlp = type("Mlp", (blocks.Mlp,), {"forward": scope["forward"]})(config_for(0))
        assert reason in pf.patch(mlp).left[""]


@pytest.mark.parametrize("first", [True, False], ids=["weight_norm first", "patched first"])
def test_field_106_weight_norm_on_a_linear(first):
    stock, mlp, x = plain().mlp, plain().mlp, paddle.randn([2, 32])
    for each in (stock, mlp if first else patched(mlp)):
        randomise(each, 0)
        nn.utils.weight_norm(each.up_proj)
        each.up_proj.weight_g.set_value(each.up_proj.weight_g * 2)
    assert_close((patched(mlp) if first else mlp)(x).numpy(), stock(x).numpy())
