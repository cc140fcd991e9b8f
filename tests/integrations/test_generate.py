"""A patched model's `generate` runs on the engine, and returns what the library's own loop does."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.engine import Engine
from paddle_fusion.engine.step import Stepper
from tests.integrations import tiny
from tests.integrations.pairs import on_each_backend
from tests.integrations.test_logits import BATCH, VARIANTS, each_prompt
from tests.integrations.tiny import build, patched, prompts

pytestmark = pytest.mark.integration


def run(model, inputs, **options):
    """The ids, the scores, and the engine's steps."""
    options.setdefault("max_new_tokens", 6)
    with tiny.engine_steps() as steps:
        if type(model).__name__ == "PPChart2TableInference":
            ids, scores = model.generate(inputs, **options)
        elif type(model).__module__.startswith("paddlex") and hasattr(model, "model"):
            limit = options.pop("max_new_tokens")
            ids, scores = model.generate(inputs | options, max_new_tokens=limit)
        else:
            ids, scores = model.generate(**inputs, **options)
    return ids, scores, len(steps)


def assert_same(found, expected):
    for x, y in zip(found[:2], expected[:2], strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=1e-4, atol=1e-4)


def assert_same_when_patched(model, inputs, on_engine=True, **options):
    expected = run(model, inputs, **copy.deepcopy(options))
    found = run(patched(model), inputs, **options)
    assert_same(found, expected)
    assert bool(found[2]) == on_engine and found[2] <= found[0].shape[1]  # a right guess saves a step
    return found[0].numpy()


@on_each_backend(tiny.FAMILIES)
def test_every_family(family, backend):
    stock, model = build(family), patched(build(family))
    for inputs in each_prompt(family):
        expected, found = run(stock, inputs), run(model, inputs)
        assert_same(found, expected)
        assert 0 < found[2] <= found[0].shape[1]


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_other_configurations(family, options):
    on_engine = not options.keys() & {"hidden_act", "sliding_window"}
    assert_same_when_patched(build(family, **options), prompts(family), on_engine)


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_qwen2])
@pytest.mark.parametrize("trunc_input", [True, False])
def test_rows_that_end_early_are_padded(family, trunc_input):
    model, inputs = build(family), prompts(family, BATCH)
    options = {"eos_token_id": [run(model, inputs)[0][0, 2].item()], "pad_token_id": 99}
    expected = run(model, inputs, **options, trunc_input=trunc_input)
    assert expected[0][0, -1] == 99
    assert_same(run(patched(model), inputs, **options, trunc_input=trunc_input), expected)


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
def test_a_loop_that_is_called_directly_keeps_its_gradient(family):
    def gradient(model):
        processors = import_module(type(model).greedy_search.__module__).LogitsProcessorList()
        ids = paddle.to_tensor([[11, 12, 13]])
        inputs = {"attention_mask": paddle.ones_like(ids), "use_cache": True}
        _, scores = model.greedy_search(ids, processors, 6, 0, 2, **inputs)
        return paddle.grad(scores.sum(), model.lm_head.weight)[0].numpy()

    tiny.assert_close(gradient(patched(build(family))), gradient(build(family)))


def test_a_batch_of_paddleocr_vl_is_each_row_alone():
    model, inputs = build(tiny.ocr_vl), prompts(tiny.ocr_vl, (*BATCH, ((2, 4),), ((4, 4),)))
    tiny.never_stop(model)
    ends, alone = np.cumsum([0, *inputs["image_grid_thw"].numpy().prod(1)]).tolist(), []
    for row, (first, last) in enumerate([(0, 1), (1, 3), (3, 4), (4, 5), (5, 6)]):
        own = {name: inputs[name][row : row + 1] for name in ("input_ids", "attention_mask")}
        own["pixel_values"] = inputs["pixel_values"][ends[first] : ends[last]]
        alone.append(run(model, own | {"image_grid_thw": inputs["image_grid_thw"][first:last]}))
    with pf.record_backends() as served:
        found = run(patched(model), inputs)
    assert_same(found, [paddle.concat([x[i] for x in alone]) for i in (0, 1)])
    assert 0 < found[2] <= 6 and "attention_varlen" in {name for name, _ in served}


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
def test_sampling(family):
    model, inputs = build(family), prompts(family, BATCH)
    options = {"decode_strategy": "sampling", "temperature": 2.0}
    greedy = assert_same_when_patched(model, inputs, **options, top_k=1)
    draws = []
    for seed in (0, 0, 1):
        paddle.seed(seed)
        draws.append(run(model, inputs, **options, num_return_sequences=2)[0].tolist())
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1] != greedy[0].tolist()


