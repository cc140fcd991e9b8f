"""Test cases and the reference for `sample`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..framework import F, Tensor, paddle
from ..inputs import additive, normal
from ..numerics import Array, Result, Round
from ..spec import Case, Input, Operator, case


def kept_probabilities(logits: Array, temperature: float, top_k: int, top_p: float, min_p: float) -> Array:
    """One row's distribution after the filters, each applied to the softmax of what the last one left."""

    def softmax(x: Array) -> Array:
        weights = np.exp(x - x.max())
        return weights / weights.sum()

    if temperature == 0:
        return np.arange(len(logits)) == logits.argmax()
    x = logits.astype("float64") / temperature
    if top_k:
        x[x < np.sort(x)[-min(top_k, len(x))]] = -np.inf
    rising = np.argsort(x, kind="stable")
    x[rising[:-1][softmax(x)[rising].cumsum()[:-1] <= 1 - top_p]] = -np.inf
    x[softmax(x) < min_p * softmax(x).max()] = -np.inf
    return softmax(x)


def _draw(seed: int, step: int) -> float:
    """The first 24 bits of a hash, as a fraction. Changing it would change every seeded answer."""
    return int(hashlib.blake2b(f"{seed} {step}".encode(), digest_size=3).hexdigest(), 16) / 2**24


def _formula(r: Round, logits: Array, **options: Any) -> Result:
    options = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0, "step": 0} | options
    tokens = []
    for row, x in enumerate(logits):
        *filters, seed, step = (value[row] if np.ndim(value) else value for value in options.values())
        tokens.append((kept_probabilities(x, *filters).cumsum() > _draw(seed, step)).argmax())
    return (np.array(tokens, "int64"),), lambda *_: {}


def _plain(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Tensor:
    """With our draw in the place of `multinomial`'s, so that the tokens can be compared."""
    x = logits / temperature
    x = x.masked_fill(x < x.topk(top_k)[0][:, -1:], -1e30)
    rising = x.argsort(1)
    tail = (F.softmax(x.take_along_axis(rising, 1)).cumsum(1) <= 1 - top_p).astype("float32")
    x = x - 1e30 * paddle.zeros_like(x).put_along_axis(rising, tail, 1)
    return (F.softmax(x).cumsum(1) <= _draw(seed, 0)).astype("int64").sum(1)


def _logits(rows: int, vocab_size: int) -> Input:
    return normal(rows, vocab_size, spread=2.0, trainable=False)


def _cases() -> Iterator[Case]:
    def sample(label: str, logits: Input, rows: int, **options: object) -> Case:
        return case("sample", label, logits=logits, seed=7, step=list(range(rows)), **options)

    ties = Input(lambda random: random.integers(0, 4, (24, 37)).astype("float32"))
    yield case("sample", "model", logits=_logits(8, 1000), temperature=0.8, top_k=50, top_p=0.9, seed=1)
    yield sample("unfiltered", _logits(24, 301), 24)
    yield sample("greedy-ties", ties, 24, temperature=0)
    yield sample("top-k-ties", ties, 24, top_k=11)
    yield sample("top-p-ties", ties, 24, top_p=0.83)
    yield sample("min-p", _logits(24, 17), 24, temperature=2.0, min_p=0.3)
    yield sample("hidden", additive(24, 70), 24, top_k=60)
    yield sample("one-token", _logits(3, 1), 3, top_k=5, top_p=0.5)
    by_row = {"temperature": [0, 1e-30, 9.0, 1.0], "top_k": [3, 0, 10**20, 1], "top_p": [1, 0.5, 0.0, 1]}
    yield sample("by-row", _logits(4, 90), 4, **by_row, min_p=[0, 0, 0.1, 1])
    yield sample("many-tokens", _logits(3, 30011), 3, top_p=0.6)
    yield sample("no-rows", _logits(0, 9), 0)


OPERATORS = [Operator("sample", _formula, _plain, output_dtypes=lambda dtypes: {0: "int64"})]
CASES = list(_cases())
BENCHMARKS = [
    case("sample", "4x151936", logits=_logits(4, 151936), temperature=0.8, top_k=50, top_p=0.9, seed=1)
]
