"""Test cases and the reference for `linear_cross_entropy`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..framework import F
from ..inputs import fixed, ids, normal
from ..numerics import Array, Result, Round
from ..spec import Case, Input, Operator, case
from .softmax import softmax


def _formula(
    r: Round, hidden: Array, weight: Array, labels: Array, ignore_index: int = -100, reduction: str = "mean"
) -> Result:
    logits, counted = r(hidden @ weight), labels != ignore_index
    p, lse = softmax(r, logits, None)
    is_label = np.arange(weight.shape[1]) == labels[..., None]
    losses = np.where(counted, r(r(lse) - np.where(is_label, logits, 0).sum(-1)), 0)
    divisor = max(int(counted.sum()), 1) if reduction == "mean" else 1

    def backward(dloss: Array) -> dict[str, Array]:
        dlogits = r(r(p - is_label) * r(counted * dloss / divisor)[..., None])
        rows = (range(labels.ndim), range(labels.ndim))
        return {"hidden": dlogits @ weight.T, "weight": np.tensordot(hidden, dlogits, rows)}

    return (r(losses if reduction == "none" else losses.sum() / divisor),), backward


def loss(label: str, rows: tuple[int, ...], width: int, vocab_size: int, **rest: object) -> Case:
    head = normal(width, vocab_size, spread=width**-0.5)
    tensors = {"hidden": normal(*rows, width), "weight": head, "labels": ids(*rows, below=vocab_size)}
    return case("linear_cross_entropy", label, **tensors | rest)


def _many_chunks(label: str, spread: float = 1.0, **options: object) -> Case:
    """Two whole chunks of the vocabulary and part of a third, where a chunk holds about 2**21 logits.

    Every id is some row's label, so the chunks' edges are, wherever they lie. The other rows are ignored.
    """
    rows, width, vocab_size = 2200, 8, 2053
    values = np.concatenate([np.arange(vocab_size), np.full(rows - vocab_size, -100)])
    labels = Input(lambda random: random.permutation(values).astype("int64"), "int64")
    return loss(
        label, (rows,), width, vocab_size, hidden=normal(rows, width, spread=spread), labels=labels, **options
    )


def _cases() -> Iterator[Case]:
    yield loss("model", (2, 8), 64, 1000)
    for reduction in ("mean", "sum", "none"):
        labels = fixed([[3, -100, 0], [16, 3, -100]], "int64")
        yield loss(f"{reduction}-ignored", (2, 3), 5, 17, labels=labels, reduction=reduction)
    yield loss("ignore-a-word", (20,), 7, 3, labels=ids(20, below=3, dtype="int32"), ignore_index=1)
    yield loss("all-ignored", (2,), 4, 9, labels=fixed([-100, -100], "int64"))
    yield loss("one-word", (3,), 4, 1)
    yield loss("many-words", (5,), 8, 9001, reduction="none")
    yield loss("many-rows", (1031,), 17, 70, reduction="sum")
    yield loss("large-logits", (6,), 8, 50, hidden=normal(6, 8, spread=100), reduction="none")
    yield loss("float32-weight", (6,), 8, 50, weight=normal(8, 50, dtype="float32"))
    yield loss("frozen-weight", (6,), 8, 50, weight=normal(8, 50, trainable=False))
    yield loss("frozen-hidden", (6,), 8, 50, hidden=normal(6, 8, trainable=False))
    yield loss("no-rows", (0,), 8, 50)
    yield loss("no-rows-none", (2, 0), 8, 50, reduction="none")
    yield _many_chunks("many-chunks")
    yield _many_chunks("many-chunks-sharp", spread=10, reduction="none")


OPERATORS = [
    Operator(
        "linear_cross_entropy",
        _formula,
        lambda hidden, weight, labels: F.cross_entropy(hidden @ weight, labels),
    ),
]
CASES = list(_cases())
BENCHMARKS = [loss("256x576x16384", (256,), 576, 16384)]
