"""Softmax over the last axis, with its scale and mask folded in."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator, untraced


@untraced
def masked_softmax(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """softmax(x * scale + mask). `mask` is bool (True keeps) or additive; a wholly masked row gives zeros."""
    return _MASKED_SOFTMAX.run(x, mask, scale)


@untraced
def masked_softmax_(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """`masked_softmax` written into `x`, which it returns."""
    return _MASKED_SOFTMAX_.run(x, mask, scale)


def _check_masked_softmax(x: Tensor, mask: Tensor | None, scale: float) -> None:
    checks.tensor("x", x)
    checks.mask(mask, x.shape)
    checks.number("scale", scale)


def _check_masked_softmax_(x: Tensor, mask: Tensor | None, scale: float) -> None:
    _check_masked_softmax(x, mask, scale)


_MASKED_SOFTMAX = Operator(_check_masked_softmax)
_MASKED_SOFTMAX_ = Operator(_check_masked_softmax_)
