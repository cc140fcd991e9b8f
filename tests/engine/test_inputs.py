"""Specs, weights and requests as users write them, and their refusals."""

import dataclasses

import numpy as np
import paddle
import pytest

from paddle_fusion.engine import DecoderSpec, Engine, Request
from tests.engine import tiny

LLAMA = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 99, "num_hidden_layers": 3}
ROWS = np.zeros((2, tiny.HIDDEN))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "the prompt has 0 tokens; expected at least one"),
        ([1] * 1024, {}, "the prompt has 1024 tokens; expected fewer than 1024"),
        ([1, 61], {}, r"ids holds 61; expected values in \[0, 61\)"),
        ([-1], {}, "ids holds -1"),
        ([[1, 2]], {}, r"ids has shape \[1, 2\]; expected \[any\]"),
        ([1.5], {}, "ids holds float64; expected integers"),
        ("text", {}, "ids holds <U4"),
        ([1, 2], {"attention_mask": [1]}, r"attention_mask has shape \[1\]; expected \[2\]"),
        ([1, 2], {"attention_mask": [0, 0]}, "the prompt has 0 tokens"),
        ([1, 2], {"position_ids": [[0, 1]] * 2}, r"expected \[2\] or \[1, 2\] or \[3, 2\]"),
        ([1, 2], {"position_ids": [0, -1]}, "position_ids holds -1"),
        ([1, 7], {"image_token": 7}, "1 image token.*expected embeddings"),
        ([1, 7], {"image_token": 7, "embeddings": ROWS}, "expected .1, 40., one row for each image token"),
        ([1], {"embeddings": ROWS}, "one row for each id"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([1], {"stop_tokens": 2}, "stop_tokens is 2; expected a list"),
        ([1], {"stop_tokens": "</s>"}, "an entry of stop_tokens is '<'"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_p": 1.5}, "top_p is 1.5; expected at most 1"),
        ([1], {"seed": 0.5}, "seed is 0.5"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty is 0"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_request_is_refused_and_leaves_nothing(ids, options, message):
    engine = tiny.tiny_engine()
    options = {name: tiny.tensor(x) if x is ROWS else x for name, x in options.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        engine.submit(Request(ids, **options))
    assert engine.step() == [] and engine.pages_in_use == 0


def test_ids_may_be_a_list_an_array_or_a_tensor():
    forms = [[3, 4], (3, 4), range(3, 5), np.array([3, 4], "uint8"), paddle.to_tensor([3, 4], "int32")]
    limit = np.int64(3)
    found = tiny.tiny_engine().generate(Request(ids, max_new_tokens=limit) for ids in forms)
    assert [g.tokens for g in found] == [tiny.exact_answer(Request([3, 4], max_new_tokens=3))] * len(forms)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_heads": 4}, "the spec has 4 heads; expected a divisor of the 6"),
        ({"num_kv_heads": 3}, r"layers\[0\].qkv has .*\(40, 160, None\); expected \(40, 192, None\)"),
        ({"hidden_size": 48}, r"embedding has shape \[61, 40\]"),
        ({"windows": [4]}, "windows has 1 entries; expected 2"),
        ({"rope": {"dim": 18}}, "rope turns 18 channels"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Engine(tiny.tiny_spec(**changes), tiny.tiny_weights())


def test_a_layer_of_another_kind_is_refused():
    weights = dataclasses.replace(tiny.tiny_weights(), head=paddle.nn.Linear(40, 61))
    with pytest.raises(TypeError, match="head is a Linear; expected a FusedLinear"):
        Engine(tiny.tiny_spec(), weights)


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "Llama", "hidden_act": "SiLU", "sliding_window": 8}, None),
        ({"model_type": "mistral", "sliding_window": 8}, (7, 7, 7)),
        ({"model_type": "qwen2", "sliding_window": 8}, None),
        (
            {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2},
            (None, None, 7),
        ),
        (
            {"sliding_window": 8, "layer_types": ["sliding_attention", *["full_attention"] * 2]},
            (7, None, None),
        ),
    ],
)
def test_from_config(fields, windows):
    spec = DecoderSpec.from_config(LLAMA | {"rope_theta": 5.0} | fields)
    assert (spec.num_kv_heads, spec.head_dim, spec.max_length, spec.rope["base"]) == (4, 16, 99, 5.0)
    assert spec.windows == windows


@pytest.mark.parametrize("field", [{"model_type": "mamba"}, {"hidden_act": "gelu"}, {"hidden_size": None}])
def test_from_config_refuses_what_the_engine_would_not_obey(field):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(field))} is"):
        DecoderSpec.from_config(LLAMA | field)
