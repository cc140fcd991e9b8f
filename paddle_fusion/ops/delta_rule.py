"""The gated delta rule: the linear attention of Qwen3-Next and Qwen3.5."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import UNKNOWN, dtype_name, is_empty, size_of, to_device_of, untraced
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import NativeOp, Run, needs_constants
from paddle_fusion.ops.sequences import check_state, scan_sequences, zero_state

_CHUNK = 64
_NO_MEMORY = -1e4  # a log decay whose exp is 0, and which unlike -inf can be multiplied by 0


@untraced
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token: S = exp(g) S;  S += k (beta (v - Sᵀk))ᵀ;  out = Sᵀq * scale. Returns (out, the last S).

    `q` and `k` are [B, S, Hk, Dk], `v` is [B, S, Hv, Dv], `g` and `beta` are [B, S, Hv], and `state` is
    [B, Hv, Dk, Dv] in float32, zeros if absent. With `cu_seqlens`, B is 1 and each sequence has its state.
    """
    return GatedDeltaRule.run(q, k, v, g, beta, state, cu_seqlens, scale, normalize_qk)


class GatedDeltaRule(Operator, name="gated_delta_rule"):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float | None
    normalize_qk: bool

    def check(self) -> None:
        q, v = self.q, self.v
        checks.tensor("q", q, ranks=(4,))
        checks.like("k", self.k, "q", q)
        checks.tensor("v", v)
        checks.shape("v", v, [*q.shape[:2], UNKNOWN, UNKNOWN], "to go with q")
        if min(*q.shape[2:], *v.shape[2:]) < 1 or v.shape[2] % q.shape[2]:
            raise ValueError(
                f"v has shape {list(v.shape)} and q {list(q.shape)}; "
                "expected heads and head sizes of at least 1, and v's heads to be a multiple of q's"
            )
        for name, x in ("g", self.g), ("beta", self.beta):
            checks.tensor(name, x)
            checks.shape(name, x, v.shape[:3], "one for each head of v")
        if self.state is not None:
            checks.tensor("state", self.state, sorted({"float32", self._state_dtype}))
        check_state(self.state, q, self.cu_seqlens, self._state_row)
        if self.scale is not None:
            checks.number("scale", self.scale)
        checks.flag("normalize_qk", self.normalize_qk)

    def native(self, run: Run) -> tuple[Tensor, ...]:
        state = self._state() if needs_constants(self.q) else self.state
        inputs = self.q, self.k, self.v, self.g, self.beta, state, self.cu_seqlens
        return tuple(run(_DELTA_RULE, inputs, (self._scale, bool(self.normalize_qk)), 2)[:2])

    def fallback(self) -> tuple[Tensor, Tensor]:
        tensors = [widen(x, self.q) for x in (self.v, self.q, self.k, self.g, self.beta)]
        out, state = scan_sequences(self._scan, tensors, widen(self._state(), self.q), self.cu_seqlens)
        return out.astype(self.q.dtype) if is_empty(out) else narrow(out, self.q), state

    @property
    def _scale(self) -> float:
        return float(self.q.shape[3] ** -0.5 if self.scale is None else self.scale)

    @property
    def _state_row(self) -> list[int]:
        return [self.v.shape[2], self.q.shape[3], self.v.shape[3]]

    @property
    def _state_dtype(self) -> str:
        return "float64" if dtype_name(self.q) == "float64" else "float32"

    def _state(self) -> Tensor:
        if self.state is not None:
            return self.state
        return zero_state(self.q, self.cu_seqlens, self._state_row, self._state_dtype)

    def _scan(self, tensors: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        v, q, k, g, beta = tensors
        if self.normalize_qk:
            q, k = (x * paddle.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        length, heads = v.shape[1:3]
        if (group := heads // q.shape[2]) > 1:
            q, k = (paddle.concat([x] * group, -1).reshape([0, 0, heads, x.shape[3]]) for x in (q, k))
        columns = q * self._scale, k, v, g.clip(min=_NO_MEMORY).unsqueeze(-1), beta.unsqueeze(-1)
        by_head = [x.transpose([0, 2, 1, 3]) for x in columns]
        # A length that a static graph does not know is one chunk: Paddle cannot differentiate a loop.
        sizes = [min(_CHUNK, length - start) for start in range(0, length, _CHUNK)]
        outputs = []
        for chunk in zip(*[paddle.split(x, sizes, 2) if sizes[1:] else [x] for x in by_head], strict=True):
            out, state = _pass_chunk(state, *chunk)
            outputs.append(out)
        return paddle.concat(outputs, 2).transpose([0, 2, 1, 3]), state


_DELTA_RULE = NativeOp(kernels.gated_delta_rule, kernels.gated_delta_rule_grad)


def _pass_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Tensors are [B, H, tokens, width]. custom_ops/cpu/ops/delta_rule/chunk.h has the formulas."""
    below, seen = _triangle(q, -1), _triangle(q, 0)
    # Each decay sums its own tokens. A difference of running sums would lose a weak one after a strong one.
    decay, from_start = paddle.exp((g * below).cumsum(-2)) * seen, paddle.exp(g.cumsum(-2))
    erasure = beta * decay * below * paddle.matmul(k, k, transpose_y=True)
    u = _solve(erasure, beta * (v - from_start * paddle.matmul(k, state)))
    weights = decay * paddle.matmul(q, k, transpose_y=True)
    out = from_start * paddle.matmul(q, state) + paddle.matmul(weights, u)
    written = paddle.matmul(k.transpose([0, 1, 3, 2]) * decay[:, :, -1:], u)
    kept = from_start[:, :, -1:].expand(
        [-1, -1, state.shape[2], 1]
    )  # its gradient is then summed in two steps
    return out, kept * state + written


def _triangle(x: Tensor, diagonal: int) -> Tensor:
    """[tokens, tokens]: ones up to that diagonal."""
    if x.shape[2] == UNKNOWN:
        return paddle.tril(paddle.ones([size_of(x, 2)] * 2, x.dtype), diagonal)
    return to_device_of(x, np.tri(x.shape[2], k=diagonal, dtype=dtype_name(x)))


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    """(I + lower)⁻¹ right, for a strictly lower triangle. In products, as few plugins have a solver."""
    tokens, dtype = right.shape[2], dtype_name(right)
    if tokens == UNKNOWN:
        return paddle.linalg.triangular_solve(lower, right, upper=False, unitriangular=True)
    # The inverse of the diagonal blocks, which double in size: [A 0; C D]⁻¹ = [A⁻¹ 0; -D⁻¹ C A⁻¹  D⁻¹].
    inverse, (row, column) = to_device_of(right, np.eye(tokens, dtype=dtype)), np.indices((tokens, tokens))
    for level in range((tokens - 1).bit_length()):
        corners = lower * to_device_of(right, ((row ^ column) >> level == 1).astype(dtype))
        inverse = inverse - paddle.matmul(inverse, paddle.matmul(corners, inverse))
    return paddle.matmul(inverse, right)
