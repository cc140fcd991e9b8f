"""Turns the rotary tables of a model's own making into those that `rope` takes.

The angles stay the model's, so its scaling and its rounding carry over. Each function is given the
attention layer and the argument from which that layer gets its tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

Tables = tuple[Tensor, Tensor]
TableReader = Callable[[Layer, Any], Tables]


def as_given(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """(cos, sin) with an entry for each channel of a head, or for each of its halves."""
    cos, sin = (paddle.concat([x, x], axis=-1) if 2 * x.shape[-1] == layer.head_dim else x for x in tables)
    return cos, sin


def from_angles(layer: Layer, angles: Tensor) -> Tables:
    return as_given(layer, (angles.cos(), angles.sin()))


def for_adjacent_pairs(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """Half-split tables, for a layer that pairs channel 2i with 2i + 1."""
    cos, sin = (paddle.stack([x[..., : x.shape[-1] // 2]] * 2, axis=-1).flatten(-2) for x in tables)
    return cos, sin


def by_section(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """M-RoPE: [3, B, S, D] to [B, S, D], each run of channels from its own axis of position."""
    rope = getattr(layer, "rope_scaling", None) or layer.config.rope_parameters
    sections = list(rope["mrope_section"]) * 2
    cos, sin = (
        paddle.concat([run[i % 3] for i, run in enumerate(x.split(sections, axis=-1))], axis=-1)
        for x in tables
    )
    return cos, sin
