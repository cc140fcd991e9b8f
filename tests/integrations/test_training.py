"""Patched models train as the stock ones do."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from tests.integrations import tiny
from tests.integrations.pairs import each_pair, on_each_backend
from tests.integrations.tiny import assert_close, build, patched, prompts

pytestmark = pytest.mark.integration

PADDED = (((2, 2),), ((4, 4),))


def loss_of(model, inputs):
    logits = model(**inputs, return_dict=True).logits
    keep = inputs["attention_mask"]
    labels = paddle.where(keep[:, :-1] * keep[:, 1:] == 1, inputs["input_ids"][:, 1:], -100)
    return paddle.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten())


def gradients(model, inputs, loss_of=loss_of):
    model.train()
    model.clear_gradients(set_to_zero=False)
    loss_of(model, inputs).backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(np.abs(x).max() for x in expected.values())  # a key bias's gradient is only rounding
    for name, x in expected.items():
        assert np.abs(found[name] - x).max() <= 1e-3 * max(np.abs(x).max(), floor), name


def losses(model, inputs, steps=50):
    model.train()
    optimiser, curve = paddle.optimizer.AdamW(1e-3, parameters=model.parameters()), []
    for _ in range(steps):
        loss = model(**inputs, labels=inputs["input_ids"], return_dict=True).loss
        loss.backward()
        optimiser.step()
        optimiser.clear_grad()
        curve.append(loss.item())
    return np.array(curve)


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.formers_llama])
def test_the_same_loss_curve_over_50_steps(family):
    inputs = prompts(family)
    expected = losses(build(family), inputs)
    assert expected[-1] < expected[0] / 2
    with pf.record_backends() as served:
        found = losses(patched(build(family)), inputs)
    assert sum(count for (operator, _), count in served.items() if operator == "attention") >= 100
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@on_each_backend(tiny.FAMILIES)
def test_gradients_reach_the_original_parameters(family, backend):
    model, inputs = build(family), prompts(family) if family is tiny.ocr_vl else prompts(family, PADDED)
    expected, parameters = gradients(model, inputs), [id(x) for x in model.parameters()]
    assert_same_gradients(gradients(patched(model), inputs), expected)
    assert [id(x) for x in model.parameters()] == parameters


@pytest.mark.parametrize("steps", ["merge", "merge patch", "patch merge", "merge patch unpatch"])
def test_merged_models_train(steps):
    model, inputs = build(tiny.formers_llama), prompts(tiny.formers_llama, PADDED)
    expected = gradients(model, inputs)
    actions = {"merge": lambda x: pf.merge_gate_up(pf.merge_qkv(x)), "patch": patched, "unpatch": pf.unpatch}
    for step in steps.split():
        actions[step](model)
    assert_same_gradients(gradients(model, inputs), expected)


@pytest.mark.parametrize("weight_dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    "steps", ["wrap freeze patch", "wrap patch freeze", "patch wrap freeze", "patch wrap patch freeze"]
)
def test_lora_trains_and_merges_in_any_order(weight_dtype, steps):
    from paddleformers.peft import LoRAConfig, LoRAModel

    def prepared(steps):
        model, reports = build(tiny.formers_llama), []
        for parameter in model.parameters():
            parameter.set_value(parameter.astype("bfloat16").astype("float32"))
        for step in steps.split():
            if step == "wrap":
                model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj", ".*down_proj"], r=4))
            elif step == "freeze":
                model.mark_only_lora_as_trainable()
            else:
                reports.append(pf.patch(model, weight_dtype))
        for name, parameter in model.named_parameters():
            if "lora" in name:
                parameter.set_value(
                    np.random.default_rng(0).normal(0, 0.1, parameter.shape).astype("float32")
                )
        return model, reports

    if weight_dtype and steps.startswith("patch"):  # PaddleFormers hands the weight to a new layer
        with pytest.raises(TypeError, match="unpatch"):
            prepared(steps)
        return
    (stock, _), (model, reports) = prepared("wrap freeze"), prepared(steps)
    inputs = prompts(tiny.formers_llama)
    assert_same_gradients(gradients(model, inputs), gradients(stock, inputs))
    if "patch" in steps.partition("wrap")[2]:
        served = f"LoRA, {weight_dtype} weights" if weight_dtype else "LoRA"
        assert sum(text.endswith(served) for text in reports[-1].replaced.values()) == 4
        assert {"model.model.layers.0.self_attn", "model.model.layers.0.mlp"} <= set(reports[-1].replaced)
    for change in (lambda x: x.eval(), lambda x: x.merge(), lambda x: x.unmerge(), pf.unpatch):
        change(stock), change(model)
        assert_close(tiny.logits(model, inputs), tiny.logits(stock, inputs))


def with_small_update(weight_dtype):
    from paddleformers.peft import LoRAConfig, LoRAModel

    model = LoRAModel(build(tiny.formers_llama), LoRAConfig(target_modules=[".*_proj"], r=4))
    model.mark_only_lora_as_trainable()
    for name, parameter in model.named_parameters():
        if "lora" in name:
            parameter.set_value(np.random.default_rng(0).normal(0, 0.01, parameter.shape).astype("float32"))
    model.eval()
    return patched(model, weight_dtype)


@pytest.mark.parametrize("weight_dtype", ["bfloat16", "int8"])
def test_field_82_a_merge_keeps_an_update_that_rounding_would_erase(weight_dtype):
    model, inputs = with_small_update(weight_dtype), prompts(tiny.formers_llama)
    expected = tiny.logits(model, inputs)
    model.merge()
    assert_close(tiny.logits(model, inputs), expected)
    plain = model.restore_original_model()
    assert "not packed again" in str(pf.patch(plain, weight_dtype))
    assert_close(tiny.logits(plain, inputs), expected)


@pytest.mark.parametrize("weight_dtype", [None, "int8"])
def test_field_83_the_adapters_come_off_a_patched_model(weight_dtype):
    model, inputs = with_small_update(weight_dtype), prompts(tiny.formers_llama)
    model.disable_lora()
    expected = tiny.logits(model, inputs)
    assert_close(tiny.logits(model.restore_original_model(), inputs), expected)


def halve_in_place(x):
    return x.scale_(0.5)


LORA_SETTINGS = {
    "None for a flag": ("merged", lambda: None),
    "a tensor for a flag": ("disable_lora", lambda: paddle.to_tensor(True)),
    "dropout in place": ("lora_dropout", lambda: halve_in_place),
}


@pytest.mark.parametrize(("name", "value"), LORA_SETTINGS.values(), ids=LORA_SETTINGS)
def test_a_lora_layer_reads_its_settings_as_the_library_does(name, value):
    model, inputs = with_small_update(None), prompts(tiny.formers_llama)
    for layer in model.sublayers():
        if hasattr(layer, "lora_A"):
            layer.scaling = 300.0
            vars(layer).pop(name)
            setattr(layer, name, value())
    set_after_patch = tiny.logits(model, inputs)
    pf.unpatch(model)
    expected = tiny.logits(model, inputs)
    assert_close(set_after_patch, expected)
    assert_close(tiny.logits(patched(model), inputs), expected)


def freeze_all_but(model, part):
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = part not in name
    return model


@pytest.mark.parametrize("part", ["model.layers.1.self_attn.qkv_proj", "mlp_AR", "layers.1.self_attn.v_proj"])
def test_frozen_parameters_get_no_gradient(part):
    inputs = prompts(tiny.ocr_vl)
    # Nothing is frozen in the reference: with v_proj alone trainable, the stock model's gradient is wrong.
    expected = {name: x for name, x in gradients(build(tiny.ocr_vl), inputs).items() if part in name}
    assert_same_gradients(gradients(patched(freeze_all_but(build(tiny.ocr_vl), part)), inputs), expected)


def test_frozen_layers_keep_nothing_for_backward():
    model, inputs = patched(freeze_all_but(build(tiny.ocr_vl), "model.layers.1.")), prompts(tiny.ocr_vl)
    recorded = []
    for layer in (model.mlp_AR.linear_2, *model.model.layers):
        layer.register_forward_post_hook(
            lambda _, x, y: recorded.append(not (y[0] if isinstance(y, tuple) else y).stop_gradient)
        )
    gradients(model, inputs)
    assert recorded == [False, False, True]


@pytest.mark.parametrize("family", tiny.FORMERS)
def test_paddleformers_own_recompute(family):
    inputs, calls = prompts(family, PADDED) | {"use_cache": False}, []
    expected = gradients(build(family), inputs)
    model = patched(build(family))
    for layer in model.sublayers(include_self=True):
        if hasattr(layer, "config"):
            layer.config.recompute_granularity, layer.config.recompute_method = "full", "uniform"
            layer.config.recompute_num_layers = 1
    last = [layer for name, layer in model.named_sublayers() if name.endswith("model.layers.1")][-1]
    last.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_gradients(gradients(model, inputs), expected)
    assert len(calls) == 2


def test_paddleocr_vls_own_recompute():
    inputs = prompts(tiny.ocr_vl)
    expected = gradients(build(tiny.ocr_vl), inputs)
    model = patched(build(tiny.ocr_vl))
    config = model.config
    config.recompute, config.recompute_granularity = True, "full_attn"
    config.recompute_use_reentrant = False  # the other kind rejects the None that stock attention returns
    assert_same_gradients(gradients(model, inputs), expected)


@each_pair(tiny.FAMILIES + tiny.NEWER, "use_cache", [False, True])
def test_non_reentrant_recompute_of_a_whole_model(family, use_cache):
    inputs, model = prompts(family) | {"use_cache": use_cache}, patched(build(family))
    found = gradients(model, inputs, lambda *args: recompute(loss_of, *args, use_reentrant=False))
    assert_same_gradients(found, gradients(build(family), inputs))


def test_recompute_replays_attention_dropout():
    layer = patched(build(tiny.docbee, attention_dropout=0.5)).model.layers[0]
    layer.train()
    values, positions = paddle.randn([1, 9, 64]), paddle.arange(9).expand([3, 1, 9])

    def gradient(seed, call):
        paddle.seed(seed)
        x = values.detach()
        x.stop_gradient = False
        call(lambda x: layer(x, position_ids=positions)[0], x).square().sum().backward()
        return x.grad.numpy()

    expected = gradient(1, lambda function, x: function(x))
    assert_close(gradient(1, recompute), expected)
    assert np.abs(gradient(2, recompute) - expected).max() > 0.01


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.formers_llama])
def test_training_a_narrow_weight_is_an_error(family):
    model = patched(build(family), "bfloat16")
    with pytest.raises(ValueError, match=r"weight_dtype is 'bfloat16'.*cannot be trained"):
        gradients(model, prompts(family))


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.docbee2, tiny.formers_llama])
def test_gradients_pass_through_frozen_narrow_weights(family):
    model, inputs = freeze_all_but(build(family), "norm"), prompts(family)
    for parameter in model.parameters():
        parameter.set_value(parameter.astype("bfloat16").astype("float32"))
    expected = gradients(model, inputs)
    assert_same_gradients(gradients(patched(model, "bfloat16"), inputs), expected)
