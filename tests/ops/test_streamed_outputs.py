"""From 16 MiB, gated activations and RoPE write past the caches."""

import numpy as np
import paddle
import pytest

import paddle_fusion as pf


@pytest.mark.parametrize("width", [4096, 4100])  # whole cache lines, and not
@pytest.mark.parametrize("merged", [False, True])
def test_a_large_swiglu_and_its_gradients_match_float64(native, set_threads, merged, width):
    set_threads(2)
    values = np.random.default_rng(0).standard_normal((1025, 2 * width), np.float32)
    gate, up = np.split(values.astype("float64"), 2, axis=1)
    sigmoid = 1 / (1 + np.exp(-gate))
    inputs = [paddle.to_tensor(x, stop_gradient=False) for x in np.split(values, 1 if merged else 2, axis=1)]
    with pf.use_backend("cpu"):
        out = pf.swiglu(*inputs)
    gradients = np.hstack([x.numpy() for x in paddle.grad(out.sum(), inputs)])
    np.testing.assert_allclose(out.numpy(), gate * sigmoid * up, 1e-5, 1e-6)
    expected = np.hstack([sigmoid * (1 + gate * (1 - sigmoid)) * up, gate * sigmoid])
    np.testing.assert_allclose(gradients, expected, 1e-5, 5e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "width"), [(128, 128), (128, 64), (80, 80), (72, 32)])
def test_a_large_rope_is_its_two_halves(native, set_threads, size, width, interleaved):
    set_threads(2)
    tokens = 2**22 // (16 * size) + 2
    qkv, cos, sin = paddle.rand([1, tokens, 16 * size]), *paddle.rand([2, tokens, width])

    def rotate(rows):
        options = {"num_heads": 12, "num_kv_heads": 2, "interleaved": interleaved}
        return [x.numpy() for x in pf.rope_qkv(qkv[:, rows], cos[rows], sin[rows], **options)]

    with pf.use_backend("cpu"):
        parts = map(rotate, (slice(None), slice(tokens // 2), slice(tokens // 2, None)))
        for whole, *halves in zip(*parts, strict=True):
            np.testing.assert_allclose(whole, np.concatenate(halves, axis=1), 0, 2e-7)
