"""A model whose generation path is not all known code keeps its own answer, in the library's loop."""

import copy
import sys
import weakref
from importlib import import_module

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.integrations.serving import fused_forward
from paddle_fusion.nn.penalty import RepetitionPenalty
from tests.integrations import tiny
from tests.integrations.test_generate import assert_same, assert_same_when_patched, run
from tests.integrations.test_logits import BATCH
from tests.integrations.tiny import build, patched, prompts

pytestmark = pytest.mark.integration
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
OPTIONS = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 3}


def subclass(layer, name, make):
    base = type(layer)
    layer.__class__ = type(base.__name__, (base,), {name: make(getattr(base, name))})


def replace(monkeypatch, owner, name, make):
    monkeypatch.setattr(owner, name, make(getattr(owner, name)))


def formers(module):
    return import_module(f"paddleformers.{module}")


def field_101_banned_ids(model, _):
    subclass(
        model, "adjust_logits_during_generation", lambda _: lambda self, x: x - 99 * (x > 0.5).astype(x.dtype)
    )


def field_101_cropped_context(model, _):
    def make(stock):
        return lambda self, ids, **_: stock(self, ids[:, -4:])

    subclass(model, "prepare_inputs_for_generation", make)


def logits_of_every_position(model, _):
    subclass(model.lm_head, "forward", lambda stock: lambda self, x: stock(self, x).cumsum(1))


def method_of_the_instance(model, _):
    model.adjust_logits_during_generation = lambda x: -x


def method_of_the_mixin(model, monkeypatch):
    mixin = formers("generation.utils").GenerationMixin
    monkeypatch.setattr(mixin, "adjust_logits_during_generation", lambda self, x: -x)


def paddles_function_as_a_method(model, monkeypatch):
    monkeypatch.setattr(type(model), "adjust_logits_during_generation", staticmethod(paddle.tanh))


def paddles_function_on_the_instance(model, _):
    model.adjust_logits_during_generation = paddle.nn.functional.silu


def known_function_in_another_place(model, monkeypatch):
    module, masks = sys.modules[type(model).__module__], formers("transformers.masking_utils")
    sliding = masks.create_sliding_window_causal_mask_and_row_indices
    monkeypatch.setattr(module, "create_causal_mask_and_row_indices", sliding)
    model.config.sliding_window, model.config.layer_types = 3, ["full_attention"] * 2


def scaled_embedding(model, _):
    subclass(model.model.embed_tokens, "forward", lambda stock: lambda self, ids: stock(self, ids) * 3)


def other_frequencies(model, _):
    model.model.rotary_emb.inv_freq[0] *= 1.1


def scaled_tables(model, _):
    model.model.rotary_emb.attention_scaling = 2.0


def bidirectional(model, _):
    model.model._prepare_decoder_attention_mask = lambda *a, **k: paddle.zeros([1, 1, 1, 1])


def mask_maker(model, monkeypatch):
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(
        module, "create_causal_mask_and_row_indices", lambda **_: (paddle.zeros([1] * 4), None)
    )


def cache_class(model, monkeypatch):
    entry = formers("transformers.cache_utils").DynamicLayer
    replace(monkeypatch, entry, "update", lambda stock: lambda self, k, v, *a: stock(self, k, v * 2, *a))


def processor_class(model, monkeypatch):
    penalty = formers("generation.logits_process").RepetitionPenaltyLogitsProcessor
    monkeypatch.setattr(penalty, "__call__", lambda self, ids, logits: -logits)


def stopping_class(model, monkeypatch):
    monkeypatch.setattr(
        formers("generation.stopping_criteria").MaxLengthCriteria, "__call__", lambda *_: True
    )


@pytest.mark.parametrize(
    "deviate",
    [
        *(field_101_banned_ids, field_101_cropped_context, logits_of_every_position, method_of_the_instance),
        *(method_of_the_mixin, scaled_embedding, other_frequencies, scaled_tables, bidirectional, mask_maker),
        *(paddles_function_as_a_method, paddles_function_on_the_instance, known_function_in_another_place),
        *(cache_class, processor_class, stopping_class),
    ],
)
@pytest.mark.parametrize("after_patching", [False, True])
def test_a_model_that_deviates_keeps_its_answer(deviate, after_patching, monkeypatch):
    stock, model, inputs = build(tiny.formers_llama), build(tiny.formers_llama), prompts(tiny.formers_llama)
    plain = run(stock, inputs, **OPTIONS)
    with monkeypatch.context() as context:
        deviate(stock, context)
        expected = run(stock, inputs, **OPTIONS)
    assert expected[1].item() != plain[1].item()
    assert not after_patching or run(patched(model), inputs, **OPTIONS)[2]
    deviate(model, monkeypatch)
    assert after_patching or "generate uses the library's decoding loop: " in str(pf.patch(model))
    found = run(model, inputs, **OPTIONS)
    assert_same(found, expected)
    assert found[2] == 0


