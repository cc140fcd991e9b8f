"""Every field of both libraries' GenerationConfig gives what it gives in the stock model."""

import sys
from functools import cache

import numpy as np
import paddle
import pytest

from tests.integrations import tiny
from tests.integrations.test_generate import assert_same, assert_same_when_patched, run
from tests.integrations.test_logits import BATCH
from tests.integrations.tiny import build, patched, prompts

pytestmark = pytest.mark.integration
each_library = pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])

ENGINE, LOOP = True, False
BEAMS = {"decode_strategy": "beam_search", "num_beams": 4}
GROUPS = BEAMS | {"num_beam_groups": 2}
ONE_DRAW = {"decode_strategy": "sampling", "top_k": 1}
# For each field: calls that set it, and where they run. An `eos_token_id` of "early" ends one row early.
FIELDS = {
    "max_new_tokens": [({"max_new_tokens": 3}, ENGINE), ({"max_new_tokens": 0}, LOOP)],
    "max_length": [({"max_length": 4, "max_new_tokens": 20}, ENGINE)],
    "min_new_tokens": [({"min_new_tokens": 4, "eos_token_id": "early"}, LOOP)],
    "min_length": [({"min_length": 4, "eos_token_id": "early"}, LOOP)],
    "trunc_input": [({"trunc_input": False}, ENGINE)],
    "decode_strategy": [(ONE_DRAW, ENGINE), (BEAMS, LOOP)],
    "temperature": [({"temperature": 0.3}, ENGINE), ({"temperature": 0.3} | ONE_DRAW, ENGINE)],
    "top_k": [({"top_k": 3}, ENGINE)],
    "top_p": [(ONE_DRAW | {"top_k": k, "top_p": p}, ENGINE) for k in (0, 50) for p in (0.0, 1e-4)],
    "repetition_penalty": [
        ({"repetition_penalty": 0.01}, ENGINE),
        ({"repetition_penalty": 3.0, "no_repeat_ngram_size": 2} | ONE_DRAW, ENGINE),
        ({"repetition_penalty": 3.0} | BEAMS, LOOP),
    ],
    "no_repeat_ngram_size": [({"no_repeat_ngram_size": 2}, ENGINE)],
    "forced_bos_token_id": [({"forced_bos_token_id": 9}, LOOP)],
    "forced_eos_token_id": [({"forced_eos_token_id": 9}, LOOP)],
    "num_beams": [({"num_beams": 2}, ENGINE)],
    "num_beam_groups": [(GROUPS, LOOP), (GROUPS | {"repetition_penalty": 2.0}, LOOP)],  # field case 106
    "diversity_rate": [({"diversity_rate": 2.0} | GROUPS, LOOP), ({"diversity_rate": 2.0}, ENGINE)],
    "length_penalty": [({"length_penalty": 3.0, "eos_token_id": "early"} | BEAMS, LOOP)],
    "early_stopping": [({"early_stopping": True, "eos_token_id": "early"} | BEAMS, LOOP)],
    "use_cache": [({"use_cache": False}, ENGINE)],
    "num_return_sequences": [({"num_return_sequences": 2} | x, x is ONE_DRAW) for x in (ONE_DRAW, BEAMS)],
    "pad_token_id": [({"pad_token_id": 99, "eos_token_id": "early"}, ENGINE)],
    "bos_token_id": [({"bos_token_id": 9}, ENGINE)],
    "eos_token_id": [({"eos_token_id": "early"}, ENGINE)],
    "decoder_start_token_id": [({"decoder_start_token_id": 9}, ENGINE)],
    "use_fast": [({"use_fast": True}, ENGINE)],
    "use_fp16_decoding": [({"use_fp16_decoding": True}, ENGINE)],
    "fast_ptq_sampling": [({"fast_ptq_sampling": True}, LOOP)],
}
METADATA = {"_from_model_config", "paddleformers_version", "paddlenlp_version"}


@cache
def pair(family):
    return build(family), patched(build(family))


@each_library
def test_no_field_is_missing(family):
    library = sys.modules[type(pair(family)[0]).greedy_search.__module__]
    assert vars(library.GenerationConfig()).keys() - METADATA == FIELDS.keys()


@each_library
@pytest.mark.parametrize("field", FIELDS)
def test_field(family, field):
    (stock, model), inputs = pair(family), prompts(family, BATCH)
    for options, on_engine in FIELDS[field]:
        if "eos_token_id" in options:
            options = options | {"eos_token_id": run(stock, inputs)[0][0, 2].item()}
        found = run(model, inputs, **options)
        assert_same(found, run(stock, inputs, **options))
        assert bool(found[2]) == on_engine


@each_library
@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.7},
        {"top_p": 0.2},
        {"top_p": 0.5, "top_k": 0},
        {"top_p": 0.3, "top_k": 9, "temperature": 0.05},
    ],
    ids=str,
)
def test_field_102_sampling_has_the_librarys_distribution(family, options, monkeypatch):
    model, draws, given = build(family), 3000, []
    model.lm_head.weight.set_value(model.lm_head.weight * 0.02)  # nearly equal logits
    inputs = {"input_ids": paddle.to_tensor([[11]]), "attention_mask": paddle.to_tensor([[1]])}
    options = options | {"decode_strategy": "sampling", "max_new_tokens": 1}
    with monkeypatch.context() as context:
        context.setattr(paddle, "multinomial", lambda x: given.append(x.numpy()[0]) or x.argmax(1, True))
        run(model, inputs, **options)
    expected = draws * given[0] / given[0].sum()
    paddle.seed(0)
    ids, _, steps = run(patched(model), inputs, **options, num_return_sequences=draws)
    counts = np.bincount(ids.numpy()[:, 0], minlength=len(expected))
    assert steps and ((counts > 0) == (expected > 0)).all()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


@each_library
@pytest.mark.parametrize("options", [{"no_repeat_ngram_size": 2}, {"repetition_penalty": 50.0}], ids=str)
def test_field_103_padding_is_part_of_the_history(family, options):
    def inputs(*padding):
        mask = [0] * len(padding) + [1, 1]
        return {"input_ids": paddle.to_tensor([[*padding, 3, 4]]), "attention_mask": paddle.to_tensor([mask])}

    token = run(build(family), inputs())[0][0, 0].item()
    assert assert_same_when_patched(build(family), inputs(4, token), **options)[0, 0] != token


def test_a_ban_on_every_token_is_the_librarys():
    model, inputs = build(tiny.qwen2), {"input_ids": paddle.arange(128)[None]}
    inputs["attention_mask"] = paddle.ones([1, 128], "int64")
    assert_same_when_patched(model, inputs, no_repeat_ngram_size=1, max_new_tokens=1)


@each_library
def test_field_106_nested_eos_token_id(family):
    model, inputs = build(family), prompts(family, BATCH)
    free = run(model, inputs)[0].tolist()
    eos = [[free[0][1]], [free[1][2], free[1][2]]]
    ids = assert_same_when_patched(model, inputs, eos_token_id=eos, pad_token_id=0)
    assert not ids[0, 2:].any() and not ids[1, 3:].any() and free[0][2] and free[1][3]
