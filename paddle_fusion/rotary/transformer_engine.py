"""TransformerEngine's interface, in which `freqs` are angles [N, 1, 1, R]."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.dispatch import use_backend
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN
from paddle_fusion.distributed import zigzag
from paddle_fusion.ops.rope import rope, rope_qkv
from paddle_fusion.rotary.angles import tables_for
from paddle_fusion.rotary.channels import pair_of_channel
from paddle_fusion.rotary.positions import Positions, locate
from paddle_fusion.rotary.scaling import plain_frequencies


class RotaryPositionEmbedding(paddle.nn.Layer):
    """Angles for the first `dim * rotary_percent` channels, in float32.

    Given both a factor and a pretrained length, positions are divided by the factor, or by
    max_seq_len / pretrained once that is larger.
    """

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        checks.integer("dim", dim, 2)
        checks.number("rotary_percent", rotary_percent, 0, exclusive=True)
        width = int(dim * rotary_percent)
        if rotary_percent > 1 or not width:
            raise ValueError(f"rotary_percent is {rotary_percent}; expected from 1 / dim to 1")
        if seq_len_interpolation_factor is not None:
            checks.number("seq_len_interpolation_factor", seq_len_interpolation_factor, 0, exclusive=True)
        if pretrained_max_position_embeddings is not None:
            checks.integer("pretrained_max_position_embeddings", pretrained_max_position_embeddings, 1)
        checks.number("rotary_base", rotary_base, 0, exclusive=True)
        checks.flag("interleaved", interleaved)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, interleaved
        frequencies = plain_frequencies(width, rotary_base).astype(np.float32)
        self._frequencies = frequencies[pair_of_channel(len(frequencies), interleaved)]

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """[max_seq_len, 1, 1, R], for the positions from `offset` on."""
        return self._angles(max_seq_len, offset)

    @paddle.jit.not_to_static
    @without_amp
    def _angles(self, length: object, offset: object) -> Tensor:
        length, offset = (_count(name, x) for name, x in (("max_seq_len", length), ("offset", offset)))
        positions = (paddle.arange(length, dtype="int64") + offset).astype("float32")
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            if isinstance(length, int):
                positions = positions / max(factor, length / trained)
            else:
                positions = positions / (length.astype("float32") / trained).clip(min=factor)
        return positions.unsqueeze([1, 2, 3]) * paddle.to_tensor(self._frequencies)


def _count(name: str, x: Any) -> Any:
    if isinstance(x, paddle.pir.Value):
        return x.astype("int64")
    x = x.item() if isinstance(x, Tensor) else x
    checks.integer(name, x)
    return int(x)


@paddle.jit.not_to_static
def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotates the first R channels of `t`, which is "sbhd", "bshd" or, with `cu_seqlens`, "thd".

    Sequence i starts at position `start_positions[i]`. With `cp_size` ranks, `t` is this rank's two
    chunks of each sequence, and `cu_seqlens` counts the full sequences. Rows past the last sequence
    pass through. `fused=False` is the `paddle` backend; `fused=True` dispatches.
    """
    checks.flag("fused", fused)
    x, layout, positions = _tokens("t", t, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    cos, sin, ids = tables_for("freqs", freqs, positions, x, layout, x.shape[3])
    with nullcontext() if fused else use_backend("paddle"):
        rotated, _ = rope(x, None, cos, sin, ids, interleaved=interleaved, layout=layout)
    return rotated if x is t else rotated.squeeze(0)


@paddle.jit.not_to_static
def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the last axis of `qkv` into (q, k, v) and rotates q and k, in one pass.

    Widths [n * D, D, D] over H groups give q with H * n heads, and k and v with H. The other
    arguments are those of `apply_rotary_pos_emb`.
    """
    x, layout, positions = _tokens("qkv", qkv, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    groups, width = x.shape[2:]
    queries, head_dim = _check_split(qkv_split_arg_list, width)
    cos, sin, ids = tables_for("q_freqs", q_freqs, positions, x, layout, head_dim)
    key_tables = None
    if k_freqs is not q_freqs:
        key_cos, key_sin, key_ids = tables_for("k_freqs", k_freqs, positions, x, layout, head_dim)
        if ids is not key_ids:  # one was looked up already, so the other must be too
            (cos, sin), (key_cos, key_sin) = _looked_up(cos, sin, ids), _looked_up(key_cos, key_sin, key_ids)
            ids = None
        key_tables = (key_cos, key_sin)
    q, k, v = rope_qkv(
        x.flatten(2),
        cos,
        sin,
        ids,
        num_heads=groups * queries,
        num_kv_heads=groups,
        groups=groups,
        key_tables=key_tables,
        interleaved=interleaved,
        layout=layout,
    )
    return (q, k, v) if x is qkv else (q.squeeze(0), k.squeeze(0), v.squeeze(0))


def _looked_up(cos: Tensor, sin: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    embedding = paddle.nn.functional.embedding
    return (cos, sin) if ids is None else (embedding(ids, cos), embedding(ids, sin))


def _check_split(widths: object, total: int) -> tuple[int, int]:
    """Returns the query heads in each group, and the head size."""
    found = f"qkv_split_arg_list is {widths!r}; expected"
    if not isinstance(widths, list | tuple) or len(widths) != 3:
        raise ValueError(f"{found} three widths: query, key, value")
    for width in widths:
        checks.integer("an entry of qkv_split_arg_list", width, 1)
    query, key, value = map(int, widths)
    if query % key or value != key or query + key + value != total:
        raise ValueError(f"{found} [n * D, D, D] with a sum of {total}, the last axis of qkv")
    return query // key, key


def _tokens(
    name: str,
    x: Tensor,
    tensor_format: str,
    starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
) -> tuple[Tensor, str, Positions]:
    """`x` with rank 4 (packed tokens are a batch of one), its layout, and its positions."""
    layout = checks.lowered(tensor_format)
    checks.choice("tensor_format", layout, ("sbhd", "bshd", "thd"))
    checks.tensor(name, x, ranks=(len(layout),))
    zigzag.check_rank(cp_size, cp_rank)
    if (cu_seqlens is None) == (layout == "thd"):
        state = "None" if cu_seqlens is None else "given"
        raise ValueError(f"cu_seqlens is {state} for tensor_format {layout!r}; expected it with 'thd' only")
    if cu_seqlens is not None:
        checks.tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, (1,))
        if cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens is empty; expected offsets that start at 0")
        x, layout, sequences = x.unsqueeze(0), "bshd", max(cu_seqlens.shape[0] - 1, UNKNOWN)
    else:
        sequences, length = x.shape[layout.index("b")], x.shape[layout.index("s")]
        if cp_size > 1 and length != UNKNOWN and length % 2:
            raise ValueError(f"{name} has {length} tokens; expected an even number, two chunks on each rank")
    if starts is not None:
        checks.tensor("start_positions", starts, INDEX_DTYPES)
        checks.shape("start_positions", starts, [sequences], "one entry per sequence")
    return x, layout, locate(x, layout.index("s"), starts, cu_seqlens, cp_size, cp_rank)
