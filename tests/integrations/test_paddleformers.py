"""What is particular to PaddleFormers: its CPU crashes, its registry and FlashMask row indices."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.tiny import assert_close, build, generate, logits, patched, prompts

pytestmark = pytest.mark.integration

ENDS = [[3] * 3 + [10] * 7 + [12] * 2, [12] * 12]  # of each key's document
STARTS = [[0] * 3 + [3] * 7 + [10] * 2, [0] * 12]
ROWS = np.arange(12)


def indices(*columns):
    return paddle.to_tensor(
        np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, 1, 12, len(columns)), "int32"
    )


@pytest.fixture
def registry():
    from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS

    import paddle_fusion.integrations.paddleformers  # noqa: F401

    return ALL_ATTENTION_FUNCTIONS


def test_the_default_llama_runs(cpu_only):
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

    reference, inputs = build(tiny.formers_llama), prompts(tiny.formers_llama)
    model = build(lambda: LlamaForCausalLM(LlamaConfig(**tiny.TEXT)))
    with pytest.raises(RuntimeError, match="rms_norm"):
        logits(model, inputs)
    assert_close(logits(patched(model), inputs), logits(reference, inputs))
    assert_close(generate(model, inputs)[1], generate(reference, inputs)[1])


@pytest.mark.parametrize("family", tiny.FORMERS)
def test_models_set_to_flashmask_run(family):
    inputs = prompts(family)
    model, reference = patched(build(family, _attn_implementation="flashmask")), build(family)
    assert_close(logits(model, inputs), logits(reference, inputs))
    assert_close(generate(model, inputs)[1], generate(reference, inputs)[1])


@pytest.mark.parametrize("family", tiny.FORMERS)
@pytest.mark.parametrize("ends", [ENDS, [np.minimum(ROWS + 4, 12)] * 2], ids=["documents", "window"])
def test_row_indices(family, ends):
    model = build(family)
    inputs = {"input_ids": paddle.to_tensor(np.random.default_rng(0).integers(10, 128, [2, 12]))}
    unmasked = logits(model, inputs)
    inputs["attn_mask_startend_row_indices"] = indices(ends)
    expected = logits(model, inputs)
    assert np.abs(expected - unmasked).max() > 0.01
    with pf.record_backends() as served:
        assert_close(logits(patched(model), inputs), expected)
    assert ("attention_varlen" in {operator for operator, _ in served}) == (ends is ENDS)


@pytest.mark.parametrize("function", ["eager", "sdpa"])
def test_padding_of_a_packed_batch_that_sees_no_key(function):
    model = build(tiny.formers_llama, _attn_implementation=function)
    inputs = {
        "input_ids": paddle.to_tensor(np.random.default_rng(0).integers(10, 128, [1, 12])),
        "attn_mask_startend_row_indices": indices([[3] * 3 + [9] * 6 + [9, 10, 11]]),
    }
    expected = logits(model, inputs)
    assert_close(logits(patched(model), inputs), expected)


@pytest.mark.parametrize(
    ("columns", "causal"),
    [
        ((ENDS,), True),
        ((ENDS, STARTS), False),
        (([ROWS + 2] * 2, np.minimum(ROWS + 5, 12)), True),
        (([ROWS + 2] * 2, np.maximum(ROWS - 3, 0)), False),
        (([ROWS + 2] * 2, ROWS + 4, np.maximum(ROWS - 5, 0), np.maximum(ROWS - 1, 0)), False),
    ],
)
def test_the_registered_function_agrees_with_eager(registry, columns, causal, backend):
    module, rng = paddle.nn.Layer(), np.random.default_rng(0)
    module.num_key_value_groups = 2
    q, k, v = (paddle.to_tensor(rng.normal(size=[2, heads, 12, 8]), "float32") for heads in (4, 2, 2))
    options = {"attn_mask_startend_row_indices": indices(*columns), "scaling": 0.4, "is_causal": causal}
    expected, found = (registry[name](module, q, k, v, **options)[0] for name in ("eager", "paddle_fusion"))
    assert_close(found.numpy(), expected.numpy(), 1e-5)


def test_the_registered_function_refuses_sinks(registry):
    x = paddle.ones([1, 2, 3, 8])
    with pytest.raises(ValueError, match="sink"):
        registry["paddle_fusion"](paddle.nn.Layer(), x, x, x, sink=paddle.ones([2]))


@pytest.mark.parametrize("family", tiny.FORMERS)
def test_the_registered_function_serves_a_model_that_is_not_patched(registry, family):
    inputs, model = prompts(family), build(family, _attn_implementation="paddle_fusion")
    with pf.record_backends() as served:
        assert_close(generate(model, inputs)[1], generate(build(family), inputs)[1])
    assert "attention" in {operator for operator, _ in served}


def test_a_users_own_attention_function_is_kept(registry):
    def halved(*args, **kwargs):
        return registry["eager"](*args, **kwargs)[0] / 2, None

    registry.register("halved", halved)
    model = build(tiny.formers_llama, _attn_implementation="halved")
    inputs = prompts(tiny.formers_llama, (((2, 2),), ((4, 4),)))
    expected = logits(model, inputs)
    assert "'halved'" in pf.patch(model).left["model.layers.0.self_attn"]
    assert_close(logits(model, inputs), expected)


def test_a_family_that_was_never_mapped_is_recognised():
    model = build(lambda: tiny.formers("phi3", "Phi3ForCausalLM", "Phi3Config", **tiny.TEXT))
    inputs = prompts(tiny.formers_llama)
    expected = logits(model, inputs)
    report = pf.patch(model)
    assert {"model.layers.0.mlp", "model.layers.0.self_attn"} <= report.replaced.keys()
    assert_close(logits(model, inputs), expected)


def test_a_change_of_attention_function_after_patching_is_obeyed():
    model, inputs = patched(build(tiny.formers_llama)), prompts(tiny.formers_llama)
    expected = logits(model, inputs)
    model.config._attn_implementation = "sdpa"  # the model now gives no mask, and means a causal one
    assert_close(logits(model, inputs), expected)


@pytest.mark.parametrize("family", tiny.FORMERS)
def test_the_report_points_out_a_cache_that_generate_drops(family):
    model, lengths = build(family), []  # the hook keeps it off the engine
    model.lm_head.register_forward_post_hook(lambda layer, x, y: lengths.append(y.shape[1]))
    model.generate(**prompts(family), max_new_tokens=2, use_cache=True)
    assert ("drops its KV cache" in str(pf.patch(model))) == (lengths[1] > 1)


def test_the_cache_that_the_report_advises_for_ernie_changes_no_logit():
    model, inputs = build(tiny.formers_ernie), prompts(tiny.formers_ernie)
    model.register_forward_pre_hook(lambda *_: None)  # which keeps it off the engine
    assert "past_key_values=DynamicCache()" in str(pf.patch(model))
    ids, steps = generate(model, inputs)
    whole = paddle.concat([inputs["input_ids"], paddle.to_tensor(ids[:, :-1])], axis=1)
    assert_close(steps[:, 0], logits(model, {"input_ids": whole})[0, -len(steps) :])
