"""A `KVCache` with a window answers as a whole one does, in bounded memory."""

import numpy as np
import paddle
import pytest

from paddle_fusion.nn import KVCache
from tests.rotary import oracle
from tests.rotary.oracle import assert_close, randn


@pytest.mark.parametrize("window", [0, 5, 90])
@pytest.mark.parametrize("padded", [False, True])
def test_steps_of_any_length(backend, window, padded):
    lengths = [300, *[1] * 150, 7, 100, *[1] * 200]
    total, rows = sum(lengths), np.arange(sum(lengths))
    qkv, kept = randn(1, total, 4 * 8), (rows % 7 > 0) | (not padded)
    q, k, v = qkv.reshape([1, total, 4, 8]).split([2, 1, 1], axis=2)
    behind = rows[:, None] - rows
    expected = oracle.attend(q, k, v, (behind >= 0) & (behind <= window) & kept)[0].reshape(1, total, 16)
    cache, outputs = KVCache(1, 1, 8, window=window, capacity=4), []
    for count in lengths:
        end = cache.length + count
        mask = paddle.to_tensor(kept[:end]) if padded else None
        if len(outputs) % 2:
            outputs.append(cache.attend_qkv(qkv[:, cache.length : end], mask=mask, num_heads=2))
        else:
            outputs.append(cache.attend(cache.append_qkv(qkv[:, cache.length : end], num_heads=2), mask))
    assert_close(paddle.concat(outputs, 1), expected)
    assert cache.length == total and cache.capacity <= 2 * window + 65


def test_what_has_been_dropped_cannot_be_asked_for():
    cache = KVCache(1, 1, 8, window=3, capacity=20)
    for count in (20, 2):
        cache.append(randn(1, count, 1, 8), randn(1, count, 1, 8))
    cache.truncate(20)
    with pytest.raises(ValueError, match="length is 19, which needs keys that the window has dropped"):
        cache.truncate(19)
    with pytest.raises(ValueError, match="q is 2 tokens long"):
        cache.attend(randn(1, 2, 1, 8))
    cache.reset()
    assert cache.keys.shape[1] == 0
