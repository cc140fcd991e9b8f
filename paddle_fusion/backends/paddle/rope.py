from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.indices import check_ids
from paddle_fusion.core.layouts import relayout, table_as_bnr
from paddle_fusion.core.precision import connected_zeros, nan_where, narrow, widen
from paddle_fusion.core.tensors import is_empty, needs_gradient, size_of, values_are_cheap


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
        found = widen(paddle.nn.functional.embedding(flat, table.flatten(0, 1)))
    return found if safe is ids else nan_where((safe != ids).unsqueeze(-1), found)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if is_empty(x):
        return connected_zeros(x.shape, x, cos, sin)
    wide, width = widen(x), cos.shape[-1]
    turned, kept = (wide, None) if width == x.shape[-1] else paddle.split(wide, [width, -1], axis=-1)
    if interleaved:
        a, b = paddle.unbind(turned.reshape([0, 0, 0, width // 2, 2]), axis=4)
        partner = paddle.stack([-b, a], axis=4).reshape([0, 0, 0, width])
    else:
        a, b = paddle.chunk(turned, 2, axis=-1)
        partner = paddle.concat([-b, a], axis=-1)
    turned = turned * widen(cos, x) + partner * widen(sin, x)
    return narrow(turned if kept is None else paddle.concat([turned, kept], axis=-1), x)


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None,
    interleaved: bool,
    layout: str,
) -> tuple[Tensor, Tensor | None]:
    if cos.shape[-1] == 0 or 0 in (q.shape[layout.index("b")], q.shape[layout.index("s")]):
        return q.clone(), None if k is None else k.clone()
    # On a CPU, a graph of Paddle 3.0 cannot read the shape of a 16-bit tensor.
    length = size_of(q if paddle.in_dynamic_mode() else widen(q), layout.index("s"))
    cos, sin = (
        relayout(token_rows(table, position_ids, length, layout).unsqueeze(2), "bshd", layout)
        for table in (cos, sin)
    )
    return _rotate(q, cos, sin, interleaved), None if k is None else _rotate(k, cos, sin, interleaved)
