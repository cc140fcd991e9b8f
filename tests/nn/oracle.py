"""The layers' formulas in float64 NumPy."""

import math

import numpy as np
import paddle

ROUNDING = {"float32": 2.0**-19, "bfloat16": 2.0**-8, "float16": 2.0**-10}


def wide(x):
    return x.astype("float32").numpy().astype("float64")


def tensor(array, dtype="float32", trainable=False):
    x = paddle.to_tensor(np.asarray(array, "float32")).astype(dtype)
    x.stop_gradient = not trainable
    return x


def assert_close(found, expected, dtype="float32"):
    assert list(found.shape) == list(expected.shape)
    bound = ROUNDING[dtype] * max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(wide(found), expected, rtol=0, atol=bound)


def as_kept(weight, weight_dtype):
    """The values that a layer with this `weight_dtype` computes with."""
    values = weight.astype("float32").numpy()
    if weight_dtype == "int8":
        step = np.abs(values).max(0) / np.float32(127)
        return np.round(values / step).astype("float64") * step
    if weight_dtype == "bfloat16":
        bits = values.view("uint32")
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("float32")
    return values.astype("float16" if weight_dtype == "float16" else "float32").astype("float64")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate * sigmoid(gate) * up


ACTIVATIONS = {
    None: lambda x: x,
    "swiglu": swiglu,
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
}


def rotate(x, cos, sin, interleaved=False):
    """x is [B, S, H, D], and the tables broadcast to [B, S, R]."""
    width = cos.shape[-1]
    first = np.arange(0, width, 2) if interleaved else np.arange(width // 2)
    second = first + (1 if interleaved else width // 2)
    partner = np.empty_like(x[..., :width])
    partner[..., first], partner[..., second] = -x[..., second], x[..., first]
    turned = x[..., :width] * cos[..., None, :] + partner * sin[..., None, :]
    return np.concatenate([turned, x[..., width:]], axis=-1)


def attend(q, k, v, bias=0.0, scale=None, softcap=None):
    """Returns the output [B, S, H * D] and the weights [B, H, S, K]."""
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bshd,bkhd->bhsk", q, k) * (scale or q.shape[3] ** -0.5)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e30))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhsk,bkhd->bshd", weights, v).reshape(*q.shape[:2], -1), weights


def causal_bias(queries, keys, left=None):
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return np.where((behind >= 0) & (behind <= (keys if left is None else left)), 0.0, -np.inf)