@pytest.mark.parametrize("family", [tiny.chart2table, tiny.formers_llama])
@pytest.mark.parametrize("size", [1, 2])
def test_no_repeated_ngram(family, size):
    model, inputs = build(family), prompts(family)
    tiny.never_stop(model)
    free = run(model, inputs, max_new_tokens=40)[0].tolist()
    assert (
        assert_same_when_patched(model, inputs, max_new_tokens=40, no_repeat_ngram_size=size).tolist() != free
    )


@pytest.mark.parametrize("family", [tiny.ocr_vl, tiny.formers_llama])
def test_the_penalty_is_that_of_the_librarys_loop(family):
    model, inputs = patched(build(family)), prompts(family)
    expected, _ = tiny.generate(model, inputs, max_new_tokens=12, repetition_penalty=5.0)
    ids, _, steps = run(model, inputs, max_new_tokens=12, repetition_penalty=5.0)
    assert steps and ids.tolist() == expected.tolist()


def test_a_generated_padding_token_is_embedded_as_zeros(backend):
    model, inputs = build(tiny.formers_llama), prompts(tiny.formers_llama)
    free = run(model, inputs)[0].tolist()
    model.model.embed_tokens._padding_idx = free[0][0]
    assert assert_same_when_patched(model, inputs).tolist() != free


def test_a_streamer_gets_each_column():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, inputs, stock, ours = (
        build(tiny.formers_llama),
        prompts(tiny.formers_llama, BATCH),
        Streamer(),
        Streamer(),
    )
    eos = run(model, inputs)[0][0, 2].item()
    run(model, inputs, streamer=stock, eos_token_id=eos)
    assert run(patched(model), inputs, streamer=ours, eos_token_id=eos)[2] and ours == stock


@pytest.mark.parametrize(
    "options",
    [{"decode_strategy": "beam_search", "num_beams": 2}, {"min_new_tokens": 3}, {"forced_eos_token_id": 9}],
    ids=str,
)
def test_options_that_the_engine_lacks_take_the_librarys_loop(options):
    assert_same_when_patched(build(tiny.qwen2), prompts(tiny.qwen2), False, **options)


@pytest.mark.parametrize("hidden", [slice(1, 2), slice(-2, None)], ids=["hole", "right"])
def test_other_padding_takes_the_librarys_loop(hidden):
    inputs = prompts(tiny.formers_llama)
    inputs["attention_mask"][:, hidden] = 0
    assert_same_when_patched(build(tiny.formers_llama), inputs, False)


def test_a_mask_of_fractions_takes_the_librarys_loop():
    inputs = prompts(tiny.formers_glm_ocr)
    mask = inputs["attention_mask"].astype("float32")
    inputs["attention_mask"] = mask * paddle.linspace(0.5, 1, mask.shape[1])
    assert_same_when_patched(build(tiny.formers_glm_ocr), inputs, False)


@pytest.mark.parametrize("family", [tiny.docbee, tiny.docbee2])
def test_a_padded_batch_of_text_goes_on_from_the_librarys_positions(family):
    mask = paddle.to_tensor([[1] * 7, [0] * 3 + [1] * 4])
    inputs = {"input_ids": paddle.arange(10, 24).reshape([2, 7]), "attention_mask": mask}
    assert_same_when_patched(build(family), inputs, False)


