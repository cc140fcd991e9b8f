"""Test cases and the reference for `masked_softmax`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..framework import F, Tensor
from ..inputs import additive, keep, normal
from ..numerics import Array, Result, Round, sum_to
from ..spec import Case, Operator, case


def softmax(r: Round, scores: Array, mask: Array) -> tuple[Array, Array]:
    """Probabilities and log-sum-exp. A hidden score is -inf even if it was NaN."""
    if mask is not None and mask.dtype == bool:
        scores = np.where(mask, scores, -np.inf)
    elif mask is not None:
        scores = np.where(mask == -np.inf, -np.inf, r(scores + mask))
    row_max = scores.max(-1, keepdims=True, initial=-np.inf)
    fully_masked_rows = row_max == -np.inf
    weights = r(np.exp(r(scores - np.where(fully_masked_rows, 0, row_max))))
    total = np.where(fully_masked_rows, 1, r(weights.sum(-1, keepdims=True)))
    return r(weights / total), (row_max + np.log(total))[..., 0]


def softmax_backward(r: Round, p: Array, dp: Array, dlse: Array = 0.0) -> Array:
    return r(p * r(dp - r(r(p * dp).sum(-1, keepdims=True)) + dlse))


def _formula(r: Round, x: Array, mask: Array = None, scale: float = 1.0) -> Result:
    p, _ = softmax(r, r(x * scale), mask)

    def backward(dp: Array) -> dict[str, Array]:
        ds = softmax_backward(r, p, dp)
        return {"x": r(ds * scale), "mask": sum_to(ds, np.shape(mask))}

    return (p,), backward


def _plain(x: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    return F.softmax((x if scale is None else x * scale) + mask)


def _cases() -> Iterator[Case]:
    for operator in ("masked_softmax", "masked_softmax_"):
        yield case(operator, "model", x=normal(2, 2, 16, 16), mask=additive(2, 1, 16, 16), scale=0.125)
        yield case(operator, "bool", x=normal(2, 3, 17), mask=keep(3, 17), scale=-2.0)
        yield case(operator, "blind-rows", x=normal(9, 8), mask=keep(9, 1, share=0.5))
        yield case(operator, "wide", x=normal(4099, spread=30))
        yield case(operator, "rank-5", x=normal(2, 3, 2, 2, 5), mask=additive(2, 1, 2, 1, 5, dtype="float32"))
        yield case(operator, "many-rows", x=normal(1031, 40), mask=keep(40))
        yield case(operator, "trained-mask", x=normal(3, 4, 5), mask=normal(4, 5))
        yield case(operator, "no-rows", x=normal(0, 8))


OPERATORS = [
    Operator("masked_softmax", _formula, _plain),
    Operator("masked_softmax_", _formula, _plain, overwrites="x"),
]
CASES = list(_cases())
BENCHMARKS = [
    case(entry.name, "12x512x512", x=normal(1, 12, 512, 512), mask=additive(1, 1, 512, 512))
    for entry in OPERATORS
]
