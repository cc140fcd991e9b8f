"""An accelerator speculates only when told to, and then gives the same tokens in fewer steps."""

from dataclasses import replace

import pytest

import paddle_fusion as pf
from tests.engine.tiny import exact_answer, tiny_engine, varied_requests

pytestmark = pytest.mark.platforms  # see LEFT_OUT in ../test_simulated.py


def test_by_default_a_right_draft_saves_no_step():
    request = replace(varied_requests(1, longest=6)[0], max_new_tokens=4, stop_tokens=[])
    tokens = exact_answer(request)
    (answer,) = tiny_engine().generate([replace(request, draft=tokens)])
    assert (answer.tokens, answer.steps) == (tokens, 4)


def test_right_and_wrong_guesses_change_no_token():
    """One request is greedy; the other samples, and has an image. Each draft has one wrong token."""
    requests = [replace(x, max_new_tokens=7, stop_tokens=[]) for x in varied_requests(2, longest=12)]
    expected = [exact_answer(request) for request in requests]
    drafts = [[*tokens[:5], (tokens[5] + 1) % 60, *tokens[6:]] for tokens in expected]
    engine = tiny_engine(page_size=4, speculate="always")
    with pf.record_backends() as served:
        answers = engine.generate([replace(x, draft=y) for x, y in zip(requests, drafts, strict=True)])
    assert ("decoder_step", "cpu") not in served
    assert [answer.tokens for answer in answers] == expected
    assert all(answer.steps < 7 for answer in answers) and engine.pages_in_use == 0
