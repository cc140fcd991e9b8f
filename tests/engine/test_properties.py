"""Seeded random histories of the page table, and random engines, against plain models of each."""

import numpy as np
import pytest
from hypothesis import strategies as st

import paddle_fusion as pf
from tests.engine.tiny import exact_answer, tensor, tiny_engine, varied_requests
from tests.ops.test_properties import seeded


@seeded
def test_the_page_table_keeps_each_rows_tokens_apart(data):
    draw, size = data.draw, data.draw(st.integers(1, 5))
    cache, held, serial = pf.nn.PagedKVCache(1, 1, 2, num_pages=8, page_size=size), {}, 0
    rows = st.sampled_from("abcd")
    for action in draw(st.lists(st.sampled_from(["append", "append", "truncate", "release"]), max_size=20)):
        if action == "release":
            cache.release(row := draw(rows))
            held.pop(row, None)
        elif action == "truncate":
            row = draw(rows)
            held[row] = held.get(row, [])[: draw(st.integers(0, cache.length(row)))]
            cache.truncate(row, len(held[row]))
        else:
            counts = draw(st.dictionaries(rows, st.integers(1, 9), min_size=1))
            values = list(range(serial, serial := serial + sum(counts.values())))
            new = iter(values)
            grown = held | {
                row: held.get(row, []) + [next(new) for _ in range(n)] for row, n in counts.items()
            }
            if sum(-(-len(tokens) // size) for tokens in grown.values()) > 8:
                with pytest.raises(ValueError, match="more page"), cache.append(counts):
                    pass
                continue
            v = tensor(np.repeat(values, 2).reshape(-1, 1, 2))
            with cache.append(counts) as batch:  # with equal scores, each token gets the mean so far
                found = cache.attend(0, batch, v * 0, v, v).numpy()[:, 0, 0]
            held = grown
            means = [
                np.cumsum(held[row])[-n:] / np.arange(1, len(held[row]) + 1)[-n:] for row, n in counts.items()
            ]
            np.testing.assert_allclose(found, np.concatenate(means), rtol=1e-5, atol=1e-5)
        assert cache.free_pages == 8 - sum(-(-len(tokens) // size) for tokens in held.values())


@seeded
def test_any_engine_gives_the_exact_answers(data):
    draw = data.draw
    sizes = {name: draw(st.integers(1, 20)) for name in ("batch_size", "page_size", "chunk_size")}
    engine = tiny_engine(cache_tokens=draw(st.integers(40, 99)), **sizes)
    requests = varied_requests(draw(st.integers(1, 4)), longest=25, seed=draw(st.integers(0, 99)))
    assert [answer.tokens for answer in engine.generate(requests)] == list(map(exact_answer, requests))
    assert engine.pages_in_use == 0
