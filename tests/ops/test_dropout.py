import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fusion as pf
from paddle_fusion.ops.blockwise import blocks
from paddle_fusion.testing.reference import evaluate
from paddle_fusion.testing.verify import to_array
from tests.ops.helpers import assert_close, randn, tensor


def factors(queries, keys, seed, dropout=0.25):
    """What dropout multiplies each weight by, as [2, 4, S, K]: equal scores, and one-hot values."""
    v = tensor(np.broadcast_to(np.eye(keys), (2, 2, keys, keys)))
    paddle.seed(seed)
    output = pf.attention(paddle.zeros([2, 4, queries, keys]), v * 0, v, dropout=dropout, layout="bhsd")
    return to_array(output) * keys


def test_each_weight_is_dropped_or_scaled_up_independently(backend):
    drawn = factors(70, 130, seed=1)
    kept = drawn > 0
    np.testing.assert_allclose(drawn[kept], 1 / 0.75, rtol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    for axis in range(4):
        assert (kept & np.roll(kept, 1, axis)).mean() == pytest.approx(0.75**2, abs=0.01)


def test_the_mask_follows_paddles_seed(backend):
    np.testing.assert_array_equal(factors(5, 20, seed=1), factors(5, 20, seed=1))
    assert (factors(5, 20, seed=1) != factors(5, 20, seed=2)).any()
    q = randn(1, 9, 2, 8)
    assert (
        to_array(pf.attention(q, q, q, dropout=0.5)) != to_array(pf.attention(q, q, q, dropout=0.5))
    ).any()


@pytest.mark.parametrize("queries", [1, 70])
def test_native_kernels_draw_the_fallbacks_mask(native, set_threads, queries):
    set_threads(2)
    with pf.use_backend("paddle"):
        expected = factors(queries, 200, seed=3)
    with pf.use_backend("cpu"):
        np.testing.assert_allclose(factors(queries, 200, seed=3), expected, rtol=1e-5)


@pytest.mark.parametrize("queries", [1, 70])
def test_backward_replays_the_mask(backend, monkeypatch, queries):
    drawn = factors(queries, 130, seed=4)
    monkeypatch.setattr(blocks, "_BLOCK_SCORES", 1)
    shapes = {"q": (2, 4, queries, 8), "k": (2, 2, 130, 8), "v": (2, 2, 130, 8)}
    tensors = {name: randn(*shape, seed=ord(name), trainable=True) for name, shape in shapes.items()}
    options = {"causal": True, "layout": "bhsd", "return_lse": True}
    paddle.seed(4)
    output, lse = pf.attention(**tensors, **options, dropout=0.25)
    paddle.seed(5)
    incoming = randn(*output.shape)
    output.backward(incoming)
    arrays = {name: to_array(x) for name, x in tensors.items()}
    exact, backward = evaluate("attention", arrays | options | {"dropout_factors": drawn})
    assert_close(output, exact[0])
    assert_close(lse, exact[1])
    for name, x in tensors.items():
        assert_close(x.grad, backward(to_array(incoming))[name], 1e-4)


def test_recompute_replays_the_mask(cpu_only, backend):
    def attend(q):
        return pf.attention(q, q, q, dropout=0.5)

    gradients = []
    for run in (attend, lambda q: recompute(attend, q)):
        q = randn(1, 9, 2, 8, trainable=True)
        paddle.seed(6)
        run(q).sum().backward()
        gradients.append(q.grad)
    assert_close(*gradients)
