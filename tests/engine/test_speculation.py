"""Speculative decoding changes only the number of steps."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import paddle_fusion as pf
from paddle_fusion.engine import Engine, Request
from paddle_fusion.engine.draft import Drafter
from paddle_fusion.engine.ngrams import NGrams
from paddle_fusion.native import loader
from paddle_fusion.nn import FusedLinear, FusedMoE
from tests.engine import tiny
from tests.engine.test_answers import MODES
from tests.engine.tiny import HIDDEN, VOCABULARY, exact_answer, tensor, tiny_engine, varied_requests
from tests.ops.test_properties import seeded

ROPES = [
    {"dim": 16},
    {"dim": 16, "max_position_embeddings": 20, "scaling": {"rope_type": "dynamic", "factor": 2.0}},
]


def whole(answers):
    return [(x.tokens, x.finish, x.error, np.array(x.scores).tobytes()) for x in answers]


def drafts_of(tokens, random):
    nearly = np.where(random.random(len(tokens)) < 0.2, random.integers(VOCABULARY, size=len(tokens)), tokens)
    pieces = np.array_split(tokens, 4)
    shuffled = np.concatenate([pieces[i] for i in random.permutation(4)]).astype(int)
    return {
        "true": tokens,
        "shuffled": shuffled,
        "nearly": nearly,
        "random": random.integers(VOCABULARY, size=99),
    }


def with_experts(weights, mode):
    random = np.random.default_rng(1)
    router, gate_up, down = (
        tensor(random.normal(size=shape) / 6) for shape in ((HIDDEN, 5), (5, HIDDEN, 48), (5, 24, HIDDEN))
    )
    layers = [replace(x, moe=FusedMoE(router, gate_up, down, 2, **mode)) for x in weights.layers]
    return replace(weights, layers=layers)


@pytest.fixture
def guessing(monkeypatch):
    """Makes each step guess what `tokens` has next, up to `count` of them."""

    def guess(tokens, count):
        def guesses(self, limit, least_chance):
            return list(tokens[len(self._answer.tokens) :][: min(count, limit)])

        monkeypatch.setattr(Drafter, "guesses", guesses)

    return guess


def engine_with_logits(logits, **options):
    """Whatever it reads, the model gives these logits."""
    head = FusedLinear(tensor(np.zeros([HIDDEN, len(logits)])), tensor(logits))
    return Engine(tiny.tiny_spec(), replace(tiny.tiny_weights(), head=head), **options)


@seeded
def test_any_draft_gives_the_same_bits(data):
    if loader.failure():
        pytest.skip("only the cpu backend is exact")
    draw, mode = data.draw, data.draw(st.sampled_from(MODES))
    random, dtype = (
        np.random.default_rng(draw(st.integers(0, 99))),
        draw(st.sampled_from(["float32", "bfloat16"])),
    )
    weights = tiny.tiny_weights(**mode)
    weights = with_experts(weights, mode) if draw(st.booleans()) else weights
    spec = tiny.tiny_spec(windows=draw(st.sampled_from([None, (270, 7)])), rope=draw(st.sampled_from(ROPES)))
    requests = [
        replace(
            request,
            position_ids=None,
            max_new_tokens=draw(st.integers(5, 60)),
            no_repeat_ngram_size=draw(st.sampled_from([0, 0, 2, 4])),
            with_scores=True,
        )
        for request in varied_requests(draw(st.integers(1, 4)), draw(st.sampled_from([30, 540])), random)
    ]
    plain = Engine(spec, weights, dtype=dtype, speculate=False).generate(requests)
    assert [x.steps for x in plain] == [len(x.tokens) for x in plain]
    sizes = {
        "batch_size": draw(st.integers(1, 4)),
        "page_size": draw(st.sampled_from([3, 64])),
        "cache_tokens": 640,
    }
    kind = draw(st.sampled_from(["true", "shuffled", "nearly", "random"]))
    drafted = [
        replace(x, draft=drafts_of(y.tokens, random)[kind]) for x, y in zip(requests, plain, strict=True)
    ]
    engine = Engine(spec, weights, dtype=dtype, **sizes)
    assert whole(engine.generate(drafted)) == whole(plain) and engine.pages_in_use == 0


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_guesses_across_the_tasks_of_attention_on_every_instruction_set(native, set_isa, set_threads, mode):
    request = Request(np.arange(500) % 59, max_new_tokens=60, temperature=1.0, seed=3, with_scores=True)
    for threads, isa in enumerate(loader.supported_isas(), 1):
        set_isa(isa)
        (plain,) = tiny_engine(**mode, speculate=False).generate([request])
        set_threads(min(threads, 3))
        (found,) = tiny_engine(**mode).generate([replace(request, draft=plain.tokens)])
        assert whole([found]) == whole([plain]) and found.steps < 15, isa


def test_wrong_guesses_soon_stop():
    random = np.random.default_rng(0)
    drafter, guessed = Drafter(random.integers(50, size=2000).tolist()), []
    for token in random.integers(50, size=1000).tolist():
        drafter.add(token)
        guessed.append(len(drafter.guesses(15, 0.25)))
    assert sum(guessed) < 100  # each costs a quarter of a step, at most


def test_a_fuller_batch_guesses_less(native):
    request = Request([1, 2], max_new_tokens=80, temperature=1.0, seed=0)
    request = replace(request, draft=drafts_of(exact_answer(request), np.random.default_rng(0))["nearly"])
    alone, crowded = (tiny_engine().generate([request] * count)[0] for count in (1, 32))
    assert alone.tokens == crowded.tokens and alone.steps < 0.7 * crowded.steps


@pytest.mark.parametrize(("speculate", "guesses"), [(True, False), ("always", True)])
def test_another_backend_guesses_only_if_asked(speculate, guesses):
    request = Request([1, 2], max_new_tokens=20, temperature=1.0, seed=0)
    tokens = exact_answer(request)
    with pf.use_backend("paddle"):
        (answer,) = tiny_engine(speculate=speculate).generate([replace(request, draft=tokens)])
    assert answer.tokens == tokens and (answer.steps < 20) == guesses


def test_a_stream_gives_each_token_by_itself_and_a_cancel_ends_it_there(native):
    request = Request([1, 2], max_new_tokens=30, temperature=1.0, seed=0)
    engine, tokens, seen = tiny_engine(), exact_answer(request), []
    for _, answer in engine.stream([replace(request, draft=tokens)]):
        seen.append((answer.tokens[-1], answer.finish))
        if len(answer.tokens) == 17:
            engine.cancel(answer)
    assert seen == [*((x, None) for x in tokens[:17]), (tokens[16], "cancelled")]
    assert answer.tokens == tokens[:17] and answer.steps < 10


@pytest.mark.parametrize(("limit", "count", "finish"), [(9, 3, "stop"), (2, 2, "length")])
def test_field_107_nothing_is_accepted_past_the_end(guessing, limit, count, finish):
    request = Request([1, 2], max_new_tokens=5, temperature=1.0, seed=0)
    guessing(tokens := exact_answer(request), 4)
    request = replace(request, max_new_tokens=limit, stop_tokens=[tokens[2]])
    (answer,) = tiny_engine(speculate="always").generate([request])
    assert (answer.tokens, answer.finish, answer.steps) == (tokens[:count], finish, 2)


def test_field_108_the_model_overrules_the_draft():
    request = Request([1, 1, 1], draft=[1, 1], max_new_tokens=4)
    assert engine_with_logits([0, 1, 2], speculate="always").generate([request])[0].tokens == [2] * 4


@pytest.mark.parametrize("options", [{"repetition_penalty": 2.0}, {"no_repeat_ngram_size": 1}], ids=str)
@pytest.mark.parametrize("guesses", [[0, 1, 1, 1], [0, 2, 3, 1]])
def test_field_109_a_rejected_guess_is_not_seen(guessing, guesses, options):
    guessing(guesses, 3)
    engine = engine_with_logits([2.2, 2, 1.5, 1.4, 1.3, 0], speculate="always")
    assert engine.generate([Request([5], max_new_tokens=5, **options)])[0].tokens == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("count", [0, 1, 4])
@pytest.mark.parametrize("others", [0, 3])
def test_field_110_one_seed_gives_one_answer(guessing, count, others):
    request = Request([1, 2], max_new_tokens=21, temperature=1.0, seed=7)
    guessing(tokens := exact_answer(request), count)
    answer, *_ = tiny_engine(speculate="always").generate([request, *varied_requests(others)])
    assert (answer.tokens, answer.steps) == (tokens, 1 + 20 // (1 + count))


def test_field_111_a_guess_takes_no_block_past_the_context(guessing):
    guessing([2] * 9, 4)
    engine = Engine(tiny.tiny_spec(max_length=64), tiny.tiny_weights(), speculate="always")
    answer = engine.submit(Request([1] * 62))
    while engine.step():
        assert engine.pages_in_use <= 1
    assert (len(answer.tokens), answer.finish) == (2, "length")


def test_a_rejected_guess_that_gives_nan_does_no_harm(native, guessing):
    weights, request = tiny.tiny_weights(), Request(np.arange(300) % 50, max_new_tokens=12, with_scores=True)
    plain = Engine(tiny.tiny_spec(), weights, speculate=False).generate([request])
    unused = max(set(range(50, VOCABULARY)) - set(plain[0].tokens))
    weights.embedding[unused] = np.nan
    guessing([unused if i % 3 == 2 else x for i, x in enumerate(plain[0].tokens)], 4)
    assert whole(Engine(tiny.tiny_spec(), weights).generate([request])) == whole(plain)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_bans_after_guesses_are_those_after_the_same_tokens(size):
    for tokens in np.random.default_rng(0).integers(3, size=(40, 7)).tolist():
        for cut in range(7):
            assert set(NGrams(size, tokens[:cut]).banned(tokens[cut:])) == set(NGrams(size, tokens).banned())


@pytest.mark.parametrize(
    ("draft", "error"),
    [([VOCABULARY], ValueError), ([-1], ValueError), ("text", TypeError), ([[1]], ValueError)],
)
def test_a_bad_draft_is_named(draft, error):
    with pytest.raises(error, match="draft"):
        tiny_engine().submit(Request([1], draft=draft))
    with pytest.raises(ValueError, match="speculate"):
        tiny_engine(speculate="yes")
