"""Validates the cos and sin tables for RoPE, and gathers each token's rows from them."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.nn.functional import embedding  # bound now: noisy-embedding recipes replace it

from paddle_fusion.core import checks
from paddle_fusion.core.indices import check_ids
from paddle_fusion.core.layouts import bshd_sizes, table_as_bnr
from paddle_fusion.core.precision import nan_where, widen
from paddle_fusion.core.tensors import (
    INDEX_DTYPES,
    UNKNOWN,
    needs_gradient,
    size_of,
    values_are_cheap,
)


def check_tables(
    sizes: tuple[int, int, int], cos: Tensor, sin: Tensor, position_ids: Tensor | None, layout: str
) -> None:
    """The tables and positions can rotate heads of these (batch, length, head size)."""
    batch, length, head_dim = sizes
    checks.tensor("cos", cos, ranks=(2, 3, 4))
    checks.like("sin", sin, "cos", cos)
    found = f"cos has shape {list(cos.shape)}; expected"
    if len(cos.shape) == 4:
        table_batch, rows, heads, width = bshd_sizes(cos, layout)
        if not checks.agree(heads, 1):
            raise ValueError(f"{found} a head axis of 1 in layout {layout}")
    else:
        table_batch, rows, width = [1, *cos.shape][-3:]
    if width != UNKNOWN and (width % 2 or width > head_dim != UNKNOWN):
        raise ValueError(f"{found} an even last axis of at most the head size, {head_dim}")
    if table_batch != 1 and not checks.agree(table_batch, batch):
        raise ValueError(f"{found} a batch axis of 1 or {batch}")
    if position_ids is None:
        if UNKNOWN != rows < length:
            raise ValueError(f"{found} at least {length} rows, one per token")
        return
    checks.tensor("position_ids", position_ids, INDEX_DTYPES, (1, 2))
    ids_batch, ids_length = [1, *position_ids.shape][-2:]
    if not checks.agree(ids_length, length) or (ids_batch != 1 and not checks.agree(ids_batch, batch)):
        raise ValueError(
            f"position_ids has shape {list(position_ids.shape)}; "
            f"expected [{length}], [1, {length}] or [{batch}, {length}]"
        )


def token_rows(table: Tensor, position_ids: Tensor | None, length: int | Tensor, layout: str) -> Tensor:
    """Each token's row of a rotary table: [B or 1, S, R], in float32 or better.

    A position outside the table is an error on a CPU, and a row of NaN where it cannot be checked.
    """
    # A static graph on a CPU cannot even reshape float16.
    table = table_as_bnr(table if paddle.in_dynamic_mode() else widen(table), layout)
    if position_ids is None:
        return widen(table[:, :length])
    rows = size_of(table, 1)
    check_ids("position_ids", position_ids, rows)
    ids = position_ids.astype("int64")
    ids = ids.unsqueeze(0) if len(ids.shape) == 1 else ids
    safe = ids if values_are_cheap(ids) else ids.clip(0, rows - 1)
    flat = safe
    if table.shape[0] != 1:
        flat = safe + (paddle.ones_like(table[:, :1, 0], dtype="int64").cumsum(0) - 1) * rows
    # Gather sums gradients in float32, has a second order, and takes a table of unknown length.
    if needs_gradient(table) or not paddle.in_dynamic_mode():
        found = paddle.gather(widen(table).reshape([-1, table.shape[2]]), flat.flatten())
        found = found.reshape([size_of(flat, 0), length, table.shape[2]])
    else:  # the one lookup that takes 16-bit tables on a CPU
        found = widen(embedding(flat, table.flatten(0, 1)))
    return found if safe is ids else nan_where((safe != ids).unsqueeze(-1), found)
