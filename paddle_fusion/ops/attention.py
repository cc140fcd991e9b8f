"""Attention with memory linear in length, on dense batches or packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import no_gradient
from paddle_fusion.core.layouts import bshd_sizes
from paddle_fusion.core.tensors import (
    INDEX_DTYPES,
    UNKNOWN,
    dtype_name,
    moved_to_device_of,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.attention_options import (
    ScoreOptions,
    Window,
    check_heads,
    native_head_dim,
    scale_for,
    score_options,
)
from paddle_fusion.ops.blockwise.attention import attend_dense, attend_packed
from paddle_fusion.ops.head_padding import differ_in_head_dim, to_one_head_dim, with_head_dim
from paddle_fusion.ops.native import Inputs, NativeOp, Run


@untraced
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    layout: str = "bshd",
    return_lse: bool = False,
    compute_dtype: str | None = None,
) -> Any:
    """softmax(cap(q kᵀ * scale) + mask) v, where cap(s) = softcap * tanh(s / softcap).

    `layout` is "bshd" or "bhsd", for inputs and output. Key/value heads divide query heads, and `v` may
    have its own head size, which is then the output's. Query i
    of S stands at key i + K - S: `causal` hides the keys after it, and `window=(left, right)` counts
    its visible neighbours, None for unlimited. `mask` broadcasts to [B, H, S, K] and is bool (True
    keeps) or additive. A row that sees no key gives zeros. `dropout` follows `paddle.seed`.

    With `return_lse`, returns (output, lse): the scores' log-sum-exp as [B, H, S] in float32 (float64
    for float64), -inf where no key is seen. Both are differentiable.

    `compute_dtype` ("bfloat16" or "int8") lets a CPU's matrix unit round the operands of the two
    products. A call that needs a gradient, or has dropout, stays in float32.
    """
    seed = moved_to_device_of(q, paddle.randint(0, 2**31 - 1, [1], dtype="int64")) if dropout != 0 else None
    scores = score_options(causal, scale, window, softcap, compute_dtype)
    rest = dropout, checks.lowered(layout), return_lse
    if not differ_in_head_dim(q, k, v):
        return Attention.run(q, k, v, mask, seed, scores, *rest)
    result = Attention.run(*to_one_head_dim(q, k, v), mask, seed, _scaled_for(q, scores), *rest)
    output = with_head_dim(result[0] if return_lse else result, v.shape[-1])
    return (output, result[1]) if return_lse else output


@untraced
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    compute_dtype: str | None = None,
) -> Tensor:
    """Attention within each of several sequences packed as [tokens, H, D].

    Sequence i owns rows cu_seqlens[i] to cu_seqlens[i + 1]. Offsets start at 0, sequences may be empty,
    and rows past the last offset give zeros. `compute_dtype` is as in `attention`.
    """
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    scores = score_options(causal, scale, None, None, compute_dtype)
    if not differ_in_head_dim(q, k, v):
        return AttentionVarlen.run(q, k, v, cu_seqlens_q, cu_seqlens_k, scores)
    output = AttentionVarlen.run(
        *to_one_head_dim(q, k, v), cu_seqlens_q, cu_seqlens_k, _scaled_for(q, scores)
    )
    return with_head_dim(output, v.shape[-1])


def _scaled_for(q: Tensor, scores: ScoreOptions) -> ScoreOptions:
    return scores._replace(scale=q.shape[-1] ** -0.5) if scores.scale is None else scores


class Attention(Operator, name="attention"):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    seed: Tensor | None
    scores: ScoreOptions
    dropout: float
    layout: str
    return_lse: bool

    native_constraints = (native_head_dim(lambda call: call.q), no_gradient("mask"))

    def check(self) -> None:
        checks.choice("layout", self.layout, ("bshd", "bhsd"))
        _check_qkv(self.q, self.k, self.v, self.layout)
        batch, length, heads, _ = bshd_sizes(self.q, self.layout)
        checks.mask(self.mask, [batch, heads, length, self.k.shape[self.layout.index("s")]])
        self.scores.check()
        checks.flag("return_lse", self.return_lse)
        checks.number("dropout", self.dropout, 0)
        if self.dropout >= 1:
            raise ValueError(f"dropout is {self.dropout}; expected a probability below 1")

    def native(self, run: Run) -> Any:
        inputs = self.q, self.k, self.v, self.mask, self.seed
        options = *self.scores.native(self.q, self.k, self.v), float(self.dropout), self.layout
        outputs = run(_ATTENTION, inputs, options, 2 if self.return_lse else 1)
        return tuple(outputs[:2]) if self.return_lse else outputs[0]

    def fallback(self) -> Any:
        return attend_dense(self)


class AttentionVarlen(Operator, name="attention_varlen"):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    scores: ScoreOptions  # with no window or soft cap

    layout = "shd"
    native_constraints = (native_head_dim(lambda call: call.q),)

    def check(self) -> None:
        _check_qkv(self.q, self.k, self.v, self.layout)
        checks.tensor("cu_seqlens_q", self.cu_seqlens_q, INDEX_DTYPES, (1,))
        checks.tensor("cu_seqlens_k", self.cu_seqlens_k, INDEX_DTYPES, (1,))
        if self.cu_seqlens_q.shape[0] == 0:
            raise ValueError("cu_seqlens_q is empty; expected offsets that start at 0")
        checks.shape("cu_seqlens_k", self.cu_seqlens_k, self.cu_seqlens_q.shape, "the shape of cu_seqlens_q")
        self.scores.check()

    def native(self, run: Run) -> Tensor:
        inputs = self.q, self.k, self.v, self.cu_seqlens_q, self.cu_seqlens_k
        scores = self.scores
        options = bool(scores.causal), scale_for(self.q, scores.scale), scores.compute(*inputs[:3])
        return run(_VARLEN, inputs, options)[0]

    def fallback(self) -> Tensor:
        return attend_packed(self)


def _with_statistics(inputs: Inputs, outputs: Sequence[Tensor]) -> Inputs:
    return *inputs, outputs[0], outputs[-1]


_ATTENTION = NativeOp(kernels.attention, kernels.attention_grad, _with_statistics)
_VARLEN = NativeOp(kernels.attention_varlen, kernels.attention_varlen_grad, _with_statistics)


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    checks.tensor("q", q, ranks=(len(layout),))
    checks.tensor("k", k, (dtype_name(q),))
    checks.tensor("v", v, (dtype_name(q),))
    expected = [size if axis in "bd" else UNKNOWN for axis, size in zip(layout, q.shape, strict=True)]
    checks.shape("k", k, expected, "to go with q")
    checks.shape("v", v, k.shape, "the shape of k")
    check_heads("k", q.shape[layout.index("h")], k.shape[layout.index("h")])
