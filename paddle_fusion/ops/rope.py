"""Rotary position embedding, on separate q and k or on a merged QKV projection."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator, untraced
from paddle_fusion.core.layouts import bshd_sizes
from paddle_fusion.core.precision import connected_zeros
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN, is_empty


@untraced
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    layout: str = "bshd",
) -> tuple[Tensor, Tensor | None]:
    """Rotates the first R channels of every head: x * cos + partner(x) * sin.

    Channel i pairs with i + R/2, or 2i with 2i + 1 if `interleaved`; a pair (a, b) has partner (-b, a).
    `layout` is "bshd", "bhsd" or "sbhd". Tables are [N, R], [B, N, R], or rank 4 in `layout`'s order
    with one head; a batch axis of 1 broadcasts. `position_ids` ([S], [1, S] or [B, S]) picks their
    rows; without it, the first S serve.
    """
    return _ROPE.run(q, k, cos, sin, position_ids, interleaved, checks.lowered(layout))


@untraced
def rope_qkv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    num_heads: int,
    num_kv_heads: int,
    groups: int = 1,
    key_tables: tuple[Tensor, Tensor] | None = None,
    interleaved: bool = False,
    layout: str = "bshd",
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a merged projection into (q, k, v) and rotates q and k, in one pass.

    `qkv` is [B, S, width], or [S, B, width] for layout "sbhd". Its last axis holds `groups` runs, each
    its share of the query heads, then of the key heads, then of the value heads. `key_tables` is a
    (cos, sin) of its own for k. The rest is as in `rope`.
    """
    key_cos, key_sin = key_tables or (None, None)
    options = (num_heads, num_kv_heads, groups, interleaved, checks.lowered(layout))
    return _ROPE_QKV.run(qkv, cos, sin, position_ids, key_cos, key_sin, *options)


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


def check_merged(qkv: Tensor, num_heads: int, num_kv_heads: int, groups: int) -> int:
    """Returns the head size of a merged projection that can hold these heads."""
    checks.tensor("qkv", qkv, ranks=(3,))
    for name, count in (("num_heads", num_heads), ("num_kv_heads", num_kv_heads), ("groups", groups)):
        checks.integer(name, count, 1)
    if num_heads % groups or num_kv_heads % groups:
        raise ValueError(f"groups is {groups}; expected a divisor of {num_heads} and {num_kv_heads} heads")
    heads = num_heads + 2 * num_kv_heads
    if qkv.shape[2] <= 0 or qkv.shape[2] % heads:
        raise ValueError(f"qkv has shape {list(qkv.shape)}; expected a last axis of {heads} equal heads")
    return qkv.shape[2] // heads


def split_merged(
    qkv: Tensor, num_heads: int, num_kv_heads: int, groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    """[A, B, width] -> q, k, v as [A, B, heads, head size]."""
    head_dim = qkv.shape[2] // (num_heads + 2 * num_kv_heads)
    counts = (num_heads, num_kv_heads, num_kv_heads)
    if is_empty(qkv):  # Paddle 3.0 crashes in the gradient of an empty split
        q, k, v = (connected_zeros([*qkv.shape[:2], n, head_dim], qkv) for n in counts)
        return q, k, v
    runs = qkv.reshape([0, 0, groups, qkv.shape[2] // groups])
    parts = paddle.split(runs.astype(_splittable(qkv)), [n // groups * head_dim for n in counts], axis=3)
    q, k, v = (x.reshape([0, 0, n, head_dim]).astype(qkv.dtype) for x, n in zip(parts, counts, strict=True))
    return q, k, v


def _splittable(x: Tensor) -> paddle.dtype:
    # Paddle's CPU build cannot differentiate a bfloat16 split.
    return paddle.float32 if x.dtype == paddle.bfloat16 and not x.stop_gradient else x.dtype


def _check_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None,
    interleaved: bool,
    layout: str,
) -> None:
    checks.choice("layout", layout, ("bshd", "bhsd", "sbhd"))
    checks.flag("interleaved", interleaved)
    checks.tensor("q", q, ranks=(4,))
    if k is not None:
        checks.tensor("k", k)
        expected = [UNKNOWN if axis == "h" else size for axis, size in zip(layout, q.shape, strict=True)]
        checks.shape("k", k, expected, "q's shape with any number of heads")
    batch, length, _, head_dim = bshd_sizes(q, layout)
    check_tables((batch, length, head_dim), cos, sin, position_ids, layout)


def _check_rope_qkv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None,
    key_cos: Tensor | None,
    key_sin: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    groups: int,
    interleaved: bool,
    layout: str,
) -> None:
    checks.choice("layout", layout, ("bshd", "sbhd"))
    checks.flag("interleaved", interleaved)
    head_dim = check_merged(qkv, num_heads, num_kv_heads, groups)
    sizes = (qkv.shape[layout.index("b")], qkv.shape[layout.index("s")], head_dim)
    check_tables(sizes, cos, sin, position_ids, layout)
    if key_cos is not None or key_sin is not None:
        check_tables(sizes, key_cos, key_sin, position_ids, layout)


def _compose_rope_qkv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None,
    key_cos: Tensor | None,
    key_sin: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    groups: int,
    interleaved: bool,
    layout: str,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = split_merged(qkv, num_heads, num_kv_heads, groups)
    if key_cos is None:
        q, k = _ROPE.run(q, k, cos, sin, position_ids, interleaved, layout)
    else:
        q, _ = _ROPE.run(q, None, cos, sin, position_ids, interleaved, layout)
        k, _ = _ROPE.run(k, None, key_cos, key_sin, position_ids, interleaved, layout)
    return q, k, v


_ROPE = Operator(_check_rope)
_ROPE_QKV = Operator(_check_rope_qkv, _compose_rope_qkv)
