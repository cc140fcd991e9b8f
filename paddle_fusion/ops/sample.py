"""Token sampling, with temperature, top-k, top-p and min-p."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.device import device_of
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.tensors import (
    UNKNOWN,
    count_up,
    is_empty,
    size_of,
    to_device_of,
    untraced,
    values_are_cheap,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import EAGER_ONLY, NativeOp, Run

NO_TOKEN = -1  # for a row that holds a NaN, or only -inf


class Filters(NamedTuple):
    """Filters in custom_ops/api/sample.h."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    def checked(self) -> Filters:
        """The same filters, in a form that float32 holds."""
        checks.number("temperature", self.temperature, 0)
        checks.integer("top_k", self.top_k)
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            checks.number(name, share, 0)
            if share > 1:
                raise ValueError(f"{name} is {share}; expected at most 1")
        return self._replace(top_k=min(self.top_k, 2**40))


def check_seed(seed: object) -> None:
    if seed is not None:
        checks.integer("seed", seed)


def seeded_draw(seed: int, step: int) -> float:
    """Uniform on [0, 1) and exact in float32. A hash, so that it is the same on every device."""
    digest = hashlib.blake2b(f"{seed} {step}".encode(), digest_size=3).digest()
    return int.from_bytes(digest, "big") / 2**24


@untraced
def sample(
    logits: Tensor,
    *,
    temperature: float | Sequence[float] = 1.0,
    top_k: int | Sequence[int] = 0,
    top_p: float | Sequence[float] = 1.0,
    min_p: float | Sequence[float] = 0.0,
    seed: int | Sequence[int | None] | None = None,
    step: int | Sequence[int] = 0,
) -> Tensor:
    """Draws a token for each row of `logits` [B, V]. -> int64 [B]

    Temperature, top-k, top-p and min-p apply in that order, as in Transformers. Temperature 0 takes the
    largest logit, and of equal ones the first. Each option is one number, or one for each row. A row's token
    depends only on its logits, options, `seed` and `step`; without a seed it follows `paddle.seed`.
    """
    checks.tensor("logits", logits, ranks=(2,))
    rows = _by_row(
        logits.shape[0], temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed, step=step
    )
    filters = np.array([Filters(*row[:4]).checked() for row in rows], "float32").reshape(-1, 4)
    draws = np.array([_draw(*row[4:]) for row in rows], "float32")
    unseeded = np.isnan(draws) & (filters[:, 0] > 0)
    if isinstance(logits, Tensor):
        count = len(logits)
        if unseeded.any():
            draws = np.where(unseeded, paddle.rand([count], "float32").numpy(), draws)
        operands = np.broadcast_to(filters, (count, 4)), np.broadcast_to(np.nan_to_num(draws), count)
        tokens = Sample.run(logits.detach(), *(to_device_of(logits, x.copy()) for x in operands))
    else:
        random = paddle.rand([size_of(logits, 0)], "float32")
        by_row = to_device_of(logits, filters) + paddle.zeros_like(random).unsqueeze(1)
        random = random * to_device_of(logits, unseeded.astype("float32"))
        tokens = Sample.run(logits, by_row, random + to_device_of(logits, np.nan_to_num(draws)))
    if values_are_cheap(tokens) and (bad := np.flatnonzero(tokens.numpy() == NO_TOKEN)).size:
        raise ValueError(f"logits holds a NaN, or only -inf, in row {bad[0]}; expected a token to choose")
    return tokens


def _by_row(rows: int, **options: Any) -> list[tuple[Any, ...]]:
    """The options' values for each row; once for all, if none is a sequence."""
    options = {name: x.tolist() if isinstance(x, Tensor | np.ndarray) else x for name, x in options.items()}
    listed = {name: x for name, x in options.items() if isinstance(x, list | tuple | range)}
    count = len(next(iter(listed.values()))) if listed and rows == UNKNOWN else rows
    for name, x in listed.items():
        if len(x) != count:
            raise ValueError(
                f"{name} has {len(x)} entries; expected one number, or {count}, one for each row"
            )
    return [
        tuple(x[row] if name in listed else x for name, x in options.items())
        for row in range(count if listed else 1)
    ]


