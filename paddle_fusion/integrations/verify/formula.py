"""Symbolic expressions for tensors, ignoring constant factors and the order of elements.

A formula is a sum of products of named factors: `2 q·table` means that the term q times table is added twice.
If a forward and a fused implementation have the same formula, they can differ only in constants and layout,
and running test inputs reveals either. Any extra term, however small, or extra function, however close to the
identity, gives a different formula. A constant can hide from test inputs only behind a norm, or where another
cancels it, so a formula notes whether it has been scaled.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

Product = tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    terms: frozenset[tuple[Product, int]]  # each with the number of times that it is added
    is_scaled: bool = field(default=False, compare=False)  # by a constant other than 1, since a projection

    @classmethod
    def named(cls, name: str) -> Formula:
        return cls(frozenset({((name,), 1)}))

    def __add__(self, other: Formula) -> Formula:
        return _of(self._counts + other._counts, self, other)

    def __or__(self, other: Formula) -> Formula:
        """Side by side, as in a concatenation."""
        return _of(self._counts | other._counts, self, other)

    def __mul__(self, other: Formula) -> Formula:
        counts: Counter[Product] = Counter()
        for first, m in self.terms:
            for second, n in other.terms:
                counts[tuple(sorted(first + second))] += m * n
        return _of(counts, self, other)

    def __str__(self) -> str:
        terms = sorted(f"{f'{n} ' * (n > 1)}{'·'.join(factors) or 'c'}" for factors, n in self.terms)
        return " + ".join(terms)

    @property
    def is_one_call(self) -> bool:
        """Whether it is f(...) alone, with no other term or factor."""
        factors = [factor for product, _ in self.terms for factor in product]
        return len(self.terms) == len(factors) == 1 and factors[0].endswith(")") and not self.is_scaled

    @property
    def _counts(self) -> Counter[Product]:
        return Counter(dict(self.terms))


def _of(counts: Counter[Product], *sources: Formula) -> Formula:
    return Formula(frozenset(counts.items()), any(x.is_scaled for x in sources))


def applied(function: str, *arguments: Formula) -> Formula:
    return _of(Formula.named(f"{function}({', '.join(map(str, arguments))})")._counts, *arguments)


def rsqrt(x: Formula) -> Formula:
    return applied("inverse", applied("sqrt", x))


def centred(x: Formula) -> Formula:
    return x + applied("mean", x)


def normalised(x: Formula) -> Formula:
    """x / sqrt(mean(x²) + eps)"""
    return x * rsqrt(applied("mean", x * x) + CONSTANT)


CONSTANT = Formula(frozenset({((), 1)}))
SCALE = Formula(CONSTANT.terms, is_scaled=True)
INPUT, TABLE, ANGLES, MASK, CAUSAL, PAST = map(
    Formula.named, ("x", "table", "angles", "mask", "causal", "past")
)
