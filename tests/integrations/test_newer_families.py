"""Families with q/k norm, four norms a block, or experts, on PaddleFormers' own classes."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.pairs import on_each_backend
from tests.integrations.test_generate import assert_same, assert_same_when_patched, run
from tests.integrations.test_logits import BATCH, assert_same_prefill_and_decoding
from tests.integrations.tiny import assert_close, build, logits, patched, prompts

pytestmark = pytest.mark.integration
each_family = pytest.mark.parametrize("family", tiny.NEWER)


@each_family
def test_every_block_is_fused_and_keeps_its_logits(family):
    model = build(family)
    assert_same_prefill_and_decoding(model, prompts(family, BATCH))
    report = pf.patch(model)
    assert not [
        path for path in report.left if path.endswith(("attn", "mlp", "norm")) or path[-1].isdecimal()
    ]


@on_each_backend(tiny.NEWER)
def test_generate_runs_on_the_engine(family, backend):
    assert_same_when_patched(build(family), prompts(family, BATCH))


@each_family
def test_narrow_weights(family):
    model, inputs = build(family), prompts(family)
    for parameter in model.parameters():
        parameter.set_value(parameter.astype("bfloat16").astype("float32"))
    prefill, answer = logits(model, inputs), run(model, inputs)
    assert_close(logits(patched(model, "bfloat16"), inputs), prefill)
    assert_same(found := run(model, inputs), answer)
    assert found[2] == found[0].shape[1]
    error = (
        np.abs(logits(patched(model, compute_dtype="int8"), inputs) - prefill).mean() / np.abs(prefill).mean()
    )
    assert 1e-4 < error < 0.1


@each_family
def test_gradients(family):
    def gradients(model):
        model.train()
        output = model(**prompts(family), return_dict=True).logits
        (
            output * paddle.to_tensor(np.random.default_rng(0).normal(size=output.shape), "float32")
        ).sum().backward()
        return {
            name: np.zeros(x.shape) if x.grad is None else x.grad.numpy()
            for name, x in model.named_parameters()
        }

    expected, found = gradients(build(family)), gradients(patched(build(family)))
    scale = max(np.abs(x).max() for x in expected.values())
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, atol=2e-5 * scale, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("options", [{"norm_topk_prob": True}, {"fd_fallback": True}], ids=str)
def test_other_mixtures(options):
    assert_same_when_patched(build(tiny.formers_qwen3_moe, **options), prompts(tiny.formers_qwen3_moe))


def test_gemma_past_its_window():
    model = build(tiny.formers_gemma3, sliding_window=5)
    assert_same_when_patched(model, prompts(tiny.formers_gemma3, BATCH), use_cache=False)


def test_a_write_to_stacked_experts_takes_effect():
    family = tiny.formers_qwen3_vl_moe
    model, stock, inputs = patched(build(family), "float32"), build(family), prompts(family)
    name = "model.language_model.layers.1.mlp.experts.down_proj"
    for x in (model, stock):
        x.state_dict()[name].set_value(-3 * x.state_dict()[name])
    assert_close(logits(model, inputs), logits(stock, inputs))


def test_the_returned_router_logits_get_the_outputs_gradient():
    def gradient(model):
        x = paddle.to_tensor(np.random.default_rng(0).normal(size=[2, 3, 64]).astype("float32"))
        y, router_logits = model.model.layers[1].mlp(x)
        router_logits.retain_grads()
        y.square().sum().backward()
        return router_logits.grad.numpy()

    assert_close(gradient(patched(build(tiny.formers_qwen3_moe))), gradient(build(tiny.formers_qwen3_moe)))


def test_sliding_layers_with_no_window():
    model = build(tiny.formers_qwen3_moe, layer_types=["sliding_attention", "full_attention"])
    assert "cannot build a KV cache" in pf.patch(model, verbose=False).notes[0]


def test_large_experts_that_are_loaded_after_patching():
    options = {"num_experts": 32, "moe_intermediate_size": 192, "norm_topk_prob": False, "fd_fallback": True}
    stock, model = (build(tiny.formers_qwen3_moe, num_hidden_layers=2, **options) for _ in range(2))
    for weight in stock.model.layers[1].mlp.experts.parameters():
        weight.set_value(np.random.default_rng(0).normal(0, 0.1, weight.shape).astype("float32"))
    weight = model.model.layers[1].mlp.experts.down_proj
    weight.set_value(paddle.zeros_like(weight))
    assert "model.layers.1.mlp" in pf.patch(model, verbose=False).replaced
    model.set_state_dict(stock.state_dict())
    inputs = prompts(tiny.formers_qwen3_moe)
    assert_close(logits(model, inputs), logits(stock, inputs))
