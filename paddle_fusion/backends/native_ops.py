"""Each operator as a call of our custom ops, which launch the kernel for the tensors' device.

Arguments arrive validated. Paddle wants each attribute in its exact Python type.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.backends import paddle as fallback
from paddle_fusion.backends.paddle.reduction import reduce_losses
from paddle_fusion.core.kernel import Constraint, Kernel, dtypes, require
from paddle_fusion.core.precision import overwrite
from paddle_fusion.core.tensors import KERNEL_DTYPES, needs_gradient, size_of
from paddle_fusion.native import loader

Window = tuple[int | None, int | None]
Parts = tuple[Tensor | None, ...]

_run = loader.run_op
_UNLIMITED = -1
_MAX_REACH = 2**40


def kernel(operator: str, *limits: Constraint) -> Kernel:
    """Empty tensors skip the custom ops: Paddle drops an empty optional input, and 3.0 an empty output."""
    run, limits = globals()[operator], (*limits, dtypes(*KERNEL_DTYPES))
    if operator in fallback.KERNELS:
        return Kernel(run, limits, fallback.KERNELS[operator].run)
    return Kernel(run, (*limits, require(lambda call: not call.has_empty_tensor(), "a tensor is empty")))


def _in_graph(parameter: Tensor | None, absent: float, x: Tensor, width: int | None = None) -> Tensor | None:
    """A static graph cannot differentiate an op that lacks an optional input, so there it gets a constant."""
    if parameter is not None or not paddle.is_grad_enabled():
        return parameter
    return paddle.full([size_of(x, -1) if width is None else width], absent, "float32")


def _norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, *options: Any
) -> Any:
    if not isinstance(x, Tensor):
        weight, bias = _in_graph(weight, 1.0, x), _in_graph(bias, 0.0, x)
    if residual is None:
        return _run("paddle_fusion_norm", x, weight, bias, *options)[0]
    return tuple(_run("paddle_fusion_add_norm", x, residual, weight, bias, *options))


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return _norm(x, None, weight, None, float(eps), float(weight_offset), False)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _norm(x, None, weight, bias, float(eps), 0.0, True)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    return _norm(x, residual, weight, None, float(eps), 0.0, False)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    return _norm(x, residual, weight, bias, float(eps), 0.0, True)


def _gated(x: Tensor, y: Tensor | None, activation: str) -> Tensor:
    if y is None:
        return _run("paddle_fusion_gated_merged", x, activation)[0]
    return _run("paddle_fusion_gated", x, y, activation)[0]


def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    return _gated(x, y, "silu")


def geglu(x: Tensor, y: Tensor | None, approximate: str) -> Tensor:
    return _gated(x, y, "gelu_tanh" if approximate == "tanh" else "gelu")


def bias_act(x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    bias = bias if isinstance(x, Tensor) else _in_graph(bias, 0.0, x)
    return _run("paddle_fusion_bias_act", x, bias, activation)[0]


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None,
    interleaved: bool,
    layout: str,
) -> tuple[Tensor | None, ...]:
    shared = (cos, sin, position_ids, bool(interleaved), layout)
    if k is None or needs_gradient(q, k):
        return tuple([x if x is None else _run("paddle_fusion_rope", x, *shared)[0] for x in (q, k)])
    return tuple(_run("paddle_fusion_rope_qk", q, k, *shared))


def rope_qkv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None,
    key_cos: Tensor | None,
    key_sin: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    groups: int,
    interleaved: bool,
    layout: str,
) -> tuple[Tensor, ...]:
    options = (int(num_heads), int(num_kv_heads), int(groups), bool(interleaved), layout)
    return tuple(_run("paddle_fusion_rope_qkv", qkv, cos, sin, position_ids, key_cos, key_sin, *options))


def rope_append(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    keys: Tensor,
    values: Tensor,
    start: int,
    num_heads: int,
    groups: int,
    interleaved: bool,
) -> Tensor:
    options = (int(start), int(num_heads), int(groups), bool(interleaved))
    return _run("paddle_fusion_rope_append", qkv, cos, sin, position_ids, keys, values, *options)[0]


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def _reach(causal: bool, window: Window | None) -> tuple[int, int]:
    if window is None:
        return _UNLIMITED, 0 if causal else _UNLIMITED
    left, right = (_UNLIMITED if side is None else min(int(side), _MAX_REACH) for side in window)
    return left, 0 if causal else right


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    dropout: float,
    layout: str,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    options = (*_reach(causal, window), _scale(q, scale), float(softcap or 0), float(dropout), layout)
    out, lse, _ = _run("paddle_fusion_attention", q, k, v, mask, seed, *options)
    return (out, lse) if return_lse else out


def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, causal: bool, scale: float | None
) -> Tensor:
    options = (bool(causal), _scale(q, scale))
    return _run("paddle_fusion_attention_varlen", q, k, v, q_offsets, k_offsets, *options)[0]


def cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    length: int,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> Tensor:
    options = (int(length), *_reach(causal, window), _scale(q, scale), float(softcap or 0))
    return _run("paddle_fusion_cached_attention", q, keys, values, mask, *options)[0]


def append_attention(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    start: int,
    num_heads: int,
    groups: int,
    interleaved: bool,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> Tensor:
    tensors = (qkv, cos, sin, position_ids, keys, values, mask)
    append = (int(start), int(num_heads), int(groups), bool(interleaved))
    attend = (*_reach(causal, window), _scale(keys, scale), float(softcap or 0))
    return _run("paddle_fusion_append_attention", *tensors, *append, *attend)[0]


def _is_writable(x: Tensor) -> bool:
    """Whether a custom op would get `x` itself: Paddle hands it a copy of a strided view."""
    return isinstance(x, Tensor) and x.is_contiguous()


def masked_softmax(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return _run("paddle_fusion_masked_softmax", x, mask, float(scale))[0]


def masked_softmax_(x: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if not _is_writable(x):
        return overwrite(x, masked_softmax(x, mask, scale))
    _run("paddle_fusion_masked_softmax_inplace", x, mask, float(scale))
    return x


def repetition_penalty(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    return _run("paddle_fusion_repetition_penalty", logits, input_ids, float(penalty))[0]


def repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    if not _is_writable(logits):
        return overwrite(logits, repetition_penalty(logits, input_ids, penalty))
    _run("paddle_fusion_repetition_penalty_inplace", logits, input_ids, float(penalty))
    return logits


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, width: int) -> Tensor:
    if needs_gradient(weight, bias):
        bias = bias if isinstance(x, Tensor) else _in_graph(bias, 0.0, x, width)
        return _run("paddle_fusion_matmul", x, weight, bias, not x.stop_gradient, not weight.stop_gradient)[0]
    return _run("paddle_fusion_frozen_matmul", x, weight, bias, scales, int(width))[0]


def linear(
    x: Tensor,
    weights: Parts,
    biases: Parts,
    scales: Parts,
    widths: tuple[int, ...],
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    return normed_linear(x, None, 0.0, weights, biases, scales, widths, residual, activation)


def normed_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    weights: Parts,
    biases: Parts,
    scales: Parts,
    widths: tuple[int, ...],
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    parameters = [p for part in zip(weights, scales, biases, strict=True) for p in part if p is not None]
    options = (list(widths), activation or "identity", float(eps))
    return _run("paddle_fusion_linear", x, parameters, residual, norm_weight, *options)[0]


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    options = (int(ignore_index), not hidden.stop_gradient, not weight.stop_gradient)
    rows, ids = hidden.reshape([-1, weight.shape[0]]), labels.flatten()
    losses, _ = _run("paddle_fusion_linear_cross_entropy", rows, weight, ids, *options)
    return reduce_losses(losses, hidden, labels, ignore_index, reduction)
