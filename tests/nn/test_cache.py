import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.nn import KVCache
from tests.nn.oracle import assert_close, attend, causal_bias, rotate, tensor, wide

DTYPES = ["float32", "bfloat16", "float16"]


def split(qkv, heads, kv_heads, groups):
    batch, length, width = qkv.shape
    runs = qkv.reshape(batch, length, groups, -1, width // (heads + 2 * kv_heads))
    cuts = np.cumsum([heads // groups, kv_heads // groups])
    return [x.reshape(batch, length, -1, x.shape[-1]) for x in np.split(runs, cuts, axis=3)]


def filled(rng, dtype="float32", batch=2, length=5):
    cache = KVCache(batch, 2, 8, dtype, capacity=length + 1)
    cache.append(*(tensor(rng.normal(size=(batch, length, 2, 8)), dtype) for _ in "kv"))
    return cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotary", "groups", "interleaved"),
    [(9, 3, 64, 64, 1, False), (4, 2, 18, 10, 2, True), (2, 2, 72, 72, 1, False)],
)
def test_prefill_then_decode(kernels, dtype, heads, kv_heads, head_size, rotary, groups, interleaved):
    rng = np.random.default_rng(0)
    cache = KVCache(2, kv_heads, head_size, dtype, capacity=4)
    cos, sin = (tensor(rng.uniform(-1, 1, (120, rotary))) for _ in range(2))
    keys = values = np.zeros((2, 0, kv_heads, head_size))
    # The three ways to give positions: a whole table, the new tokens' rows, and ids.
    for count, way in [(3, "whole"), (1, "own"), (1, "whole"), (70, "ids"), (1, "ids"), (20, "whole")]:
        rows = slice(cache.length, cache.length + count)
        tables = {
            "whole": (cos, sin),
            "own": (cos[None, rows], sin[None, rows]),
            "ids": (cos, sin, paddle.arange(rows.start, rows.stop)),
        }[way]
        qkv = tensor(rng.normal(size=(2, count, (heads + 2 * kv_heads) * head_size)), dtype)
        with pf.record_backends() as served:
            q = cache.append_qkv(qkv, *tables, num_heads=heads, groups=groups, interleaved=interleaved)
            output = cache.attend(q)
        assert {backend for _, backend in served} == {kernels}

        plain_q, k, v = split(wide(qkv), heads, kv_heads, groups)
        turned_q, k = (rotate(x, wide(cos)[rows], wide(sin)[rows], interleaved) for x in (plain_q, k))
        keys, values = np.concatenate([keys, k], 1), np.concatenate([values, v], 1)
        assert_close(q, turned_q, dtype)
        assert_close(cache.keys, keys, dtype)
        np.testing.assert_array_equal(wide(cache.values), values)
        assert_close(
            output, attend(wide(q), wide(cache.keys), values, causal_bias(count, rows.stop))[0], dtype
        )


@pytest.mark.parametrize("queries", [1, 3])
def test_attention_options(kernels, queries):
    rng = np.random.default_rng(1)
    cache, q = filled(rng, length=300), tensor(rng.normal(size=(2, queries, 4, 8)))
    arrays = wide(q), wide(cache.keys), wide(cache.values)
    keep = rng.random((2, 1, 1, 300)) < [[[[0.5]]], [[[0.0]]]]
    assert_close(
        cache.attend(q, paddle.to_tensor(keep), causal=False), attend(*arrays, np.where(keep, 0, -np.inf))[0]
    )
    bias = tensor(rng.normal(size=(4, queries, 300)))
    assert_close(
        cache.attend(q, bias, scale=0.5, window=[7, None], softcap=2.0),
        attend(*arrays, wide(bias) + causal_bias(queries, 300, 7), 0.5, 2.0)[0],
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"causal": False, "scale": 0.5}, {"window": [3, None], "softcap": 2.0}], ids=str
)
def test_one_call_appends_and_attends(kernels, dtype, options):
    rng = np.random.default_rng(5)
    once, twice = (KVCache(2, 2, 8, dtype, capacity=4) for _ in range(2))
    tables = [tensor(rng.uniform(-1, 1, (40, 6))) for _ in range(2)]
    layout = {"num_heads": 4, "groups": 2, "interleaved": True}
    for count in (3, 1, 1, 20, 0, 1):
        qkv = tensor(rng.normal(size=(2, count, 64)), dtype)
        mask = paddle.to_tensor(rng.random((2, 1, count, once.length + count)) < 0.8)
        expected = twice.attend(twice.append_qkv(qkv, *tables, **layout), mask, **options)
        assert_close(once.attend_qkv(qkv, *tables, mask=mask, **layout, **options), wide(expected), dtype)
    assert (once.keys.tolist(), once.values.tolist()) == (twice.keys.tolist(), twice.values.tolist())


