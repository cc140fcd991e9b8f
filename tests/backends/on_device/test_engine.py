"""The engine runs operator by operator here, and gives the float64 reference's tokens."""

import paddle

import paddle_fusion as pf
from tests.engine.tiny import exact_answer, tiny_engine, varied_requests


def test_a_batch_gives_the_exact_tokens():
    engine, requests = tiny_engine(batch_size=3, page_size=8, chunk_size=16), varied_requests(4, longest=24)
    assert engine.weights.embedding.place._equals(paddle.ones([1]).place)
    with pf.record_backends() as served:
        answers = engine.generate(requests)
    assert ("decoder_step", "cpu") not in served
    assert [answer.tokens for answer in answers] == [exact_answer(request) for request in requests]
    assert engine.pages_in_use == 0
