"""What a request is answered, and that nothing else in the batch bears on it."""

import dataclasses

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.engine import Engine, Request
from paddle_fusion.native import loader
from paddle_fusion.nn import FusedLinear
from paddle_fusion.ops.decoder import DecoderStep
from tests.engine import tiny
from tests.engine.tiny import exact_answer, tensor, tiny_engine, varied_requests
from tools.benchmarks.memory import peak_rise_mib

MODES = [
    {},
    {"weight_dtype": "bfloat16"},
    {"weight_dtype": "int8"},
    {"compute_dtype": "bfloat16"},
    {"compute_dtype": "int8"},
]


def answers(engine, requests):
    return [generation.tokens for generation in engine.generate(requests)]


@pytest.mark.parametrize(
    "sizes", [{}, {"batch_size": 3, "chunk_size": 16, "page_size": 5, "cache_tokens": 120}], ids=str
)
def test_answers_are_the_float64_models(backend, sizes):
    requests = varied_requests(12)
    assert answers(tiny_engine(**sizes), requests) == [exact_answer(request) for request in requests]


@pytest.mark.parametrize(
    ("mode", "tolerance"), list(zip(MODES, [1e-5, 0.05, 0.2, 0.05, 0.2], strict=True)), ids=str
)
def test_logits_in_each_mode(backend, mode, tolerance):
    ids = np.arange(50)
    exact = tiny.exact_logits(tiny.EMBEDDING[ids], np.tile(ids, (3, 1)))
    found = tiny_engine(**mode, chunk_size=49).logits(Request(ids))
    assert np.abs(found - exact).max() < tolerance * np.abs(exact).max()


@pytest.fixture
def step_logits(monkeypatch):
    """The bytes of every row of logits that a step gives."""
    rows, run = set(), DecoderStep.run

    def recording(*arguments):
        outputs = run(*arguments)
        rows.update(row.tobytes() for row in (outputs[0].numpy() if outputs else ()))
        return outputs

    monkeypatch.setattr(DecoderStep, "run", recording)
    return rows


@pytest.mark.parametrize("windows", [None, (130, 7)], ids=str)
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_logits_do_not_depend_on_the_batch_by_one_bit(set_isa, set_threads, step_logits, mode, windows):
    requests = [*varied_requests(3, longest=700), *varied_requests(18, seed=1)]
    for isa in loader.supported_isas():
        set_isa(isa)
        found = []
        for threads, order, sizes in (
            (1, requests, {"batch_size": 1}),
            (2, requests, {}),
            (3, requests[::-1], {"batch_size": 5, "cache_tokens": 800, "page_size": 7}),
        ):
            set_threads(threads)
            step_logits.clear()
            tiny_engine(**mode, windows=windows, chunk_size=300, speculate=False, **sizes).generate(order)
            found.append(set(step_logits))
        assert len(found[0]) > 100 and found[0] == found[1] == found[2], isa


def test_rotation_has_the_same_bits_in_a_step_that_outgrows_the_caches(native):
    q, table = paddle.randn([1, 520, 64, 128]), paddle.randn([520, 128])
    whole, first = (pf.rope(x, None, table, table)[0].numpy() for x in (q, q[:, :3]))
    np.testing.assert_array_equal(whole[:, :3], first)


def test_a_decode_step_is_one_native_call_and_then_sampling(native):
    engine = tiny_engine(compute_dtype="int8")
    for request in varied_requests(8, longest=30):
        engine.submit(dataclasses.replace(request, max_new_tokens=5, stop_tokens=()))
    engine.step()
    with pf.record_backends() as served:
        assert len(engine.step()) == 8
    assert served == {("decoder_step", "cpu"): 1, ("repetition_penalty_", "cpu"): 2, ("sample", "cpu"): 1}


def test_a_finished_row_leaves_and_the_other_goes_on_as_if_alone(backend):
    engine = tiny_engine()
    first, second = answers(engine, [Request([3, 4], max_new_tokens=6), Request([6, 7], max_new_tokens=6)])
    stop = next(token for token in first[1:] if token not in second)
    early, late = engine.generate(
        Request(ids, max_new_tokens=6, stop_tokens={stop}) for ids in ([3, 4], [6, 7])
    )
    assert (early.tokens, early.finish) == (first[: first.index(stop) + 1], "stop")
    assert (late.tokens, late.finish) == (second, "length")


def test_padding_is_neither_text_nor_penalised(backend):
    options = {"max_new_tokens": 5, "stop_tokens": [2], "repetition_penalty": 3.0}
    alone = [exact_answer(Request(ids, **options)) for ids in ([5], [6, 7, 8])]
    for pad in (2, alone[0][0], -100):
        padded = Request([pad, pad, 5], attention_mask=[0, 0, 1], **options)
        assert answers(tiny_engine(), [padded, Request([6, 7, 8], **options)]) == alone