@pytest.mark.parametrize("path", ["model.layers.0.self_attn.o_proj", "lm_head"])
def test_a_bias_that_is_no_parameter_counts(path):
    stock, model = build(tiny.formers_llama), patched(build(tiny.formers_llama))
    for layer in (stock.get_sublayer(path), model.get_sublayer(path)):
        del layer.bias
        layer.register_buffer("bias", paddle.linspace(-2, 2, max(layer.weight.shape)))
    assert_same(*(run(x, prompts(tiny.formers_llama)) for x in (model, stock)))


@pytest.mark.parametrize(
    "path", ["", "model", "model.embed_tokens", "model.layers.1.mlp.down_proj", "lm_head"]
)
def test_a_hook_fires_for_every_token_and_the_report_says_so(path):
    model, inputs, calls = build(tiny.formers_llama), prompts(tiny.formers_llama), []
    assert "on the engine" in pf.patch(model).replaced[""]
    hook = dict(model.named_sublayers(include_self=True))[path].register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    assert run(model, inputs)[2] == 0 and len(calls) == 6
    assert f"decoding loop: {path or 'the model'} has a hook" in str(pf.patch(model))
    hook.remove()


def test_a_sliding_window():
    options = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    family, inputs = tiny.formers_qwen2, prompts(tiny.formers_qwen2, (((10, 12),), ((2, 2),)))
    assert inputs["input_ids"].shape[1] == 39
    right = assert_same_when_patched(build(family, **options), inputs, use_cache=False)
    assert_same_when_patched(build(family, **options), inputs, max_new_tokens=2)
    # The library's cache and mask then fall out of step. Its answer is kept, and the report warns of it.
    assert assert_same_when_patched(build(family, **options), inputs, False).tolist() != right.tolist()
    assert "Past 41 tokens" in str(pf.patch(build(family, **options)))


@pytest.mark.parametrize("family", [tiny.docbee2, tiny.formers_qwen2])
@pytest.mark.parametrize("dtypes", [{}, {"weight_dtype": "int8"}, {"compute_dtype": "bfloat16"}], ids=str)
def test_written_weights_and_copies_are_followed(family, dtypes):
    model, inputs = patched(build(family), **dtypes), prompts(family)
    before, twin = run(model, inputs), copy.deepcopy(model)
    for name, parameter in model.state_dict().items():
        if name.endswith(("layers.0.mlp.down_proj.weight", "embed_tokens.weight")):
            parameter.set_value(parameter.numpy()[::-1].copy())
    ids, _, steps = run(model, inputs)
    assert steps and ids.tolist() != before[0].tolist()
    assert ids[0, 0] == tiny.logits(model, inputs)[0, -1].argmax()
    assert_same(run(twin, inputs), before)


def test_lora_takes_the_librarys_loop():
    peft = import_module("paddleformers.peft")
    wrapped = peft.LoRAModel(build(tiny.formers_llama), peft.LoRAConfig(target_modules=[".*o_proj"], r=2))
    wrapped.eval()
    assert "generate uses the library's decoding loop: model.layers.0.self_attn.o_proj has a LoRA" in str(
        pf.patch(wrapped)
    )
    assert run(wrapped, prompts(tiny.formers_llama))[2] == 0


def test_two_threads_share_a_model():
    model = patched(build(tiny.ocr_vl))
    inputs = [prompts(tiny.ocr_vl, ((grid,),)) for grid in [(2, 2), (4, 6), (6, 2), (8, 4)] * 2]
    expected = [run(model, x) for x in inputs]
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda x: model.generate(x, max_new_tokens=6), inputs)
        for found, wanted in zip(answers, expected, strict=True):
            assert_same(found, wanted)


def test_phi3():
    assert_same_when_patched(build(tiny.formers_phi3), prompts(tiny.formers_phi3, BATCH))


@pytest.mark.parametrize("family", [tiny.qwen2, tiny.formers_llama])
def test_field_106_a_float64_model(family):
    model = build(family)
    model.to(dtype="float64")
    paddle.set_default_dtype("float64")  # the libraries keep their scores in it
    try:
        assert_same_when_patched(model, prompts(family))
    finally:
        paddle.set_default_dtype("float32")


