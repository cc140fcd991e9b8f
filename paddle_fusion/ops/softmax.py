"""Softmax over the last axis, fused with its scale and mask."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import no_gradient
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.precision import connected_zeros, narrow, overwrite, widen
from paddle_fusion.core.tensors import (
    dtype_name,
    is_empty,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import NativeOp, Run, is_writable


@untraced
def masked_softmax(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """softmax(x * scale + mask). `mask` is bool (True keeps) or additive; a wholly masked row gives zeros."""
    return MaskedSoftmax.run(x, mask, scale)


@untraced
def masked_softmax_(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """`masked_softmax` written into `x`, which it returns."""
    return MaskedSoftmaxInPlace.run(x, mask, scale)


class MaskedSoftmax(Operator, name="masked_softmax"):
    x: Tensor
    mask: Tensor | None
    scale: float

    native_constraints = (no_gradient(),)

    def check(self) -> None:
        checks.tensor("x", self.x)
        checks.mask(self.mask, self.x.shape)
        checks.number("scale", self.scale)

    def native(self, run: Run) -> Tensor:
        return run(_SOFTMAX, (self.x, self.mask), (float(self.scale),))[0]

    def fallback(self) -> Tensor:
        x, mask = self.x, self.mask
        if is_empty(x):
            return connected_zeros(x.shape, x, mask)
        scores = widen(x) * float(self.scale)
        return narrow(softmax_and_lse(scores if mask is None else apply_mask(scores, mask))[0], x)


class MaskedSoftmaxInPlace(MaskedSoftmax, name="masked_softmax_"):
    native_is_direct = False

    def native(self, run: Run) -> Tensor:
        if not is_writable(self.x):
            return overwrite(self.x, super().native(run))
        run(_SOFTMAX_IN_PLACE, (self.x, self.mask), (float(self.scale),))
        return self.x

    def fallback(self) -> Tensor:
        return overwrite(self.x, super().fallback())


_SOFTMAX = NativeOp(kernels.masked_softmax)
_SOFTMAX_IN_PLACE = NativeOp(kernels.masked_softmax_inplace)


def hide(scores: Tensor, hidden: Tensor) -> Tensor:
    return masked_fill(scores, hidden, -math.inf)


def apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """scores + mask, in which a hidden score is -inf even if it was NaN."""
    if dtype_name(mask) == "bool":
        return hide(scores, paddle.logical_not(mask))
    bias = widen(mask, scores)
    return hide(scores + bias, bias == -math.inf)


def softmax_and_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and log-sum-exp over the last axis; zeros and -inf for a row that is all -inf.

    Paddle's own softmax floors scores at -64, hides NaN at some widths and has no answer for such a row.
    """
    row_max = scores.detach().max(-1, keepdim=True)
    row_max = masked_fill(row_max, row_max == -math.inf, 0.0)
    shifted = scores - row_max
    # Paddle's exp is not 0 at -inf, and is slow where its result is subnormal.
    negligible = shifted < (-700 if dtype_name(scores) == "float64" else -80)
    weights = masked_fill(paddle.exp(masked_fill(shifted, negligible, 0.0)), negligible, 0.0)
    total = weights.sum(-1, keepdim=True)
    # Not read from the maximum, which is finite under Paddle Inference's oneDNN.
    fully_masked_rows = total == 0
    total = total + fully_masked_rows.astype(scores.dtype)
    return weights / total, masked_fill(row_max + paddle.log(total), fully_masked_rows, -math.inf).squeeze(-1)
