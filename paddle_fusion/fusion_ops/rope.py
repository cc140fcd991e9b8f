"""RoPE with the signatures of PaddleX and of Paddle's incubate function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.device import device_of
from paddle_fusion.core.layouts import table_as_bnr
from paddle_fusion.core.tensors import INDEX_DTYPES, count_up, size_of
from paddle_fusion.distributed import zigzag
from paddle_fusion.fusion_ops.groups import sequence_group
from paddle_fusion.ops.rope import rope
from paddle_fusion.rotary import RotaryEmbedding
from paddle_fusion.rotary.embedding import read_only_tables

_MAX_TABLE_ROWS = 2**16  # a few far positions do not call for a table that reaches them


def fusion_rope(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    hidden_states: Tensor | None,
    position_ids: Tensor | None,
    past_key_value: Sequence[Tensor] | None,
    rotary_emb: Any,
    context_parallel_degree: int = -1,
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, [B, S, H, D], half-split, by the tables of `rotary_emb(value_states, seq_len=n)`.

    n covers the cache, the full context-parallel sequence and the largest position. Without
    `position_ids`, positions continue after the cache; in a job of several ranks they are this rank's.
    As in PaddleX, `hidden_states` is not read.
    """
    q, k = query_states, key_states
    ids, length = _positions(q, position_ids, past_key_value, context_parallel_degree)
    is_ours = isinstance(rotary_emb, RotaryEmbedding)
    is_long = isinstance(length, int) and length > _MAX_TABLE_ROWS
    if is_ours and rotary_emb.rope_type == "axial":  # positions are rows and columns, and have no default
        (cos, sin), ids = _token_tables(rotary_emb, value_states, position_ids, length, q.shape[1]), None
    elif is_ours and ids is not None and (is_long or rotary_emb.depends_on_length or len(ids.shape) == 3):
        # Only these tokens' rows: M-RoPE has no other table, and dynamic NTK's changes at every step.
        (cos, sin), ids = _token_tables(rotary_emb, value_states, ids, length, q.shape[1]), None
    elif is_ours:
        cos, sin = read_only_tables(rotary_emb, value_states, None, length)
    elif hasattr(rotary_emb, "get_fused_cos_sin") and device_of(q) == "gcu":
        fused = rotary_emb.get_fused_cos_sin(value_states, seq_len=length)[:length]  # [N, cosines | sines]
        cos, sin = (paddle.concat([half, half], axis=-1) for half in fused.chunk(2, axis=-1))
    else:
        cos, sin = rotary_emb(value_states, seq_len=length)
    return rope(q, k, cos, sin, ids, interleaved=is_ours and rotary_emb.interleaved, layout="bshd")


@paddle.jit.not_to_static
def _token_tables(
    embedding: RotaryEmbedding, x: Tensor, ids: Tensor | None, length: int | Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    """A row for each token. `rope` would take too many for a table that starts at position 0."""
    cos, sin = read_only_tables(embedding, x, ids, length)
    if ids is not None and not checks.agree(cos.shape[-2], tokens):
        raise ValueError(f"position_ids has shape {list(ids.shape)}; expected positions of {tokens} tokens")
    return cos, sin


@paddle.jit.not_to_static
def _positions(q: Tensor, ids: Tensor | None, cache: Any, degree: int | None) -> tuple[Tensor | None, Any]:
    """The position ids, unless they are 0, 1, ..., and the number of table rows to ask for."""
    checks.tensor("query_states", q, ranks=(4,))
    if degree is not None:
        checks.integer("context_parallel_degree", degree, -1)
    tokens, ranks, cached = size_of(q, 1), max(degree or 1, 1), 0
    if cache is not None and len(cache) and cache[0] is not None:
        checks.tensor("past_key_value[0]", cache[0], ranks=(3, 4))
        cached = size_of(cache[0], -3)
    length = tokens * ranks + cached
    if ids is not None:
        checks.tensor("position_ids", ids, INDEX_DTYPES, (1, 2, 3))
        if isinstance(ids, Tensor):
            return ids, max(length, int(ids.numpy().max(initial=-1)) + 1)
        top = ids.max().astype("int64") + 1
        return ids, paddle.maximum(top, paddle.zeros_like(top) + length)
    if ranks > 1 and dist.get_world_size() > 1:
        if isinstance(tokens, int) and tokens % 2:
            raise ValueError(f"query_states has {tokens} tokens; expected an even number, two chunks a rank")
        rank = dist.get_rank(sequence_group(ranks))
        return zigzag.full_position(count_up(tokens, q), tokens, ranks, rank) + cached, length
    return (None if isinstance(cached, int) and not cached else count_up(tokens, q) + cached), length


@paddle.jit.not_to_static
def fused_rotary_position_embedding(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Paddle's function of this name, on any device. Rotates each of q, k and v that is given.

    As there, `sin` comes first, and `use_neox_rotary_style=True` pairs neighbouring channels. Tables
    are [N, D] or [1 or B, N, 1, D], whatever `time_major`; without them, `rotary_emb_base` makes them.
    """
    checks.tensor("q", q, ranks=(4,))
    checks.flag("use_neox_rotary_style", use_neox_rotary_style)
    checks.flag("time_major", time_major)
    layout = "sbhd" if time_major else "bshd"
    if sin is None and cos is None:
        checks.number("rotary_emb_base", rotary_emb_base, 0, exclusive=True)
        embedding = _plain_embedding(q.shape[3], rotary_emb_base, use_neox_rotary_style)
        like = paddle.empty_like(
            q[:1, :1, :1, :1], dtype="float64" if q.dtype == paddle.float64 else "float32"
        )
        axis = layout.index("s")
        cos, sin = _token_tables(embedding, like, position_ids, size_of(q, axis), q.shape[axis])
        position_ids = None
    for name, table in (("sin", sin), ("cos", cos)):
        checks.tensor(name, table, ranks=(2, 3, 4))
    if time_major and len(cos.shape) == len(sin.shape) == 4:  # type: ignore[union-attr]
        cos, sin = table_as_bnr(cos, "bshd"), table_as_bnr(sin, "bshd")
    rotate = functools.partial(
        rope, cos=cos, sin=sin, position_ids=position_ids, interleaved=use_neox_rotary_style, layout=layout
    )
    q, k = rotate(q, k)
    return q, k, None if v is None else rotate(v, None)[0]


@functools.lru_cache(maxsize=8)
def _plain_embedding(dim: int, base: float, interleaved: bool) -> RotaryEmbedding:
    return RotaryEmbedding(dim, base, interleaved=interleaved)
