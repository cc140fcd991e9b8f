"""The symbolic tensors and lengths on which a forward is traced.

Each holds the values of two concrete runs, with different batch sizes and sequence lengths. An axis with the
same size in both is static, such as a head size. The size of any other axis is a symbolic `Length`, which
cannot be compared or used as an index.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.integrations.verify.formula import MASK, Formula

BATCH, QUERIES, HELD, KEYS = (2, 3), (3, 5), (4, 6), (7, 11)  # in the two runs; KEYS = HELD + QUERIES
ROWS = (13, 17)  # of a rotary table that does not depend on the call


class NotPlain(Exception):
    """The code does something that the allow-list lacks."""


class Raised(Exception):
    """The code itself raises `error`, for such a call."""

    def __init__(self, error: BaseException | type[BaseException]) -> None:
        super().__init__(repr(error)[:120])
        self.type = error if isinstance(error, type) else type(error)


@dataclass(frozen=True, eq=False)
class Length:
    """A sum of multiples of the lengths of axes, each named by its two sizes, and of a constant."""

    multiples: dict[tuple[int, ...], int]
    is_difference: bool = False  # it may then only place a triangle's diagonal

    @classmethod
    def of(cls, size: int | tuple[int, int] | Length) -> Length:
        if isinstance(size, Length):
            return size
        if isinstance(size, tuple):
            return cls({HELD: 1, QUERIES: 1} if size == KEYS else {size: 1})
        if not isinstance(size, int | np.integer):
            raise NotPlain("it computes with a length")
        return cls({(1, 1): int(size)})

    def at(self, run: int) -> int:
        return sum(sizes[run] * count for sizes, count in self.multiples.items())

    def plus(self, other: int | Length, sign: int) -> Length:
        other, counts = Length.of(other), Counter(self.multiples)
        counts.update({sizes: sign * count for sizes, count in other.multiples.items()})
        is_difference = self.is_difference or other.is_difference or sign < 0 or min(counts.values()) < 0
        return Length({sizes: count for sizes, count in counts.items() if count}, is_difference)

    def times(self, other: int | Length) -> Length:
        other = Length.of(other)
        sizes = self.at(0) * other.at(0), self.at(1) * other.at(1)
        return Length({sizes: 1}, self.is_difference or other.is_difference or min(sizes) <= 0)


@dataclass(eq=False)
class Traced:
    """A tensor. The runs are float32, or bool; `dtype` is the one that it would have."""

    runs: tuple[Tensor, Tensor]
    formula: Formula | None  # None for a mask that the code builds from constants, whose runs are exact
    dtype: paddle.dtype
    origin: str = ""  # the step that made it

    @property
    def shape(self) -> list[int | Length]:
        sizes = zip(self.runs[0].shape, self.runs[1].shape, strict=True)
        return [m if m == n else Length.of((m, n)) for m, n in sizes]

    @property
    def shape_as_read(self) -> list[int | Length]:
        """A mask may broadcast, or be wider than the keys, so its lengths are its own and size nothing."""
        if self.formula != MASK:
            return self.shape
        return [x if isinstance(x, int) else Length({(x.at(0), x.at(1), 0): 1}, True) for x in self.shape]

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Of the axes that are not static."""
        return [(m, n) for m, n in zip(self.runs[0].shape, self.runs[1].shape, strict=True) if m != n]


def traced(shape: Sequence[int | tuple[int, int] | Length], formula: Formula, dtype: paddle.dtype) -> Traced:
    first, second = (paddle.zeros([Length.of(size).at(run) for size in shape], "float32") for run in range(2))
    return Traced((first, second), formula, dtype)


@dataclass(eq=False)
class Argument:
    """A flag, or a tensor that no form reads. Code may hand it on, or ask whether it is given."""

    name: str
    value: object
    may_be_absent: bool = False  # it is one of the `**kwargs`
    has_default: bool = False  # if it is absent, some code has put another value than None in its place


def may_be_absent(x: object) -> TypeGuard[Argument]:
    return isinstance(x, Argument) and x.may_be_absent


class Unknown:
    """Whether a tensor needs a gradient. Code may hold that, but not branch on it."""


class TensorClass(Unknown):
    """`type(x)` of a tensor, which may be that of a parameter or of a static graph's value."""


class Updated(Unknown):
    """What a cache's `update` returns. Code may only unpack it into two names: it may be no pair."""

    def __init__(self, keys: Traced, values: Traced) -> None:
        self.pair = keys, values


@dataclass(eq=False)
class Lazy:
    """A generator, or the result of `zip` and the like. As in Python, it runs when it is read, and once."""

    items: Iterator[object]


class Pair(tuple[Traced, ...]):
    """An argument that callers give as a tuple or as a list."""


class Keywords(dict[str, object]):
    """The `**kwargs` of the forward. A call may have only some of these."""


class Cache:
    """A cache object, of any class."""

    updates = 0
