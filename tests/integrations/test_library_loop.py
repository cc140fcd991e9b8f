"""The library's loop takes over from the engine, and is sped up, without a user's code noticing."""

import copy

import paddle
import pytest

from paddle_fusion.integrations.forms import attention, past
from paddle_fusion.integrations.generation.path import stacks_in
from tests.integrations import tiny
from tests.integrations.test_generate import assert_same, run
from tests.integrations.test_generation_path import formers, replace, subclass
from tests.integrations.test_logits import BATCH
from tests.integrations.tiny import build, patched, prompts

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
@pytest.mark.parametrize("watcher", [None, "hook", "norm's hook", "norm", "subclass", "processor"])
def test_caches_grow_in_place_only_where_nothing_watches(family, watcher, monkeypatch):
    model, inputs, caches = patched(build(family)), prompts(family, BATCH), []
    expected = run(build(family), inputs, min_new_tokens=6)
    if watcher == "hook":
        model.register_forward_post_hook(lambda *_: None)
    (stack,) = stacks_in(model).values()
    if watcher == "norm's hook":
        stack.norm.register_forward_post_hook(lambda *_: None)
    if watcher == "norm":
        subclass(stack.norm, "forward", lambda stock: stock)
    if watcher == "subclass":
        subclass(model, "adjust_logits_during_generation", lambda stock: stock)
    if watcher == "processor":  # it could call the model, and keep the pasts

        def with_ours(stock):
            return lambda *a, **k: (found := stock(*a, **k)).append(lambda ids, logits: logits) or found

        model.get_logits_processor = with_ours(model.get_logits_processor)
    replace(monkeypatch, past, "KVCache", lambda stock: lambda *a, **k: caches.append(1) or stock(*a, **k))
    assert_same(run(model, inputs, min_new_tokens=6), expected)
    assert len(caches) == tiny.TEXT["num_hidden_layers"] * (6 if watcher else 1)


def test_a_cache_of_the_callers_ends_as_in_stock():
    family, caches = tiny.formers_ernie, []
    for model in (build(family), patched(build(family))):
        caches.append(formers("transformers.cache_utils").DynamicCache())
        run(model, prompts(family), past_key_values=caches[-1])
    stock, ours = (x.layers[1].keys for x in caches)
    tiny.assert_close(ours.numpy(), stock.numpy())
    assert ours.is_contiguous()


def test_a_cache_of_the_callers_is_contiguous_after_an_interrupt(monkeypatch):
    model, cache = patched(build(tiny.formers_ernie)), formers("transformers.cache_utils").DynamicCache()
    steps = iter(range(5))

    def interrupted(stock):
        def pair_of(*args):
            if next(steps, None) is None:
                raise KeyboardInterrupt
            return stock(*args)

        return pair_of

    replace(monkeypatch, attention, "pair_of", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(model, prompts(tiny.formers_ernie), past_key_values=cache)
    assert [x.keys.is_contiguous() and x.values.is_contiguous() for x in cache.layers] == [True, True]


def reverse_the_head(model):
    model.lm_head = copy.deepcopy(model.lm_head)
    model.lm_head.weight.set_value(-model.lm_head.weight)


def reverse_the_logits(model):
    model.register_forward_post_hook(lambda _, __, outputs: setattr(outputs, "logits", -outputs.logits))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("change", [reverse_the_head, reverse_the_logits])
def test_a_processor_changes_the_model_between_steps(change, use_cache):
    family, found = tiny.formers_llama, []
    for model in (build(family), patched(build(family))):
        steps = iter(range(6))

        def processor(ids, logits, model=model, steps=steps):
            if next(steps) == 1:
                change(model)
            return logits

        processors = formers("generation.logits_process").LogitsProcessorList([processor])
        model.get_logits_processor = lambda processors=processors, **_: processors
        found.append(run(model, prompts(family), use_cache=use_cache))
    assert_same(*found)


def hook_the_last_norm(model):
    if not (norm := model.model.language_model.norm)._forward_post_hooks:
        norm.register_forward_post_hook(lambda _, inputs, y: -y)


def steer_a_block(model):
    """Each call adds a hook."""
    model.model.language_model.layers[0].mlp.register_forward_post_hook(lambda _, inputs, y: -4 * y)


def subclass_the_embedding(model):
    subclass(model.model.language_model.embed_tokens, "forward", lambda stock: stock)
    steer_a_block(model)


def overwrite_the_head(model):
    weight = model.lm_head.weight
    weight.set_value(paddle.arange(weight.size, dtype="float32").sin().reshape(weight.shape))


@pytest.mark.parametrize(
    "change", [hook_the_last_norm, steer_a_block, subclass_the_embedding, overwrite_the_head]
)
def test_a_tower_changes_the_decoder_during_generate(change):
    def tokens(model, change):
        model.model.visual.register_forward_post_hook(lambda *_: change(model))
        return model.generate(**prompts(family), max_new_tokens=4)[0].tolist()

    family = tiny.formers_qwen2_5_vl
    expected = tokens(build(family), change)
    assert tokens(build(family), lambda _: None) != expected == tokens(patched(build(family)), change)


@pytest.mark.parametrize("family", [tiny.formers_glm_ocr, tiny.formers_qwen2_5_vl, tiny.ocr_vl])
def test_a_tower_does_not_run_again_when_its_inputs_turn_out_not_to_suit_the_engine(family):
    inputs, found = prompts(family), []
    inputs["token_type_ids"] = paddle.zeros_like(inputs["input_ids"])
    for model in (build(family), patched(build(family))):
        calls = []
        tower = next(x for name, x in model.named_sublayers() if name.endswith("visual"))
        tower.register_forward_post_hook(lambda *_, calls=calls: calls.append(1))
        found.append((*run(model, inputs, max_new_tokens=3), len(calls)))
    assert_same(*found)
    assert found[0][2:] == found[1][2:]


def test_scores_have_a_gradient_for_a_tensor_that_a_hook_brings_in():
    def gradient(model):
        inputs, shift = prompts(family), paddle.zeros([1])
        shift.stop_gradient = False
        for parameter in model.parameters():
            parameter.stop_gradient = True
        model.model.visual.register_forward_pre_hook(lambda _, args: (args[0] + shift, *args[1:]))
        processors = formers("generation.logits_process").LogitsProcessorList()
        ids = inputs.pop("input_ids")
        _, scores = model.greedy_search(ids, processors, ids.shape[1] + 2, 0, 2, **inputs)
        return paddle.grad(scores.sum(), shift)[0].numpy()

    family = tiny.formers_qwen2_5_vl
    tiny.assert_close(gradient(patched(build(family))), gradient(build(family)))


@paddle.no_grad()
def test_a_processor_without_a_dict():
    def tokens(model):
        processor = type("Negate", (), {"__slots__": (), "__call__": lambda _, ids, logits: -logits})()
        return model.greedy_search(paddle.to_tensor([[11, 12, 13]]), processor, 6, 0, 2)[0].tolist()

    assert tokens(patched(build(tiny.formers_llama))) == tokens(build(tiny.formers_llama))
