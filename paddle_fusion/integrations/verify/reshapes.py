"""Checks that a traced reshape only merges and splits axes, and never regroups lengths.

Reading [length, batch] as [batch, length] shuffles the tokens. Repeating such a shuffle undoes it at some
sizes and not at others, so trial runs cannot rule it out.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from paddle_fusion.integrations.verify.symbols import NotPlain, Traced

Sizes = tuple[int, ...]  # one for each run


class _Axis(NamedTuple):
    size: Sizes
    stride: Sizes  # in row-major order


class Reshapes:
    """Remembers, for one trace, the order in which lengths were merged into each longer axis."""

    def __init__(self) -> None:
        self._parts: dict[Sizes, list[_Axis]] = {}  # with strides in units of the merged axis's

    def check(self, before: Traced, after: Traced) -> None:
        """Raises `NotPlain` unless every length keeps its stride."""
        lengths = [
            _Axis(part.size, tuple(m * n for m, n in zip(part.stride, axis.stride, strict=True)))
            for axis in _symbolic_axes(before)
            for part in self._parts.setdefault(axis.size, [_Axis(axis.size, (1, 1))])
        ]
        for axis in _symbolic_axes(after):
            parts = [
                _Axis(x.size, tuple(m // n for m, n in zip(x.stride, axis.stride, strict=True)))
                for x in lengths
                if _lies_in(x, axis)
            ]
            if not parts or self._parts.setdefault(axis.size, parts) != parts:
                raise NotPlain("it reshapes across the batch or sequence axis")


def _symbolic_axes(x: Traced) -> list[_Axis]:
    shapes = [run.shape for run in x.runs]
    return [
        _Axis(size, tuple(math.prod(shape[index + 1 :]) for shape in shapes))
        for index, size in enumerate(zip(*shapes, strict=True))
        if size[0] != size[1]
    ]


def _lies_in(inner: _Axis, outer: _Axis) -> bool:
    return all(
        stride % outer_stride == 0 and (outer_size * outer_stride) % (size * stride) == 0
        for size, stride, outer_size, outer_stride in zip(*inner, *outer, strict=True)
    )