@pytest.mark.parametrize(
    ("family", "edit", "on_engine"),
    [
        (
            tiny.qwen2,
            lambda x: x.qwen2.layers[1].self_attn.rotary_emb.cos_cached.__setitem__((0, 17), 0),
            False,
        ),
        (tiny.docbee, lambda x: x.model.layers[1].self_attn.rotary_emb.inv_freq.scale_(2), False),
        (tiny.ocr_vl, lambda x: setattr(x.config, "num_hidden_layers", 1), False),
        (
            tiny.formers_glm_ocr,
            lambda x: setattr(x.model.language_model.rotary_emb, "mrope_section", [4, 2, 2]),
            False,
        ),
        (tiny.formers_gemma3, lambda x: x.model.embed_tokens.embed_scale.scale_(0.1), True),
        (tiny.formers_gemma3, lambda x: setattr(x.config, "final_logit_softcapping", 0.5), True),
    ],
    ids=["table", "inv_freq", "blocks", "sections", "embed_scale", "cap"],
)
def test_a_value_that_is_edited_between_calls(family, edit, on_engine):
    stock, model, inputs = build(family), patched(build(family)), prompts(family)
    before = run(model, inputs)
    for x in (stock, model):
        edit(x)
    found = run(model, inputs)
    assert_same(found, run(stock, inputs))
    assert before[2] and bool(found[2]) == on_engine and abs(found[1] - before[1]) > 1e-4


@pytest.mark.parametrize(
    ("family", "options", "on_engine"),
    [
        (tiny.formers_gemma3, {"_attn_implementation": "sdpa"}, True),  # which ignores the layer's scale
        (tiny.formers_llama, {"final_logit_softcapping": 0.5}, True),  # which only Gemma reads
        (tiny.formers_llama, {"sliding_window": 4}, False),  # which only its cache reads
        (tiny.formers_llama, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, False),
        (tiny.formers_llama, {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, True),
        (tiny.formers_qwen2_5_vl, WINDOW, True),  # which keeps no cache to fall out of step
        (tiny.docbee, {"rope_scaling": tiny._mrope("mrope", (4, 4))}, False),
        (tiny.docbee, {"rope_scaling": tiny._mrope("mrope", (1, 2, 1, 4))}, False),
    ],
    ids=["sdpa", "cap", "window", "dynamic", "yarn", "uncached", "two sections", "four sections"],
)
def test_settings_mean_what_they_do_in_the_library(family, options, on_engine):
    assert_same_when_patched(build(family, **options), prompts(family), on_engine)


@pytest.mark.parametrize("family", [tiny.formers_qwen3, tiny.formers_qwen3_moe, tiny.formers_phi3])
def test_windows(family):
    window = WINDOW | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    model = build(family, **window, num_hidden_layers=3)
    assert model.model.has_sliding_layers
    assert_same_when_patched(model, prompts(family, BATCH), use_cache=False)


def parameter(values):
    return paddle.create_parameter(
        values.shape, values.dtype, default_initializer=paddle.nn.initializer.Assign(values.numpy())
    )


def a_pruned_router(model):
    router = model.model.layers[1].mlp.gate
    router.weight = parameter(router.weight[:, :4].clone())


def a_spare_expert(model):
    experts = model.model.layers[1].mlp.experts
    experts.append(copy.deepcopy(experts[0]))


def a_row_as_the_heads_bias(model):
    model.lm_head.bias = parameter(paddle.linspace(0, 1, model.config.vocab_size)[None])


def one_gain_for_all_channels(model):
    model.model.norm.weight = parameter(paddle.full([1], 2.0))


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        (tiny.formers_qwen3_moe, a_pruned_router),
        (tiny.formers_qwen3_moe, a_spare_expert),
        (tiny.formers_llama, a_row_as_the_heads_bias),
        (tiny.formers_llama, one_gain_for_all_channels),
    ],
)
def test_weights_of_a_shape_that_the_engine_refuses(family, edit):
    edit(model := build(family))
    assert "generate uses the library's decoding loop" in str(pf.patch(copy.deepcopy(model)))
    assert_same_when_patched(model, prompts(family), on_engine=False)


def test_blocks_that_share_an_entry_of_the_cache():
    model = build(tiny.formers_llama)
    model.model.layers[1].self_attn.layer_idx = 0
    assert "decoding loop: its blocks do not each have their own entry" in str(pf.patch(model))


def test_our_penalty_keeps_the_engine():
    model, inputs = patched(build(tiny.qwen2)), prompts(tiny.qwen2)
    with RepetitionPenalty(5.0).applied_to(model):
        found = run(model, inputs)
    assert_same(found, run(build(tiny.qwen2), inputs, repetition_penalty=5.0))
    assert found[2]