def test_a_16_bit_default_dtype_does_not_round_the_scores():
    model, inputs = build(tiny.ocr_vl), prompts(tiny.ocr_vl)
    paddle.set_default_dtype("bfloat16")
    try:
        stock, ours = run(model, inputs), run(patched(model), inputs)
    finally:
        paddle.set_default_dtype("float32")
    assert ours[2] and ours[1].dtype == stock[1].dtype == paddle.float32


def test_one_engine_is_kept_and_holds_no_cache_or_weight_while_idle(monkeypatch):
    engines, held, build_engine, step = [], [], Engine.__init__, Stepper.run

    def watched(self, counts):
        held.extend(map(weakref.ref, (self._cache, engines[-1].weights.head)))
        return step(self, counts)

    monkeypatch.setattr(Engine, "__init__", lambda x, *a, **k: engines.append(x) or build_engine(x, *a, **k))
    monkeypatch.setattr(Stepper, "run", watched)
    stock, model = build(tiny.formers_llama), patched(build(tiny.formers_llama))
    for rows, tokens in ((BATCH[:1], 2), (BATCH, 70)):
        inputs = prompts(tiny.formers_llama, rows)
        assert_same(run(model, inputs, max_new_tokens=tokens), run(stock, inputs, max_new_tokens=tokens))
        for x in (stock, model):
            x.lm_head.weight = x.create_parameter([128, 64])
            x.lm_head.weight.set_value(x.model.embed_tokens.weight * tokens)
    assert len(engines) == 1 and held and not any(ref() for ref in held)
    engine = weakref.ref(engines.pop())
    pf.unpatch(model)
    gc.collect()
    assert engine() is None


def test_a_pickled_model_runs_on_an_engine_of_its_own():
    model, inputs = patched(build(tiny.qwen2)), prompts(tiny.qwen2)
    expected = run(model, inputs)
    found = run(pickle.loads(pickle.dumps(model)), inputs)
    assert_same(found, expected)
    assert found[2] == expected[2] > 0


@pytest.mark.parametrize(("side", "options"), [("right", {}), ("left", {"output_hidden_states": True})])
def test_a_call_that_the_engine_declines_runs_the_tower_once(side, options):
    model, calls = patched(build(tiny.formers_glm_ocr)), []
    model.model.visual.register_forward_post_hook(lambda *_: calls.append(1))
    assert run(model, prompts(tiny.formers_glm_ocr, BATCH, side), **options)[2] == 0
    assert len(calls) == 1


def test_an_embedding_in_another_dtype_keeps_the_librarys_arithmetic():
    model = build(tiny.qwen2)
    model.qwen2.embed_tokens.to(dtype="bfloat16")
    inputs = prompts(tiny.qwen2, BATCH)
    stock, ours = run(model, inputs), run(patched(model), inputs)
    assert (ours[0].tolist(), ours[2]) == (stock[0].tolist(), 0)


def test_an_embed_scale_that_the_library_ignores_is_ignored():
    model = build(tiny.formers_llama)
    model.model.embed_tokens.embed_scale = paddle.to_tensor(3.0)
    assert_same_when_patched(model, prompts(tiny.formers_llama, BATCH))


def test_only_rank_0_streams_new_tokens():
    model, streamer = patched(build(tiny.formers_llama)), Mock()
    model.config.tensor_parallel_rank = 1
    assert run(model, prompts(tiny.formers_llama, BATCH), streamer=streamer)[2]
    assert (streamer.put.call_count, streamer.end.call_count) == (1, 1)  # the prompt


def test_the_engine_runs_under_paddles_profiler():
    model, inputs = patched(build(tiny.formers_llama)), prompts(tiny.formers_llama)
    expected = model.generate(**inputs, max_new_tokens=3)[0].tolist()
    with paddle.profiler.Profiler(on_trace_ready=lambda _: None), tiny.engine_steps() as steps:
        assert model.generate(**inputs, max_new_tokens=3)[0].tolist() == expected
    assert steps
