"""Rotation and attention in float64 NumPy, written from their definitions."""

import numpy as np

from paddle_fusion.testing.verify import to_array, to_tensor

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def tensor(values, dtype="float32", trainable=False):
    x = to_tensor(np.asarray(values), dtype)
    x.stop_gradient = not trainable
    return x


def ids(values, dtype="int64"):
    return tensor(values, dtype)


def randn(*shape, seed=0, **options):
    return tensor(np.random.default_rng(seed).standard_normal(shape), **options)


def wide(x):
    return np.asarray(to_array(x) if hasattr(x, "stop_gradient") else x, np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def angles(positions, dim, base=10000.0):
    """[..., dim / 2]"""
    return np.asarray(positions)[..., None] / base ** (np.arange(0, dim, 2) / dim)


def rotate(x, pair_angles, interleaved=False):
    """Multiplies the first pairs of x [..., H, D], as complex numbers, by e^(i angles [..., pairs])."""
    x, pairs = wide(x).copy(), pair_angles.shape[-1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * pair_angles)[..., None, :]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def zigzag(length, size, rank):
    if size == 1:
        return np.arange(length)
    chunks = np.split(np.arange(length), 2 * size)
    return np.concatenate([chunks[rank], chunks[-1 - rank]])


def attend(q, k, v, visible=True, bias=0.0, scale=None):
    """(output [B, S, H, D], weights [B, H, S, K]); a row that sees no key gives zeros."""
    q = wide(q)
    k, v = (wide(x).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bshd,bkhd->bhsk", q, k) * (scale or q.shape[3] ** -0.5) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * visible
    weights /= weights.sum(-1, keepdims=True).clip(min=1e-300)
    return np.einsum("bhsk,bkhd->bshd", weights, v), weights


def attention_gradients(q, k, v, upstream, visible=True, scale=None):
    weights = attend(q, k, v, visible, scale=scale)[1]
    q, upstream, group = wide(q), wide(upstream), q.shape[2] // k.shape[2]
    k, v = (wide(x).repeat(group, axis=2) for x in (k, v))
    by_weight = np.einsum("bshd,bkhd->bhsk", upstream, v)
    by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdims=True))
    by_score *= scale or q.shape[3] ** -0.5
    repeated = np.einsum("bhsk,bshd->bkhd", by_score, q), np.einsum("bhsk,bshd->bkhd", weights, upstream)
    shared = [x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in repeated]
    return np.einsum("bhsk,bkhd->bshd", by_score, k), *shared


def causal(queries, keys):
    return np.tri(queries, keys, keys - queries, dtype=bool)
