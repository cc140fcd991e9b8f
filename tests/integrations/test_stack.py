"""A known stack checks its blocks' guards together, and still notices every change."""

import copy

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.integrations.verify.case import Verified
from tests.integrations import tiny
from tests.integrations.tiny import assert_close, build, logits, patched, prompts

pytestmark = pytest.mark.integration
FAMILY = tiny.formers_llama


def rescale(model):
    model.model.layers[1].self_attn.scaling *= 3


def layers_checked_alone(model, monkeypatch):
    checked, holds = [], Verified.holds
    with monkeypatch.context() as context:
        context.setattr(Verified, "holds", lambda self, layer: checked.append(layer) or holds(self, layer))
        logits(model, prompts(FAMILY))
    return checked


def test_blocks_are_not_checked_twice(monkeypatch):
    model = patched(build(FAMILY))
    logits(model, prompts(FAMILY))
    assert layers_checked_alone(model, monkeypatch) == []
    model.model.layers[0].register_forward_pre_hook(lambda *_: None)
    assert model.model.layers[1] in layers_checked_alone(model, monkeypatch)


def a_hook_on_a_skipped_part(model):
    model.model.layers[1].mlp.register_forward_post_hook(lambda _, inputs, y: y * 2)


def a_hook_that_changes_a_later_block(path):
    return lambda model: dict(model.named_sublayers())[path].register_forward_pre_hook(
        lambda *_: rescale(model)
    )


def a_forward_that_changes_a_later_block(model):
    first = model.model.layers[0]
    forward = first.forward
    first.forward = lambda *a, **k: rescale(model) or forward(*a, **k)


def a_block_that_is_patched_again_and_changed_back(model):
    block, scaling = model.model.layers[1], model.model.layers[1].self_attn.scaling
    rescale(model)
    if "forward" in vars(block):
        pf.patch(block, verbose=False)
    block.self_attn.scaling = scaling


def a_borrowed_forward(model):
    first, second = model.model.layers
    second.mlp.forward = first.mlp.forward


def a_hook_that_overwrites_the_mask(model):
    def overwrite(_, args, kwargs):
        mask = kwargs["attention_mask"] if "attention_mask" in kwargs else args[1]
        mask.set_value(paddle.zeros_like(mask))

    model.model.layers[1].register_forward_pre_hook(overwrite, with_kwargs=True)


def another_epsilon_in_the_last_norm(model):
    model.model.norm.variance_epsilon = 1.0


def a_hook_that_changes_the_last_norm(model):
    model.model.norm.register_forward_pre_hook(lambda *_: another_epsilon_in_the_last_norm(model))


HOOKED = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.0.mlp.up_proj"]


@pytest.mark.parametrize(
    "change",
    [
        *(rescale, a_hook_on_a_skipped_part, a_forward_that_changes_a_later_block),
        *(a_borrowed_forward, a_hook_that_overwrites_the_mask),
        *(another_epsilon_in_the_last_norm, a_hook_that_changes_the_last_norm),
        *(a_block_that_is_patched_again_and_changed_back, *map(a_hook_that_changes_a_later_block, HOOKED)),
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_a_change_between_two_calls_is_noticed(change, copied):
    stock, model, inputs = build(FAMILY), patched(build(FAMILY)), prompts(FAMILY)
    logits(model, inputs)
    model = copy.deepcopy(model) if copied else model
    change(stock)
    change(model)
    assert_close(logits(model, inputs), logits(stock, inputs))


def test_to_static_of_the_stack_alone():
    model, inputs = build(tiny.qwen2), prompts(tiny.qwen2)
    expected = logits(model, inputs)
    paddle.jit.to_static(patched(model).qwen2, backend=None)
    assert_close(logits(model, inputs), expected)
