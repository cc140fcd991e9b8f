"""Patched logits equal stock logits, on the libraries' real classes."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.integrations.generation import path
from tests.integrations import tiny
from tests.integrations.pairs import each_pair, on_each_backend
from tests.integrations.tiny import assert_close, build, generate, logits, patched, prompts

pytestmark = pytest.mark.integration

ONE, TWO_IMAGES = (((4, 6),),), (((6, 10), (2, 4)),)
BATCH = (((2, 2),), ((6, 10), (4, 2)), ((4, 6),))


def each_prompt(family):
    """One image, two, and a padded batch. Chart2Table takes one image, and PaddleOCR-VL one row."""
    lacking = {tiny.chart2table: TWO_IMAGES, tiny.ocr_vl: BATCH}.get(family)
    return [prompts(family, rows) for rows in (ONE, TWO_IMAGES, BATCH) if rows != lacking]


def assert_same_prefill_and_decoding(model, *batches, **options):
    expected = [(logits(model, inputs), *generate(model, inputs, **options)) for inputs in batches]
    patched(model)
    for inputs, (prefill, ids, steps) in zip(batches, expected, strict=True):
        assert_close(logits(model, inputs), prefill)
        found_ids, found_steps = generate(model, inputs, **options)
        assert_close(found_steps, steps)
        np.testing.assert_array_equal(found_ids, ids)


@on_each_backend(tiny.FAMILIES)
def test_prefill_and_cached_decoding(family, backend):
    assert_same_prefill_and_decoding(build(family), *each_prompt(family))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_padding_on_the_left_in_a_hole_and_on_the_right(family):
    model, batches = build(family), [prompts(family) for _ in range(3)]
    unpadded = logits(model, prompts(family))
    for inputs, hidden in zip(batches, (slice(0, 2), slice(1, 2), slice(-2, None)), strict=True):
        inputs["attention_mask"][:, hidden] = 0
        assert np.abs(logits(model, inputs) - unpadded).max() > 0.01
    assert_same_prefill_and_decoding(model, *batches)


VARIANTS = [
    (tiny.ocr_vl, {"num_key_value_heads": 4}),
    (tiny.ocr_vl, {"use_bias": True}),
    (tiny.ocr_vl, {"use_flash_attention": True}),
    (tiny.docbee, {"tie_word_embeddings": True}),
    (tiny.docbee2, {"tie_word_embeddings": False}),
    (tiny.chart2table, {"use_rel_pos": False}),
    (tiny.qwen2, {"fuse_attention_qkv": True, "fuse_attention_ffn": True}),
    (tiny.qwen2, {"tie_word_embeddings": True}),
    (tiny.formers_llama, {"_attn_implementation": "sdpa"}),
    (tiny.formers_llama, {"attention_bias": True, "mlp_bias": True, "fuse_swiglu": True}),
    (tiny.formers_llama, {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    (tiny.formers_llama, {"hidden_act": "gelu"}),
    (tiny.formers_qwen2, {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    (tiny.formers_ernie, {"use_bias": True}),
]


@pytest.mark.parametrize(
    ("family", "options"), VARIANTS, ids=lambda x: getattr(x, "__name__", None) or "+".join(x)
)
def test_other_configurations(family, options):
    assert_same_prefill_and_decoding(build(family, **options), prompts(family))


@pytest.mark.parametrize("family", [x for x in tiny.FAMILIES if x not in tiny.UNCACHED])
def test_a_token_takes_five_operator_calls_a_layer(family, native):
    model, inputs, counts, lengths = patched(build(family)), prompts(family), [], []
    embedding = next(x for name, x in model.named_sublayers() if name.endswith("embed_tokens"))
    embedding.register_forward_post_hook(lambda layer, x, y: lengths.append(y.shape[1]))
    for tokens in (2, 3):
        with pf.record_backends() as served:
            generate(model, inputs, max_new_tokens=tokens)
        counts.append(served)
    assert lengths[-2:] == [1, 1]
    step = counts[1] - counts[0]
    layers = tiny.TEXT["num_hidden_layers"]
    assert step.pop(("linear", "cpu")) - 2 * layers in (0, 1)  # the LM head may stay on Paddle's matmul
    assert step == {
        ("normed_linear", "cpu"): 2 * layers,
        ("append_attention", "cpu"): layers,
        ("rms_norm", "cpu"): 1,
    }


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.formers_llama])
def test_decoding_past_the_caches_first_capacity(family):
    model = build(family, max_position_embeddings=512)
    tiny.never_stop(model)
    assert_same_prefill_and_decoding(model, prompts(family), max_new_tokens=270)


@pytest.mark.parametrize("family", [tiny.docbee, tiny.docbee2, tiny.chart2table])
def test_decoding_with_the_cache_off(family):
    model = build(family)
    model.generation_config.use_cache = False
    assert_same_prefill_and_decoding(model, prompts(family))


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
@pytest.mark.parametrize(
    "strategy",
    [{"decode_strategy": "beam_search", "num_beams": 3}, {"decode_strategy": "sampling", "top_k": 5}],
    ids=["beams", "sampling"],
)
def test_other_decoding_strategies(family, strategy):
    model, inputs = build(family), prompts(family, BATCH)
    paddle.seed(0)
    ids, steps = generate(model, inputs, **strategy)
    patched(model)
    paddle.seed(0)
    found_ids, found_steps = generate(model, inputs, **strategy)
    assert_close(found_steps, steps)
    np.testing.assert_array_equal(found_ids, ids)


@paddle.no_grad()
def test_two_continuations_of_one_past_leave_each_other_alone():
    model, ids = build(tiny.qwen2), prompts(tiny.qwen2)["input_ids"]

    def step(tokens, past):
        start = 0 if past is None else past[0][0].shape[1]
        positions = paddle.arange(start, start + tokens.shape[1])[None]
        out = model(tokens, position_ids=positions, past_key_values=past, use_cache=True, return_dict=True)
        return out.logits.numpy(), out.past_key_values

    def branches():
        _, past = step(ids[:, :6], None)
        _, first = step(ids[:, 6:8], past)
        second, _ = step(ids[:, 9:12], past)
        return second, step(ids[:, 8:9], first)[0], *(x.numpy() for x in first[1])

    expected = branches()
    patched(model)
    for found, wanted in zip(branches(), expected, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("family", tiny.UNCACHED)
@paddle.no_grad()
def test_cached_steps_where_generate_drops_the_cache(family):
    model, inputs = build(family), prompts(family)

    def steps():
        cache = model(**inputs, use_cache=True, return_dict=True).past_key_values
        options = {"past_key_values": cache, "use_cache": True, "return_dict": True}
        outputs = [
            model(paddle.full([1, 1], i, "int64"), position_ids=paddle.full([3, 1, 1], i, "int64"), **options)
            for i in (20, 21, 22)
        ]
        assert cache.get_seq_length() == inputs["input_ids"].shape[1] + 3
        return np.stack([x.logits.numpy() for x in outputs])

    expected = steps()
    patched(model)
    assert_close(steps(), expected)


@paddle.no_grad()
def test_a_cropped_formers_cache():
    model, ids = build(tiny.formers_llama), prompts(tiny.formers_llama)["input_ids"]

    def continued():
        cache = model(ids[:, :9], use_cache=True, return_dict=True).past_key_values
        cache.crop(5)
        return model(ids[:, 9:], past_key_values=cache, use_cache=True, return_dict=True).logits.numpy()

    expected = continued()
    patched(model)
    assert_close(continued(), expected)


@pytest.mark.parametrize("family", [tiny.docbee, tiny.qwen2, tiny.formers_ernie])
@paddle.no_grad()
def test_attention_weights_and_hidden_states_are_still_given(family):
    model, inputs = build(family), prompts(family, BATCH)
    options = {"output_attentions": True, "output_hidden_states": True, "return_dict": True}
    expected, found = model(**inputs, **options), patched(model)(**inputs, **options)
    assert len(found.attentions) == 2
    for name in ("attentions", "hidden_states"):
        for x, y in zip(found[name], expected[name], strict=True):
            assert_close(x.numpy(), y.numpy())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_librarys_loop_computes_the_last_logits_only_unless_they_are_watched(family, monkeypatch):
    model, inputs, lengths, with_forward = patched(build(family)), prompts(family), [], path.with_forward

    def recording(head, forward):
        return with_forward(head, lambda *a, **k: lengths.append((y := forward(*a, **k)).shape[1]) or y)

    monkeypatch.setattr(path, "with_forward", recording)
    next(x for name, x in model.named_sublayers() if name.endswith("embed_tokens")).register_forward_pre_hook(
        lambda *_: None  # it keeps the call off the engine
    )
    takes_a_dict = family in tiny.PADDLEX and family is not tiny.qwen2
    model.generate(**{"inputs": inputs} if takes_a_dict else inputs, max_new_tokens=2)
    model.lm_head.register_forward_post_hook(lambda layer, x, y: lengths.append(y.shape[1]))
    generate(model, inputs, max_new_tokens=1)
    assert set(lengths[:-1]) == {1} and lengths[-1] == inputs["input_ids"].shape[1]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_repetition_penalty_reaches_generate(family):
    model, inputs = patched(build(family)), prompts(family)
    tiny.never_stop(model)
    plain, _ = generate(model, inputs, max_new_tokens=12)
    ids, steps = generate(model, inputs, max_new_tokens=12, repetition_penalty=5.0)
    seen = inputs["input_ids"].tolist()[0]
    for token, row in zip(ids[0], steps[:, 0], strict=True):
        row[seen] = np.where(row[seen] < 0, row[seen] * 5, row[seen] / 5)
        assert token == row.argmax()
        seen.append(token)
    assert ids.tolist() != plain.tolist()
    np.testing.assert_array_equal(generate(model, inputs, max_new_tokens=12)[0], plain)


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
@pytest.mark.parametrize("strategy", [{}, {"decode_strategy": "beam_search", "num_beams": 2}], ids=str)
def test_the_penalty_counts_padding_as_in_stock(family, strategy):
    def first_token(model, ids, mask):
        inputs = {"input_ids": paddle.to_tensor([ids]), "attention_mask": paddle.to_tensor([mask])}
        return generate(model, inputs, max_new_tokens=1, repetition_penalty=50.0, **strategy)[0].item()

    token = first_token(build(family), [3, 4], [1, 1])
    padded = [token, 3, 4], [0, 1, 1]
    assert first_token(patched(build(family)), *padded) == first_token(build(family), *padded) != token


@each_pair(tiny.FAMILIES, "weight_dtype", ["bfloat16", "float16"])
def test_16_bit_weights_equal_stock_on_weights_that_they_hold_exactly(family, weight_dtype):
    model, inputs = build(family), prompts(family)
    for parameter in model.parameters():
        parameter.set_value(parameter.astype(weight_dtype).astype("float32"))
    prefill, (_, steps) = logits(model, inputs), generate(model, inputs)
    report = pf.patch(model, weight_dtype)
    assert any(weight_dtype in text for text in report.replaced.values())
    assert_close(logits(model, inputs), prefill)
    assert_close(generate(model, inputs)[1], steps)


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.docbee2, tiny.formers_llama])
def test_int8_weights_are_near(family):
    model, inputs = build(family), prompts(family)
    expected = logits(model, inputs)
    error = np.abs(logits(patched(model, "int8"), inputs) - expected).max() / np.abs(expected).max()
    assert 1e-4 < error < 0.1


@each_pair(tiny.FAMILIES, "compute", ["bfloat16", "int8"])
def test_narrow_arithmetic_is_near(family, compute):
    model, inputs = build(family), prompts(family)
    expected = logits(model, inputs)
    found = logits(patched(model, compute_dtype=compute), inputs)
    assert 1e-4 < np.abs(found - expected).max() / np.abs(expected).max() < 0.1