def _draw(seed: int | None, step: int) -> float:
    check_seed(seed)
    checks.integer("step", step)
    return math.nan if seed is None else seeded_draw(seed, step)


class Sample(Operator, name="sample"):
    """A row's token is the first at which the cumulative probability of those kept exceeds its draw."""

    logits: Tensor
    filters: Tensor  # [B, 4]
    draws: Tensor

    native_constraints = (EAGER_ONLY,)

    def check(self) -> None:
        if self.logits.shape[1] == 0:
            raise ValueError(f"logits has shape {list(self.logits.shape)}; expected at least one token")

    def native(self, run: Run) -> Tensor:
        return run(_SAMPLE, (self.logits, self.filters, self.draws), ())[0]

    def fallback(self) -> Tensor:
        if is_empty(self.logits):
            return to_device_of(self.logits, np.zeros(0, "int64"))
        # A long cumulative sum needs float64, which only the CPU is sure to have.
        dtype = "float64" if device_of(self.logits) == "cpu" else "float32"
        logits = self.logits.astype(dtype)
        temperature, top_k, top_p, min_p = self.filters.astype(dtype).split(4, axis=1)
        spoilt = paddle.isnan(logits).any(axis=1)
        logits = masked_fill(logits, paddle.isnan(logits), -math.inf)
        largest, vocab_size = logits.max(axis=1, keepdim=True), size_of(logits, 1)

        greedy = temperature <= 0
        exponents = masked_fill(
            (logits - largest) / masked_fill(temperature, greedy, 1.0), logits >= largest, 0.0
        )
        ranked = paddle.sort(logits, axis=1, descending=True)
        k = (
            masked_fill(masked_fill(top_k, top_k < 1, 2.0**40), greedy, 1.0)
            .astype("int64")
            .clip(1, vocab_size)
        )
        least = paddle.take_along_axis(ranked, k - 1, 1, broadcast=False)
        weights = masked_fill(exponents.exp(), (logits < least) | (exponents < -87), 0.0)
        weights = _keep_top_p(weights, masked_fill(top_p, greedy, 1.0))
        weights = masked_fill(weights, weights < min_p, 0.0)

        draws = self.draws.astype(dtype).unsqueeze(1) * (~greedy).astype(dtype)
        cumulative, kept = weights.cumsum(1), (weights > 0).astype("int64")
        passed = (cumulative <= draws * cumulative[:, -1:]).astype("int64")
        # Of the tokens kept, the first that the draw has not passed; the last, if rounding passed them all.
        rank = paddle.minimum((kept * passed).sum(1, keepdim=True), kept.sum(1, keepdim=True) - 1)
        tokens = (kept.cumsum(1) <= rank).astype("int64").sum(1)
        return masked_fill(tokens, spoilt | (largest[:, 0] <= -math.inf), NO_TOKEN)


_SAMPLE = NativeOp(kernels.sample)


def _keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keeps a token while those ranked above it hold less than top_p. Of equal ones, later ranks higher."""
    ranked = paddle.sort(weights, axis=1, descending=True)
    cumulative = ranked.cumsum(1)
    limit = (top_p * cumulative[:, -1:]).astype("float32").astype(weights.dtype)  # as the kernel rounds it
    needed = (cumulative - ranked < limit) | (top_p >= 1) | (count_up(size_of(ranked, 1), ranked) < 1)
    count = needed.astype("int64").sum(1, keepdim=True)
    least = paddle.take_along_axis(ranked, count - 1, 1, broadcast=False)
    tied = (weights >= least) & (weights <= least)  # Paddle's == takes close values for equal
    surplus = (weights >= least).astype("int64").sum(1, keepdim=True) - count
    return masked_fill(weights, (weights < least) | (tied & (tied.astype("int64").cumsum(1) <= surplus)), 0.0)
