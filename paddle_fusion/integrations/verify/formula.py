"""Symbolic expressions for tensors, ignoring constant factors and the order of elements.

A formula is a sum of products of named factors: `2 q·table` means that the term q times table is added twice.
If a forward and a fused implementation have the same formula, they can differ only in constants and layout,
and running test inputs reveals either. Any extra term, however small, or extra function, however close to the
identity, gives a different formula.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

Product = tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    terms: frozenset[tuple[Product, int]]  # each with the number of times that it is added

    @classmethod
    def named(cls, name: str) -> Formula:
        return cls(frozenset({((name,), 1)}))

    def __add__(self, other: Formula) -> Formula:
        return _of(self._counts + other._counts)

    def __or__(self, other: Formula) -> Formula:
        """Side by side, as in a concatenation."""
        return _of(self._counts | other._counts)

    def __mul__(self, other: Formula) -> Formula:
        counts: Counter[Product] = Counter()
        for first, m in self.terms:
            for second, n in other.terms:
                counts[tuple(sorted(first + second))] += m * n
        return _of(counts)

    def __str__(self) -> str:
        terms = sorted(f"{f'{n} ' * (n > 1)}{'·'.join(factors) or 'c'}" for factors, n in self.terms)
        return " + ".join(terms)

    @property
    def _counts(self) -> Counter[Product]:
        return Counter(dict(self.terms))


def _of(counts: Counter[Product]) -> Formula:
    return Formula(frozenset(counts.items()))


def applied(function: str, *arguments: Formula) -> Formula:
    return Formula.named(f"{function}({', '.join(map(str, arguments))})")


def rsqrt(x: Formula) -> Formula:
    return applied("inverse", applied("sqrt", x))


def centred(x: Formula) -> Formula:
    return x + applied("mean", x)


def normalised(x: Formula) -> Formula:
    """x / sqrt(mean(x²) + eps)"""
    return x * rsqrt(applied("mean", x * x) + CONSTANT)


CONSTANT = Formula(frozenset({((), 1)}))
INPUT, TABLE, ANGLES, MASK, CAUSAL, PAST = map(
    Formula.named, ("x", "table", "angles", "mask", "causal", "past")
)
