"""Test cases and the reference for the repetition penalty."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..framework import Tensor, paddle
from ..inputs import ids, normal
from ..numerics import Array, Result, Round
from ..spec import Case, Operator, case


def _formula(r: Round, logits: Array, input_ids: Array, penalty: float) -> Result:
    seen = np.zeros(logits.shape, bool)
    for row in np.ndindex(logits.shape[:-1]):
        seen[row][input_ids[row][input_ids[row] >= 0]] = True

    def penalise(x: Array) -> Array:
        return r(np.where(seen, np.where(logits < 0, x * penalty, x / penalty), x))

    return (penalise(logits),), lambda dy: {"logits": penalise(dy)}


def _plain(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    seen = paddle.take_along_axis(logits, input_ids, 1, broadcast=False)
    penalised = paddle.where(seen < 0, seen * penalty, seen / penalty)
    return paddle.put_along_axis(logits, input_ids, penalised, 1, broadcast=False)


def _cases() -> Iterator[Case]:
    for operator in ("repetition_penalty", "repetition_penalty_"):
        for label, logits, history, penalty in (
            ("model", normal(2, 1000), ids(2, 30, below=1000), 1.3),
            ("repeats-and-padding", normal(3, 17), ids(3, 20, least=-9, below=9, dtype="int32"), 2.0),
            ("rank-1", normal(9), ids(4, below=9), 0.5),
            ("no-history", normal(2, 9), ids(2, 0, below=9), 2.0),
            ("no-batch", normal(0, 9), ids(0, 3, below=9), 2.0),
        ):
            yield case(operator, label, logits=logits, input_ids=history, penalty=penalty)


OPERATORS = [
    Operator("repetition_penalty", _formula, _plain),
    Operator("repetition_penalty_", _formula, _plain, overwrites="logits"),
]
CASES = list(_cases())

# A penalty near 1 keeps the logits in range while they are overwritten again and again.
BENCHMARKS = [
    case(
        entry.name, "4x151936", logits=normal(4, 151936), input_ids=ids(4, 512, below=151936), penalty=1.0001
    )
    for entry in OPERATORS
]
