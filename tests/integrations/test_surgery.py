"""The libraries' models with layers removed, added or grafted in."""

import paddle
import pytest
from paddle import nn

from tests.integrations import tiny
from tests.integrations.test_training import assert_same_gradients
from tests.integrations.tiny import assert_close, build, logits, patched, prompts

pytestmark = pytest.mark.integration


def gate_the_shared_expert_with_an_mlp(model):
    first = nn.Linear(64, 8)
    first.register_forward_post_hook(lambda _, __, y: nn.functional.normalize(y))  # over axis 1
    model.model.layers[0].mlp.shared_expert_gate = nn.Sequential(first, nn.ReLU(), nn.Linear(8, 1))


def skip_attention(model):
    block = model.model.layers[1]
    block.layer_type, block.self_attn = "skip", None


def add_an_unused_bias(model):
    experts = next(x for name, x in model.named_sublayers() if name.endswith("experts"))
    experts.bias = paddle.create_parameter([64], "float32")


def project_with_a_function(model):
    attention = model.model.vision_tower.layers[0].attn
    projection = attention._sub_layers.pop("qkv")
    attention.qkv = lambda x: 2 * projection(x)


@pytest.mark.parametrize("first", [True, False], ids=["changed first", "patched first"])
@pytest.mark.parametrize(
    ("family", "change"),
    [
        (tiny.formers_qwen3_next, gate_the_shared_expert_with_an_mlp),
        (tiny.formers_qwen3_next, skip_attention),
        (tiny.formers_qwen3_vl_moe, add_an_unused_bias),
        (tiny.chart2table, project_with_a_function),
    ],
)
def test_the_logits_are_stocks(family, change, first):
    stock, model, inputs = build(family), build(family), prompts(family) | {"use_cache": False}
    for each in (stock, model if first else patched(model)):
        paddle.seed(0)
        change(each)
        each.eval()
    assert_close(logits(patched(model) if first else model, inputs), logits(stock, inputs))


def test_a_grafted_block_gets_the_window_of_its_new_decoder():
    windows = {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 3}
    model, inputs = build(tiny.formers_qwen3_moe, **windows), prompts(tiny.formers_qwen3_moe)
    model.model.layers[0] = build(tiny.formers_qwen3).model.layers[0]
    expected = model.generate(**inputs, max_new_tokens=4, use_cache=False)[0].tolist()
    with tiny.engine_steps() as steps:
        found = patched(model).generate(**inputs, max_new_tokens=4, use_cache=False)[0].tolist()
    assert steps and found == expected


def set_qwen2s_window(model):
    model.model.has_sliding_layers, model.config.sliding_window = True, 3
    for block in model.model.layers:
        block.attention_type = "sliding_attention"


def set_qwen2s_head_layout(model):
    model.lm_head.transpose_y = False


@pytest.mark.parametrize("change", [set_qwen2s_window, set_qwen2s_head_layout])
def test_a_setting_of_another_family_is_ignored(change):
    model, inputs = build(tiny.formers_llama, vocab_size=128, hidden_size=128), prompts(tiny.formers_llama)
    change(model)
    expected = model.generate(**inputs, max_new_tokens=4, use_cache=False)[0].tolist()
    with tiny.engine_steps() as steps:
        found = patched(model).generate(**inputs, max_new_tokens=4, use_cache=False)[0].tolist()
    assert steps and found == expected


@pytest.mark.parametrize("has_biases", [True, False], ids=["biases", "a spare expert"])
def test_idle_experts_train_as_in_stock(has_biases):
    def step(change):
        model = build(tiny.formers_qwen3_moe, use_bias=has_biases, mlp_bias=has_biases, num_experts=32)
        if not has_biases:
            model.model.layers[1].mlp.experts.append(
                build(tiny.formers_qwen3_moe).model.layers[1].mlp.experts[0]
            )
        change(model)
        model.train()
        y = model(**prompts(tiny.formers_qwen3_moe), use_cache=False, return_dict=True).logits
        y.square().mean().backward()
        return y.numpy(), {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}

    found, expected = step(patched), step(lambda _: None)
    assert_close(found[0], expected[0])
    assert_same_gradients(found[1], expected[1])