def test_each_row_keeps_its_own_mrope_offset(backend, monkeypatch):
    from paddle_fusion.engine import step

    seen, tables_at = [], step.tables_at
    monkeypatch.setattr(step, "tables_at", lambda *a: seen.append(a[2].T.tolist()) or tables_at(*a))
    positions = [[0, 1, 2, 2, 2, 2, 4], [0, 1, 2, 2, 3, 3, 4], [0, 1, 2, 3, 2, 3, 4]]
    image = {"image_token": tiny.IMAGE, "embeddings": tensor(tiny.EMBEDDING[:4]), "position_ids": positions}
    ids = [1, 2, *[tiny.IMAGE] * 4, 3]
    for limits, last in (((2, 3), 8), ((3, 2), 6)):
        requests = [
            Request(ids, **image, max_new_tokens=limits[0]),
            Request(range(7), max_new_tokens=limits[1]),
        ]
        assert answers(tiny_engine(), requests) == [exact_answer(request) for request in requests]
        assert seen[-2:] == [[[5] * 3, [7] * 3], [[last] * 3]]


def test_embeddings_may_stand_for_the_whole_padded_prompt(backend):
    ids, options = [9, 4, 5, 6], {"attention_mask": [False, True, True, True], "max_new_tokens": 4}
    embedded = Request([0] * 4, embeddings=tensor(tiny.EMBEDDING[ids]), **options)
    assert answers(tiny_engine(chunk_size=2), [embedded]) == [
        exact_answer(Request(ids[1:], max_new_tokens=4))
    ]


def test_an_unseeded_request_follows_paddles_seed_and_disturbs_no_other():
    engine = tiny_engine()
    unseeded, seeded = (Request([1], temperature=50.0, max_new_tokens=16, seed=seed) for seed in (None, 3))
    runs = []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        runs.append(answers(engine, [unseeded, seeded, unseeded]))
    assert runs[0] == runs[1] and runs[0][0] != runs[2][0] and runs[0][0] != runs[0][2]
    assert runs[0][1] == runs[2][1] == answers(engine, [seeded])[0] and len(set(runs[0][1])) > 8


def test_frequencies_that_depend_on_the_length_follow_each_rows_own():
    rope = {"dim": 16, "scaling": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 8}
    engine = Engine(tiny.tiny_spec(rope=rope), tiny.tiny_weights())
    requests = [Request(range(length), max_new_tokens=10) for length in (3, 55)]
    assert answers(engine, requests) == [answers(engine, [request])[0] for request in requests]


def test_nan_logits_fail_only_their_request(backend):
    spoilt = Request([0], embeddings=tensor(np.full((1, tiny.HIDDEN), np.nan)), max_new_tokens=3)
    sound, engine = Request([5, 6], max_new_tokens=3), tiny_engine()
    failed, answered = engine.generate([spoilt, sound])
    assert (failed.tokens, failed.finish) == ([], "error") and "NaN" in failed.error
    assert [answered.tokens] == answers(engine, [sound]) == [exact_answer(sound)]  # on the page that held NaN


def test_a_replaced_weight_serves_the_next_request(backend):
    engine, request = tiny_engine("float32"), Request([1, 2], max_new_tokens=1)
    before = engine.logits(request)
    engine.weights.head.weight.set_value(tensor(-tiny.HEAD))
    np.testing.assert_allclose(engine.logits(request), -before, atol=1e-6)


def test_casting_a_weight_midway_frees_nothing_that_a_step_reads(native):
    engine, request = tiny_engine(), Request([1, 2], max_new_tokens=6)
    generation = engine.submit(request)
    engine.step()
    for layer in engine.weights.layers:
        layer.qkv.to(dtype="bfloat16")
        layer.mlp_norm._clear_data()
    while engine.step():
        pass
    assert generation.tokens == exact_answer(request)


def test_a_prompts_logits_take_memory_in_proportion():
    tokens, vocabulary = 200, 10_000  # 8 MB
    embedding, head = (
        paddle.ones([vocabulary, tiny.HIDDEN]),
        FusedLinear(paddle.ones([tiny.HIDDEN, vocabulary])),
    )
    engine = Engine(
        tiny.tiny_spec(), dataclasses.replace(tiny.tiny_weights(), embedding=embedding, head=head)
    )
    assert peak_rise_mib(lambda: engine.logits(Request([1] * tokens))) < 100
