"""PaddleFormers' Qwen3-Next, whose blocks alternate a gated delta net with gated attention."""

import copy

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.test_training import assert_same_gradients, gradients
from tests.integrations.tiny import assert_close, build, logits, patched

pytestmark = pytest.mark.integration

FUSED = {"gated_delta_rule", "causal_conv1d", "gated_rms_norm", "attention", "rope", "moe_route"}


def batch(length, rows=2):
    ids = np.random.default_rng(0).integers(10, 128, [rows, length])
    ids[0, : length // 3] = 0
    return {
        "input_ids": paddle.to_tensor(ids),
        "attention_mask": paddle.to_tensor((ids > 0).astype("float32")),
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"partial_rotary_factor": 1.0, "attention_bias": True},
        {"linear_num_key_heads": 4, "_attn_implementation": "sdpa"},
    ],
)
def test_the_same_logits(options):
    stock, model = (
        build(tiny.formers_qwen3_next, **options),
        patched(build(tiny.formers_qwen3_next, **options)),
    )
    for inputs in (batch(70), batch(9, rows=1), batch(1), {"input_ids": batch(9)["input_ids"]}):
        with pf.record_backends() as served:
            found = logits(model, inputs)
        assert {operator for operator, _ in served} >= FUSED
        assert_close(found, logits(stock, inputs))
    assert_close(logits(copy.deepcopy(model), inputs), found)


def test_the_same_gradients():
    inputs = batch(70)
    expected = gradients(build(tiny.formers_qwen3_next), inputs)
    with pf.record_backends() as served:
        found = gradients(patched(build(tiny.formers_qwen3_next)), inputs)
    assert {operator for operator, _ in served} >= FUSED
    assert_same_gradients(found, expected)


def test_packed_weights_and_generation():
    inputs, options = batch(9, rows=1), {"max_new_tokens": 4, "use_cache": False}
    expected = build(tiny.formers_qwen3_next).generate(inputs["input_ids"], **options)[0]
    with tiny.engine_steps() as steps:
        found = patched(build(tiny.formers_qwen3_next), "float32").generate(inputs["input_ids"], **options)[0]
    assert (found.tolist(), steps) == (expected.tolist(), [])


def test_a_call_with_a_cache_is_the_layers_own():
    stock, model = build(tiny.formers_qwen3_next), patched(build(tiny.formers_qwen3_next))
    with pf.record_backends() as served:
        found = logits(model, batch(4), use_cache=True)
    assert not {"gated_delta_rule", "attention"} & {operator for operator, _ in served}
    assert_close(found, logits(stock, batch(4), use_cache=True))


def test_a_replaced_rule_is_still_called():
    model, calls = patched(build(tiny.formers_qwen3_next)), []
    layer = model.model.layers[0].linear_attn
    own = layer.chunk_gated_delta_rule
    layer.chunk_gated_delta_rule = lambda *args, **kwargs: calls.append(1) or own(*args, **kwargs)
    logits(model, batch(9))
    assert calls == [1]


def test_a_hook_on_the_shared_gate_sees_the_librarys_rows():
    model, shapes = patched(build(tiny.formers_qwen3_next)), []
    gate = model.model.layers[0].mlp.shared_expert_gate
    gate.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    logits(model, batch(9))
    assert shapes == [[18, 64]]
