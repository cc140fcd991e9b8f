"""Norms of each head, and values whose head size is not the queries'."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from tests.rotary import oracle
from tests.rotary.oracle import TOLERANCE, assert_close, ids, randn, tensor, wide


def normed_q(q, heads, turn, weight):
    size = len(q) // heads
    cos, sin = (tensor([[x] * size]) for x in turn)
    qkv = tensor([[[*q, *[1] * 2 * size]]])
    return pf.rope_qkv(qkv, cos, sin, num_heads=heads, num_kv_heads=1, q_norm=tensor(weight), eps=0)[
        0
    ].flatten()


def test_each_head_is_normalised_alone_and_before_it_turns(backend):
    assert_close(normed_q([1, 1, 7, 7], 2, (1, 0), [1, 1]), [1, 1, 1, 1])
    assert_close(normed_q([1, 7], 1, (0, 1), [1, 2]), [-2.8, 0.2])
    with pytest.raises(ValueError, match=r"q_norm has shape \[4\]; expected \[2\]"):
        normed_q([1, 1, 7, 7], 2, (1, 0), [1] * 4)


def test_norms_join_the_rotations_own_call(native):
    with pf.record_backends() as served:
        normed_q([1, 7], 1, (0, 1), [1, 2])
    assert served == {("rope_qkv", "cpu"): 1}


def test_narrow_values(backend):
    v = tensor([[[[1, 2]], [[3, 4]]]])
    assert pf.attention(paddle.zeros([1, 1, 1, 4]), paddle.zeros([1, 2, 1, 4]), v).tolist() == [[[[2, 3]]]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("value_dim", [5, 20])
@pytest.mark.parametrize("packed", [False, True])
def test_another_value_size_and_its_gradients(backend, dtype, value_dim, packed):
    shapes = [(4, 12), (2, 12), (2, value_dim)]
    q, k, v = (randn(1, 9, *shape, seed=i, dtype=dtype, trainable=True) for i, shape in enumerate(shapes))
    upstream, visible = randn(1, 9, 4, value_dim, dtype=dtype), np.tri(9)
    if packed:
        output = pf.attention_varlen(*(x.squeeze(0) for x in (q, k, v)), ids([0, 9]), causal=True).unsqueeze(
            0
        )
    else:
        output, _ = pf.attention(q, k, v, causal=True, return_lse=True)
    output.backward(upstream)
    expected = (
        oracle.attend(q, k, v, visible)[0],
        *oracle.attention_gradients(q, k, v, upstream, visible, None),
    )
    for found, wanted in zip((output, q.grad, k.grad, v.grad), expected, strict=True):
        assert found.dtype == q.dtype
        assert_close(found, wanted, TOLERANCE[dtype])


def test_a_cache_of_narrow_values(backend):
    q, k, v = (randn(2, 6, *shape, seed=i) for i, shape in enumerate([(4, 12), (2, 12), (2, 5)]))
    cache = pf.nn.KVCache(2, 2, 12, value_dim=5, capacity=2)
    for tokens in (slice(0, 4), slice(4, 6)):
        cache.append(k[:, tokens], v[:, tokens])
    assert_close(cache.values, wide(v), 0)
    assert_close(cache.attend(q), oracle.attend(q, k, v, np.tri(6))[0].reshape(2, 6, 20))
