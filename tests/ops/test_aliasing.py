"""Inputs that share memory with what an operator writes, and views that must stay views."""

import paddle
import pytest

import paddle_fusion as pf
from tests.ops.helpers import assert_close, randn

pytestmark = pytest.mark.usefixtures("cpu_only")


@pytest.mark.parametrize(
    "mask_of", [lambda x: x[0], lambda x: x, lambda x: x[1:2], lambda x: x.T, lambda x: x[:, :1]]
)
def test_softmax_in_place_with_a_view_of_itself_as_mask(backend, mask_of):
    x = randn(5, 5)
    expected = pf.masked_softmax(x.clone(), mask_of(x).clone(), scale=0.5)
    assert_close(pf.masked_softmax_(x, mask_of(x), scale=0.5), expected, 0)


def filled_cache():
    cache = pf.nn.KVCache(1, 1, 4, capacity=8)
    cache.append(randn(1, 8, 1, 4, seed=1), randn(1, 8, 1, 4, seed=2))
    return cache


def test_a_cache_appends_views_of_itself(backend):
    cache = filled_cache()
    keys, values = cache.values[:, :5], cache.keys[:, :5]
    expected = keys.clone(), values.clone()
    cache.truncate(2)
    cache.append(keys, values)
    assert_close(cache.keys[:, 2:], expected[0], 0)
    assert_close(cache.values[:, 2:], expected[1], 0)


def test_a_cache_attends_with_views_of_itself_for_every_input(backend):
    def attend(prepare):
        cache = filled_cache()
        keys, values = cache.keys.flatten(), cache.values.flatten()
        assert keys.data_ptr() == cache.keys.data_ptr()
        qkv, cos, sin = (
            keys[:24].reshape([1, 2, 12]),
            values[4:12].reshape([2, 4]),
            keys[4:12].reshape([2, 4]),
        )
        inputs = [prepare(x) for x in (qkv, cos, sin)] + [None, prepare(values[4:10].reshape([2, 3]))]
        cache.truncate(1)
        return cache.attend_qkv(*inputs, num_heads=1), cache.keys, cache.values

    for found, expected in zip(attend(lambda x: x), attend(paddle.clone), strict=True):
        assert_close(found, expected, 0)


def test_a_strided_input_remains_a_view_of_its_base(native):
    base = randn(4, 6)
    view = base.T
    pf.rms_norm(view)
    base[0, 1] = 7.0
    assert view[1, 0].item() == 7


def test_one_signature_serves_shared_and_separate_tensors(backend):
    x, y = randn(3, 7), randn(3, 7, seed=1)
    for _ in range(2):
        pf.add_rms_norm(x, x)
    assert_close(pf.add_rms_norm(x, y)[1], x + y)
