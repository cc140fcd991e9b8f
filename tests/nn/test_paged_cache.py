import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.verify import inputs_of
from tests.ops.helpers import assert_close, randn, tensor


def indices(*values):
    return [paddle.to_tensor(x) for x in values]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("BFloat16", 2e-2), (paddle.float16, 2e-3)]
)
def test_rows_of_their_own_lengths_attend_as_dense_ones_do(backend, dtype, tolerance):
    cache = pf.nn.PagedKVCache(2, 2, 8, dtype, num_pages=9, page_size=4)
    given = {
        row: [randn(12, n, 8, seed=3 * i + j) for j, n in enumerate((4, 2, 2))] for i, row in enumerate("abc")
    }
    for counts in ({"a": 5, "b": 2}, {"b": 1, "a": 1}, {"c": 7, "a": 1, "b": 0}, {"b": 9, "c": 1}):
        spans = {row: slice(cache.length(row), cache.length(row) + n) for row, n in counts.items() if n}
        q, k, v = (paddle.concat([given[row][i][span] for row, span in spans.items()]) for i in range(3))
        with cache.append(counts) as batch:
            found = cache.attend(1, batch, q, k, v, window=(6, 0))
            cache.write(0, batch, v, k)
        dense = {row: pf.attention(*(x[None] for x in given[row]), window=(6, 0))[0] for row in spans}
        assert_close(found, paddle.concat([dense[row][span] for row, span in spans.items()]), tolerance)
    assert [cache.length(row) for row in "abcd"] == [7, 12, 8, 0] and cache.free_pages == 2
    cache.truncate("b", 5)
    cache.release("a")
    assert [cache.length(row) for row in "abc"] == [0, 5, 8] and cache.free_pages == 5


def test_an_append_that_fails_leaves_the_cache_as_it_was(backend):
    cache, x = pf.nn.PagedKVCache(1, 1, 8, num_pages=3, page_size=4), randn(6, 1, 8)
    with cache.append({0: 3}):
        pass
    for counts, k, layer, message in (
        ({0: 2, 1: 5}, x, 0, "the sequences need 3 more page.*the 2 free"),
        ({0: 2, 1: 3}, x, 0, r"k has shape \[6, 1, 8\]; expected \[5, 1, 8\], one row for each new token"),
        ({0: 2, 1: 4}, x, 1, "layer is 1; expected one below 1"),
        ({0: 2, 1: 4}, randn(6, 1, 8, trainable=True), 0, "needs a gradient"),
        ({0: -1}, x, 0, "a count is -1"),
    ):
        with pytest.raises(ValueError, match=message), cache.append(counts) as batch:
            cache.write(layer, batch, k, k)
        assert (cache.length(0), cache.length(1), cache.free_pages) == (3, 0, 2)


def test_a_length_may_not_run_past_the_page_table(cpu_only, backend):
    v = tensor(np.arange(16).reshape(1, 1, 16, 1))
    q, k = paddle.zeros([1, 1, 1]), paddle.zeros_like(v)
    assert pf.paged_attention(q, k, v, *indices([[0]], [16])).item() == 7.5
    for arguments, message in (
        (([[0]], [17]), "kv_lengths holds 17; expected 0 to the 16 tokens"),
        (([[0]], [-1]), "kv_lengths holds -1"),
        (([[0, 1]], [17]), r"page_table holds 1; expected values in \[0, 1\)"),
        (([[-1]], [1]), "page_table holds -1"),
        (([[0]], [1], [0, 2]), "cu_seqlens_q holds 2"),
        (([[0]], [1], [0]), r"cu_seqlens_q has shape \[1\]; expected \[2\]"),
        (([[0], [0]], [1, 1]), "one row for each token of q"),
    ):
        with pytest.raises(ValueError, match=message):
            pf.paged_attention(q, k, v, *indices(*arguments))
    assert v.flatten().tolist() == list(range(16)) and not k.numpy().any()


@pytest.mark.parametrize("label", ["model", "gaps", "window"])
def test_paged_attention_in_a_static_graph(cpu_only, label):
    case = next(case for case in CASES if case.name == f"paged_attention-{label}")
    tensors, options = inputs_of(case, "float32"), case.options

    def attend(tensors):
        return pf.paged_attention(**tensors, **options)

    assert_close(paddle.jit.to_static(attend, full_graph=True)(tensors), attend(tensors))
