"""Who runs when: admission, chunks, the bounded cache, streaming and cancelling."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from paddle_fusion.engine import Engine, Request
from paddle_fusion.nn import PagedKVCache
from paddle_fusion.ops.decoder import BoundDecoder, DecoderStep
from tests.engine.tiny import exact_answer, tiny_engine, tiny_spec, tiny_weights, varied_requests


@pytest.fixture
def steps(monkeypatch):
    """(tokens, sequences) of each step."""
    sizes, append = [], PagedKVCache.append

    def counted(cache, counts, prompt_lengths):
        sizes.append((sum(counts.values()), len(counts)))
        return append(cache, counts, prompt_lengths)

    monkeypatch.setattr(PagedKVCache, "append", counted)
    return sizes


def test_a_waiting_request_enters_as_one_leaves(steps):
    engine = tiny_engine(batch_size=2, speculate=False)
    engine.generate(Request([1, 2, 3], max_new_tokens=limit) for limit in (2, 5, 2))
    assert steps == [(6, 2), (2, 2), (4, 2), (2, 2), (1, 1)]


def test_a_long_prompt_is_read_in_chunks_while_others_answer(steps):
    engine = tiny_engine(chunk_size=16, speculate=False)
    short = engine.submit(Request([1, 2], max_new_tokens=9))
    engine.step()
    long = engine.submit(Request(range(40), max_new_tokens=1))
    assert [engine.step() for _ in range(3)] == [[short], [short], [short, long]]
    assert steps[1:] == [(17, 2), (17, 2), (9, 2)]


def test_requests_wait_for_the_cache_and_all_finish(steps):
    engine = tiny_engine(cache_tokens=48, page_size=4)
    requests = [Request([i, i + 1], max_new_tokens=30) for i in range(6)]
    generations, peak = [engine.submit(request) for request in requests], 0
    while engine.step():
        peak = max(peak, engine.pages_in_use)
    assert [generation.tokens for generation in generations] == [
        exact_answer(request) for request in requests
    ]
    assert 8 < peak <= 12 and engine.pages_in_use == 0
    assert max(rows for _, rows in steps) > 2  # they do not each hold their limit from the start


def test_field_112_requests_with_no_limit_run_together(steps):
    engine = Engine(tiny_spec(max_length=32768), tiny_weights())
    generations = [engine.submit(Request([1 + i, 2])) for i in range(20)]
    assert engine.step() == engine.step() == generations


@pytest.mark.parametrize("windows", [None, (130, 7)], ids=str)
def test_a_preempted_request_keeps_every_bit(native, steps, windows):
    options = {"max_new_tokens": 50, "stop_tokens": (), "with_scores": True}
    requests = [dataclasses.replace(x, **options) for x in varied_requests(8, longest=40)]

    def answers(cache_tokens):
        steps.clear()
        sizes = {"cache_tokens": cache_tokens, "page_size": 4, "chunk_size": 16}
        found = tiny_engine("int8", "int8", windows, speculate=False, **sizes).generate(requests)
        return [(x.tokens, x.scores) for x in found], sum(tokens for tokens, _ in steps)

    (roomy, least), (tight, computed) = answers(2048), answers(160)
    assert tight == roomy and least < computed < 2 * least


def test_an_answer_with_no_limit_runs_until_the_context_is_full():
    engine = tiny_engine(cache_tokens=20, page_size=4)
    found = [(len(g.tokens), g.finish) for g in engine.generate([Request([1] * 5), Request([1] * 19)])]
    assert (engine.max_length, found) == (20, [(15, "length"), (1, "length")])


def test_stream_yields_each_token_and_takes_requests_only_as_it_has_room():
    made = []

    def requests():
        for index in range(5):
            made.append(index)
            yield Request([index], max_new_tokens=3)

    seen = [(i, len(g.tokens), g.finish, len(made)) for i, g in tiny_engine(batch_size=2).stream(requests())]
    assert seen[:3] == [(0, 1, None, 2), (1, 1, None, 2), (0, 2, None, 2)]
    assert seen[5:7] == [(1, 3, "length", 2), (2, 1, None, 4)] and len(seen) == 15
    assert tiny_engine().generate([]) == []


def test_closing_a_stream_or_a_bad_request_frees_the_pages():
    engine = tiny_engine()
    stream = engine.stream([Request([1]), Request([2])])
    _, generation = next(stream)
    assert engine.pages_in_use == 2
    stream.close()
    assert (generation.finish, engine.pages_in_use) == ("cancelled", 0)
    with pytest.raises(ValueError, match="ids holds 99"):
        engine.generate([Request([1]), Request([99])])
    assert engine.step() == [] and engine.pages_in_use == 0


def test_a_cancelled_request_makes_way():
    engine, request = tiny_engine(batch_size=1), Request([4], max_new_tokens=2)
    running, waiting, last = engine.submit(Request([1])), engine.submit(Request([2])), engine.submit(request)
    engine.step()
    engine.cancel(running)
    engine.cancel(waiting)
    assert engine.step() == engine.step() == [last]
    assert (len(running.tokens), waiting.tokens, last.tokens) == (1, [], exact_answer(request))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_step_that_raises_can_be_taken_again(monkeypatch, error):
    engine, requests, run, calls = (
        tiny_engine(chunk_size=16, page_size=4),
        varied_requests(5),
        DecoderStep.run,
        [],
    )

    def failing_every_other_time(*arguments):
        calls.append(run(*arguments))
        if len(calls) % 2:
            raise error
        return calls[-1]

    monkeypatch.setattr(DecoderStep, "run", failing_every_other_time)
    generations = [engine.submit(request) for request in requests]
    while not all(generation.finish for generation in generations):
        with pytest.raises(error):
            engine.step()
        engine.step()
    assert [generation.tokens for generation in generations] == [
        exact_answer(request) for request in requests
    ]
    assert engine.pages_in_use == 0


def test_two_threads_share_an_engine():
    engine = tiny_engine(batch_size=4, cache_tokens=160, page_size=8)
    batches = [varied_requests(15, seed=seed) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        found = [[generation.tokens for generation in batch] for batch in pool.map(engine.generate, batches)]
    assert found == [[exact_answer(request) for request in batch] for batch in batches]
    assert engine.pages_in_use == 0


def test_nothing_keeps_a_dropped_engines_memory():
    def holders():
        """Of the weights and of the cache."""
        return [sum(type(x) is kind for x in gc.get_objects()) for kind in (BoundDecoder, PagedKVCache)]

    gc.collect()
    gc.disable()
    try:
        before, engine = holders(), tiny_engine()
        engine.generate([Request([1], max_new_tokens=2)])
        assert holders() == [count + 1 for count in before]
        del engine
        assert holders() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        ({}, "float32"),
        ({"weight_dtype": "int8"}, "float32"),
        ({"compute_dtype": "int8"}, "bfloat16"),
        ({"compute_dtype": "bfloat16"}, "bfloat16"),
    ],
    ids=str,
)
def test_the_cache_is_bfloat16_only_where_compute_dtype_permits(mode, dtype):
    with mock.patch.object(PagedKVCache, "append", autospec=True, side_effect=PagedKVCache.append) as append:
        tiny_engine(**mode).generate([Request([1], max_new_tokens=1)])
    cache, *_ = append.call_args.args
    assert cache.dtype == dtype
