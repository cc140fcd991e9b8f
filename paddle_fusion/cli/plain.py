"""What a model writes without this package: the yardstick of `bench`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.astype("float32")
    return (wide * paddle.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).astype(x.dtype) * weight


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        a, b = paddle.chunk(x, 2, axis=-1)
        return x * cos.unsqueeze(1) + paddle.concat([-b, a], axis=-1) * sin.unsqueeze(1)

    return rotate(q), rotate(k)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (x.repeat_interleave(group, axis=2) for x in (k, v))
    if causal and q.place.is_cpu_place():  # where Paddle 3.0 has no `is_causal`
        mask = paddle.full([1, 1, q.shape[1], k.shape[1]], -1e4).triu(1)
        return F.scaled_dot_product_attention(q, k, v, mask, training=False)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, training=False)


# They take the arguments of `cases.BENCHMARKS`, and no others.
PLAIN: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    "swiglu": lambda x, y: F.silu(x) * y,
    "geglu": lambda x, y: F.gelu(x, approximate=True) * y,
    "bias_act": lambda x, bias: F.gelu(x + bias, approximate=True),
    "rope": _rope,
    "attention": _attention,
    "masked_softmax": lambda x, mask: F.softmax(x + mask),
    "linear_cross_entropy": lambda hidden, weight, labels: F.cross_entropy(hidden @ weight, labels),
}
