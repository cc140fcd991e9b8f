"""Test cases and references for RoPE. A case gives `key_tables` as the tensors `key_cos` and `key_sin`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..framework import F, Tensor, paddle, pf
from ..inputs import fixed, ids, model_tables, normal, tables
from ..numerics import Array, Result, Round, relayout
from ..spec import Case, Operator, Prepared, case
from .norm import norm_formula


def _rotate(
    r: Round, x: Array, cos: Array, sin: Array, position_ids: Array, interleaved: bool, layout: str
) -> tuple[Array, Callable[[Array], tuple[Array, Array, Array]]]:
    """One tensor's rotation, and the function from its gradient to those of x, cos and sin."""
    x, width = relayout(x, layout, "bshd"), cos.shape[-1]

    def as_bnr(table: Array) -> Array:  # a view
        return (
            relayout(table, layout, "bshd")[:, :, 0] if table.ndim == 4 else table[(None,) * (3 - table.ndim)]
        )

    batches = np.arange(x.shape[0])[:, None] % max(len(as_bnr(cos)), 1)
    rows = (batches, np.arange(x.shape[1]) if position_ids is None else position_ids)
    c, s = (as_bnr(table)[rows][:, :, None] for table in (cos, sin))
    channel = np.arange(width)
    partner = channel ^ 1 if interleaved else (channel + width // 2) % max(width, 1)
    sign = np.where(partner > channel, -1, 1).astype(x.dtype)
    y = x.copy()
    y[..., :width] = r(r(x[..., :width] * c) + r(sign * x[..., partner] * s))

    def backward(dy: Array) -> tuple[Array, Array, Array]:
        dx = relayout(dy, layout, "bshd").copy()
        g, dcos, dsin = dx[..., :width].copy(), np.zeros_like(cos), np.zeros_like(sin)
        dx[..., :width] = r(r(g * c) + r(g * s * sign)[..., partner])
        np.add.at(as_bnr(dcos), rows, r(g * x[..., :width]).sum(2))
        np.add.at(as_bnr(dsin), rows, r(g * sign * x[..., partner]).sum(2))
        return relayout(dx, "bshd", layout), dcos, dsin

    return relayout(y, "bshd", layout), backward


def _rope_formula(
    r: Round,
    q: Array,
    cos: Array,
    sin: Array,
    k: Array = None,
    position_ids: Array = None,
    interleaved: bool = False,
    layout: str = "bshd",
) -> Result:
    turns = [_rotate(r, x, cos, sin, position_ids, interleaved, layout) for x in (q, k) if x is not None]

    def backward(*incoming: Array) -> dict[str, Array]:
        dx, dcos, dsin = zip(*(undo(dy) for (_, undo), dy in zip(turns, incoming, strict=True)), strict=True)
        return {**dict(zip("qk", dx, strict=False)), "cos": sum(dcos), "sin": sum(dsin)}

    return tuple(y for y, _ in turns), backward


def rope_qkv_formula(
    r: Round,
    qkv: Array,
    cos: Array,
    sin: Array,
    num_heads: int,
    num_kv_heads: int,
    position_ids: Array = None,
    key_cos: Array = None,
    key_sin: Array = None,
    groups: int = 1,
    interleaved: bool = False,
    layout: str = "bshd",
    q_norm: Array = None,
    k_norm: Array = None,
    **norm: float,
) -> Result:
    def normed(x: Array, weight: Array) -> Result:
        if weight is None:
            return (x,), lambda dy: {"x": dy}
        return norm_formula(False, r, x, weight=weight, **{"eps": 1e-6} | norm)

    total = num_heads + 2 * num_kv_heads
    heads = qkv.reshape(*qkv.shape[:2], total, qkv.shape[2] // total)
    cuts = [num_heads // groups, (num_heads + num_kv_heads) // groups]
    of_q, of_k, of_v = (part.ravel() for part in np.split(np.arange(total).reshape(groups, -1), cuts, axis=1))
    key_tables = (cos, sin) if key_cos is None else (key_cos, key_sin)
    (q,), undo_q_norm = normed(heads[:, :, of_q], q_norm)
    (k,), undo_k_norm = normed(heads[:, :, of_k], k_norm)
    q, undo_q = _rotate(r, q, cos, sin, position_ids, interleaved, layout)
    k, undo_k = _rotate(r, k, *key_tables, position_ids, interleaved, layout)

    def backward(dq: Array, dk: Array, dv: Array) -> dict[str, Array]:
        d = np.empty_like(heads)
        dq, dcos, dsin = undo_q(dq)
        dk, dkey_cos, dkey_sin = undo_k(dk)
        of_q_norm, of_k_norm = undo_q_norm(dq), undo_k_norm(dk)
        d[:, :, of_q], d[:, :, of_k], d[:, :, of_v] = of_q_norm["x"], of_k_norm["x"], dv
        if key_cos is None:
            dcos, dsin = dcos + dkey_cos, dsin + dkey_sin
        return {
            "qkv": d.reshape(qkv.shape),
            "cos": dcos,
            "sin": dsin,
            "key_cos": dkey_cos,
            "key_sin": dkey_sin,
        } | {name: x["weight"] for name, x in (("q_norm", of_q_norm), ("k_norm", of_k_norm)) if "weight" in x}

    return (q, k, heads[:, :, of_v]), backward


def _prepare_rope_qkv(**arguments: object) -> Prepared:
    if "key_cos" in arguments:
        arguments["key_tables"] = (arguments.pop("key_cos"), arguments.pop("key_sin"))
    return Prepared(partial(pf.rope_qkv, **arguments))


def plain_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        a, b = paddle.chunk(x, 2, axis=-1)
        return x * cos.unsqueeze(-2) + paddle.concat([-b, a], axis=-1) * sin.unsqueeze(-2)

    return rotate(q), rotate(k)


def plain_rope_qkv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    num_heads: int,
    num_kv_heads: int,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if position_ids is not None:
        cos, sin = F.embedding(position_ids, cos), F.embedding(position_ids, sin)
    counts = [num_heads, num_kv_heads, num_kv_heads]
    q, k, v = qkv.reshape([0, 0, sum(counts), -1]).split(counts, axis=2)
    return *plain_rope(q, k, cos, sin), v


def _cases() -> Iterator[Case]:
    def rope(label: str, b: int, s: int, d: int, layout: str = "bshd", **rest: object) -> Case:
        q, k = (normal(*({"b": b, "s": s, "h": h, "d": d}[axis] for axis in layout)) for h in (4, 2))
        return case("rope", label, **{"q": q, "k": k, "layout": layout} | rest)

    def merged(label: str, a: int, b: int, d: int, **rest: object) -> Case:
        return case("rope_qkv", label, qkv=normal(a, b, 8 * d), num_heads=4, num_kv_heads=2, **rest)

    yield rope("model", 2, 16, 64, **model_tables(16, 64, rank=4))
    yield rope("model-equal-heads", 2, 16, 64, k=normal(2, 16, 4, 64), **model_tables(16, 64))
    yield rope("model-positions", 2, 8, 128, **model_tables(40, 128), position_ids=ids(2, 8, below=40))
    yield rope("model-decode", 1, 1, 128, **model_tables(40, 128), position_ids=fixed([[37]], "int64"))
    yield rope("model-interleaved", 2, 8, 64, **model_tables(12, 64, interleaved=True))
    yield rope("model-bhsd", 2, 8, 64, "bhsd", **model_tables(8, 64))
    yield rope("model-partial", 2, 8, 64, **model_tables(8, 32))
    for style, interleaved in (("halves", False), ("pairs", True)):
        yield rope(f"{style}-size-2", 2, 3, 2, **tables(3, 2), interleaved=interleaved)
        yield rope(f"{style}-size-72", 2, 5, 72, **tables(2, 7, 72), interleaved=interleaved)
        yield rope(f"{style}-10-of-17", 2, 5, 17, **tables(1, 5, 10), interleaved=interleaved)
        yield merged(f"{style}-groups", 2, 5, 20, **tables(6, 12), groups=2, interleaved=interleaved)
    yield rope("bhsd-rank-4", 2, 3, 80, "bhsd", **tables(2, 1, 5, 80))
    yield rope("sbhd-rank-4", 2, 3, 6, "sbhd", **tables(5, 2, 1, 6), position_ids=ids(2, 3, below=5))
    yield rope("sbhd-shared", 2, 3, 6, "sbhd", **tables(3, 1, 1, 6))
    yield rope("ids-rank-1", 2, 3, 8, **tables(2, 9, 8), position_ids=ids(3, below=9, dtype="int32"))
    yield rope("ids-shared", 3, 4, 8, **tables(2, 8), position_ids=ids(1, 4, below=2))
    yield rope("q-alone", 2, 3, 256, k=None, **tables(3, 256))
    yield rope("frozen-q", 2, 3, 8, q=normal(2, 3, 4, 8, trainable=False), **tables(3, 8))
    yield rope("float32-tables", 2, 3, 16, **tables(3, 16, dtype="float32"))
    yield rope("bfloat16-tables", 2, 3, 16, **tables(3, 16, dtype="bfloat16"))
    yield rope("trained-tables", 2, 3, 8, **tables(4, 6, trainable=True), position_ids=ids(2, 3, below=4))
    yield rope("many-tokens", 1, 301, 32, **tables(301, 32))
    yield rope("nothing-rotated", 2, 3, 4, **tables(3, 0))
    yield rope("no-tokens", 2, 0, 8, **tables(4, 8))
    yield rope("no-batch", 0, 3, 8, **tables(4, 8))
    gain = normal(64, mean=1.0, spread=0.3)
    yield merged("model-norms", 2, 8, 64, **model_tables(8, 64), q_norm=gain, k_norm=gain, groups=2)
    gain = normal(17, spread=0.3, dtype="float32")
    yield merged("norms-10-of-17", 2, 5, 17, **tables(5, 10), q_norm=gain, k_norm=gain, weight_offset=1.0)
    yield merged("norm-of-k-pairs", 2, 5, 17, **tables(5, 10), k_norm=gain, eps=0.5, interleaved=True)
    yield merged("model", 2, 8, 64, **model_tables(20, 64), position_ids=ids(2, 8, below=20))
    yield merged("sbhd", 5, 2, 6, **tables(5, 1, 1, 6, dtype="float32"), layout="sbhd")
    yield merged("key-tables", 2, 3, 8, **tables(3, 8), **tables(4, 4, prefix="key_"))
    yield merged("trained-tables", 2, 3, 8, **tables(3, 8, trainable=True))
    yield merged("no-tokens", 2, 0, 8, **tables(3, 8))


OPERATORS = [
    Operator(
        "rope",
        _rope_formula,
        plain_rope,
        output_dtypes=lambda dtypes: {1: dtypes["k"]} if "k" in dtypes else {},
    ),
    Operator("rope_qkv", rope_qkv_formula, plain_rope_qkv, _prepare_rope_qkv),
]
CASES = list(_cases())

_TABLES = model_tables(1024, 128)
BENCHMARKS = [
    case("rope", "1024x12/2x128", q=normal(1, 1024, 12, 128), k=normal(1, 1024, 2, 128), **_TABLES),
    case("rope_qkv", "1024x12/2x128", qkv=normal(1, 1024, 16 * 128), num_heads=12, num_kv_heads=2, **_TABLES),
]
