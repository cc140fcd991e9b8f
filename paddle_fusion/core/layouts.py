"""Tensor layouts, named by their axes in order: b batch, s sequence, h heads, d head size."""

from __future__ import annotations

from paddle import Tensor


def bshd_sizes(x: Tensor, layout: str) -> tuple[int, int, int, int]:
    sizes = x.shape
    return sizes[layout.index("b")], sizes[layout.index("s")], sizes[layout.index("h")], sizes[3]


def relayout(x: Tensor, source: str, target: str) -> Tensor:
    return x if source == target else x.transpose([source.index(axis) for axis in target])


def table_as_bnr(table: Tensor, layout: str) -> Tensor:
    """A rotary table of any accepted rank as [batch or 1, rows, rotary width]."""
    if len(table.shape) == 4:
        return relayout(table, layout, "bshd").squeeze(2)
    return table.unsqueeze(0) if len(table.shape) == 2 else table