def test_positions_too_large_for_the_engine():
    inputs = prompts(tiny.formers_llama)
    inputs["position_ids"] = 2**31 + paddle.ones_like(inputs["input_ids"]).cumsum(1)
    assert_same_when_patched(build(tiny.formers_llama), inputs, on_engine=False)


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.docbee2, tiny.formers_qwen2_5_vl, tiny.formers_glm_ocr])
def test_generate_leaves_the_models_rope_deltas_as_in_stock(family):
    def deltas(model):
        run(model, prompts(family))
        held = (getattr(x, "rope_deltas", None) for x in model.sublayers(include_self=True))
        return [None if x is None else x.tolist() for x in held]

    assert deltas(patched(build(family))) == deltas(build(family))


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.formers_ocr_vl])
def test_generate_leaves_the_contexts_rope_deltas_as_in_stock(family, padding):
    def deltas(model):
        inputs = prompts(family)
        for name in ("input_ids", "attention_mask"):
            inputs[name] = paddle.concat([paddle.zeros_like(inputs[name])[:, :padding], inputs[name]], 1)
        run(model, inputs)
        return model.rope_deltas_var.get().dtype, model.rope_deltas_var.get().tolist()

    assert deltas(patched(build(family))) == deltas(build(family))


def test_a_bias_that_the_head_does_not_add():
    stock, model = build(tiny.docbee), patched(build(tiny.docbee))
    for x in (stock, model):
        x.lm_head.bias = paddle.arange(x.lm_head.weight.shape[1], dtype="float32")
    assert_same(run(model, prompts(tiny.docbee)), run(stock, prompts(tiny.docbee)))


def test_a_hook_on_a_projection_of_relative_attention_sees_its_grid():
    def hooked_logits(model):
        qkv = next(x for name, x in model.named_sublayers() if name.endswith("attn.qkv"))
        qkv.register_forward_post_hook(lambda layer, x, y: y[:, :, :, :] - y.mean(1, keepdim=True))
        return tiny.logits(model, prompts(tiny.chart2table))

    tiny.assert_close(hooked_logits(patched(build(tiny.chart2table))), hooked_logits(build(tiny.chart2table)))


def other_eps(block):
    block.post_feedforward_layernorm.eps = 1e-2


def new_norm(block):
    block.post_feedforward_layernorm = type(block.input_layernorm)(
        block.input_layernorm.weight.shape[0], eps=3e-6
    )


def wrapped_router(block):
    block.mlp.gate = paddle.nn.Sequential(block.mlp.gate)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        (tiny.formers_gemma3, other_eps),
        (tiny.formers_gemma3, new_norm),
        (tiny.formers_qwen3_moe, wrapped_router),
    ],
)
def test_a_copy_that_is_changed_before_its_first_call(family, change):
    stock, model = build(family), copy.deepcopy(patched(build(family)))
    for x in (stock, model):
        change(x.model.layers[1])
    tiny.assert_close(tiny.logits(model, prompts(family)), tiny.logits(stock, prompts(family)))
    assert [fused_forward(x).verified(x) is not None for x in model.model.layers][:2] == [True, False]


def test_heads_that_are_pruned_in_place():
    def pruned_logits(model):
        tiny.logits(model, prompts(tiny.formers_llama))
        attention = model.model.layers[0].self_attn
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
            linear.weight.data = linear.weight[:, : linear.weight.shape[1] // 2].clone()
        attention.o_proj.weight.data = attention.o_proj.weight[: attention.q_proj.weight.shape[1]].clone()
        attention.num_heads //= 2
        attention.num_key_value_heads //= 2
        return tiny.logits(model, prompts(tiny.formers_llama))

    tiny.assert_close(
        pruned_logits(patched(build(tiny.formers_llama))), pruned_logits(build(tiny.formers_llama))
    )


def test_packing_frees_the_parameters_before_any_call():
    model = build(tiny.formers_llama)
    old = weakref.ref(model.model.layers[0].mlp.down_proj.weight)
    patched(model, "int8")
    assert old() is None


def hold_computed(layer, name, compute):
    weight = compute(layer._parameters.pop(name))
    weight.is_distributed = False  # which the libraries' heads read
    setattr(layer, name, weight)


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama, tiny.formers_qwen3_moe])
@pytest.mark.parametrize(
    "compute", [lambda x: x * 1.1, lambda x: (x.T * 1.1).contiguous().T], ids=["product", "view"]
)
def test_weights_that_are_computed_from_the_parameters(family, compute):
    stock, model, inputs = build(family), build(family), prompts(family)
    for layer in (*stock.sublayers(), *model.sublayers()):
        for name, parameter in list(layer._parameters.items()):
            if parameter is not None:
                hold_computed(layer, name, compute)
    assert_same(run(patched(model), inputs), run(stock, inputs))


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
def test_a_weight_that_is_replaced_by_a_computed_one_after_patching(family):
    stock, model, inputs = build(family), patched(build(family)), prompts(family)
    for name, layer in (*stock.named_sublayers(), *model.named_sublayers()):
        if name.endswith(("q_proj", "down_proj", "lm_head")):
            hold_computed(layer, "weight", lambda x: x * 1.5)
    assert_same(run(model, inputs), run(stock, inputs))
