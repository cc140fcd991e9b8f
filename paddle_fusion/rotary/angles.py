"""Converts a table of angles to the cos and sin tables that `rope` takes."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import (
    UNKNOWN,
    is_empty,
    needs_gradient,
    size_of,
    to_device_of,
    values_are_cheap,
)
from paddle_fusion.ops.rope_tables import token_rows
from paddle_fusion.rotary.positions import Positions

_ROWS_PER_TOKEN = 4
_MEMO = "_paddle_fusion_tables"


@without_amp
def tables_for(
    name: str, freqs: Tensor, positions: Positions, x: Tensor, layout: str, head_dim: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`rope`'s (cos, sin, position_ids) for the tokens of x, from angles [N, 1, 1, R]."""
    checks.tensor(name, freqs)
    checks.shape(name, freqs, [UNKNOWN, 1, 1, UNKNOWN], "angles for each position")
    width = freqs.shape[3]
    if width != UNKNOWN and (width % 2 or width > head_dim != UNKNOWN):
        raise ValueError(f"{name} has {width} channels; expected an even number of at most {head_dim}")
    ids, rows = positions.ids, positions.rows
    if rows is not None and 0 <= freqs.shape[0] < rows:
        raise ValueError(
            f"{name} has {freqs.shape[0]} rows; expected at least {rows}, for position {rows - 1}"
        )
    angles = freqs.flatten(1)
    is_constant = paddle.in_dynamic_mode() and values_are_cheap(freqs) and not needs_gradient(freqs)
    # Work follows the tokens: a decode step late in a long table reads only its own rows.
    is_dense = rows and (ids is None or rows <= _ROWS_PER_TOKEN * math.prod(ids.shape))
    if is_constant and is_dense:
        cos, sin = _remembered(freqs, widen(angles[:rows], x))
        if ids is not None and positions.in_use is not None:
            ids = masked_fill(ids, ~positions.in_use, cos.shape[0] - 1)
        return cos, sin, ids
    if is_empty(x):  # no row will be read
        return angles, angles, ids
    angles = widen(token_rows(angles, ids, size_of(x, layout.index("s")), "bshd"), x)
    if positions.in_use is not None:
        angles = angles * positions.in_use.astype(angles.dtype).unsqueeze(2)
    return angles.cos(), angles.sin(), None


def _remembered(freqs: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """Every layer of a model passes the same `freqs`, so it carries its last tables.

    They are reused only while the angles are equal in value, which no kind of write can get round.
    One more row, of angle 0, lets padding pass through.
    """
    values = angles.numpy()
    memo = getattr(freqs, _MEMO, None)
    if memo is None or memo[0].dtype != values.dtype or not np.array_equal(memo[0][: len(values)], values):
        padded = np.pad(values, ((0, 1), (0, 0)))
        memo = (values, to_device_of(freqs, np.cos(padded)), to_device_of(freqs, np.sin(padded)))
        setattr(freqs, _MEMO, memo)
    return memo[1], memo[2]