@pytest.mark.usefixtures("cpu_only")
def test_forgotten_tokens_are_never_read(kernels):
    rng = np.random.default_rng(2)
    cache, q = filled(rng), tensor(rng.normal(size=(2, 1, 4, 8)))
    before = wide(cache.attend(q))
    cache.append(*[paddle.full([2, 40, 2, 8], np.nan)] * 2)
    cache.truncate(5)
    assert_close(cache.attend(q), before)
    cache.reset()
    assert_close(cache.attend(q), np.zeros_like(before))


def test_without_tables_nothing_is_rotated(kernels):
    cache = KVCache(1, 1, 2)
    q = cache.append_qkv(tensor([[[1, 2, 3, 4, 5, 6]]]), num_heads=1)
    assert [x.flatten().tolist() for x in (q, cache.keys, cache.values)] == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.usefixtures("cpu_only")
def test_grows_geometrically_and_otherwise_stays_in_place():
    cache, token, places = KVCache(1, 1, 2, capacity=1), paddle.ones([1, 1, 1, 2]), set()
    for _ in range(100):
        cache.append(token, token)
        places.add((cache.capacity, cache.keys.data_ptr()))
    assert sorted(capacity for capacity, _ in places) == [1, 2, 4, 8, 16, 32, 64, 128]


@pytest.mark.parametrize("dtype", DTYPES)
def test_reorder_for_beams(dtype):
    cache = filled(np.random.default_rng(3), dtype)
    keys, values = wide(cache.keys), wide(cache.values)
    cache.reorder(paddle.to_tensor([1, 1, 0], "int32"))
    new = tensor(np.arange(48).reshape(3, 1, 2, 8), dtype)
    cache.append(new, new)
    np.testing.assert_array_equal(wide(cache.keys), np.concatenate([keys[[1, 1, 0]], wide(new)], 1))
    np.testing.assert_array_equal(wide(cache.values)[:, :5], values[[1, 1, 0]])


def ones(*shape, **options):
    return tensor(np.ones(shape), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.append(ones(1, 9, 2, 8), ones(1, 9, 2, 8)), r"k has shape \[1, 9, 2, 8\]"),
        (lambda c: c.append(ones(2, 9, 2, 8), ones(2, 9, 3, 8)), r"v has shape \[2, 9, 3, 8\]"),
        (lambda c: c.append(ones(2, 9, 2, 8), ones(2, 1, 2, 8)), "the shape of k"),
        (lambda c: c.append(ones(2, 1, 2, 8), ones(2, 1, 2, 8, dtype="float16")), "v has dtype float16"),
        (lambda c: c.append(ones(2, 1, 2, 8, trainable=True), ones(2, 1, 2, 8)), "k needs a gradient"),
        (lambda c: c.append_qkv(ones(3, 9, 64), num_heads=4), r"qkv has shape \[3, 9, 64\]"),
        (lambda c: c.append_qkv(ones(2, 9, 64), num_heads=2), r"qkv has shape \[2, 9, 64\]"),
        (lambda c: c.append_qkv(ones(2, 64), num_heads=4), "expected rank 3"),
        (lambda c: c.append_qkv(ones(2, 9, 64, dtype="bfloat16"), num_heads=4), "qkv has dtype bfloat16"),
        (lambda c: c.append_qkv(ones(2, 1, 64), ones(3, 8), ones(3, 8), num_heads=4), "cos has 3 rows"),
        (
            lambda c: c.append_qkv(
                ones(2, 1, 64), ones(3, 8), ones(3, 8), paddle.to_tensor([3]), num_heads=4
            ),
            "position_ids",
        ),
        (lambda c: c.attend_qkv(ones(3, 9, 64), num_heads=4), r"qkv has shape \[3, 9, 64\]"),
        (lambda c: c.attend_qkv(ones(2, 9, 64), mask=ones(9, 5), num_heads=4), r"mask has shape \[9, 5\]"),
        (lambda c: c.attend(ones(2, 1, 3, 8)), "divisor of the 3 query heads"),
        (lambda c: c.reorder([0, 2]), r"indices is \[0, 2\]"),
        (lambda c: c.reorder([-1]), "indices is -1"),
        (lambda c: c.truncate(6), "length is 6"),
    ],
)
def test_an_error_leaves_the_cache_as_it_was(call, message, request):
    if message == "position_ids":  # an accelerator does not read them
        request.getfixturevalue("cpu_only")
    cache = filled(np.random.default_rng(4))
    before = repr(cache), cache.keys.tolist(), cache.values.tolist()
    with pytest.raises((TypeError, ValueError), match=message):
        call(cache)
    assert (repr(cache), cache.keys.tolist(), cache.values.tolist()) == before
