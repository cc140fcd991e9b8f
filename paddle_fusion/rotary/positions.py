"""Computes token positions from TransformerEngine's start offsets, `cu_seqlens` and context-parallel rank."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import count_up, is_empty, size_of, to_device_of, values_are_cheap
from paddle_fusion.distributed import zigzag


@dataclass(frozen=True)
class Positions:
    ids: Tensor | None  # [B or 1, S]; None is 0, 1, ...
    rows: int | None  # the largest plus one, if the host knows it
    in_use: Tensor | None = None  # [1, S]: False for the padding after packed sequences


def locate(
    x: Tensor, axis: int, starts: Tensor | None, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int
) -> Positions:
    """The positions of the tokens along `x`'s `axis`."""
    length = size_of(x, axis)
    if cu_seqlens is None and starts is None and cp_size == 1:
        return Positions(None, length if isinstance(length, int) else None)
    # Arithmetic on empty tensors can leave a plugin's device, so they too are placed from the host.
    on_host = is_empty(x) or all(t is None or values_are_cheap(t) for t in (starts, cu_seqlens))
    if paddle.in_dynamic_mode() and on_host:
        return _on_host(x, length, starts, cu_seqlens, cp_size, cp_rank)
    return _on_device(x, length, starts, cu_seqlens, cp_size, cp_rank)


def _on_host(
    x: Tensor, length: int, starts: Tensor | None, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int
) -> Positions:
    offsets = None if starts is None else starts.numpy().astype(np.int64)
    if offsets is not None and (bad := offsets[(offsets < 0) | (offsets > 2**62)]).size:
        raise ValueError(f"start_positions holds {bad[0]}; expected positions within freqs")
    in_use = None
    if cu_seqlens is None:
        ids = zigzag.full_position(np.arange(length), length, cp_size, cp_rank)[None]
        ids = ids if offsets is None else ids + offsets[:, None]
    else:
        lengths = zigzag.read_lengths(cu_seqlens, length * cp_size, cp_size)
        ids = zigzag.packed_positions(lengths, cp_size, cp_rank)[None]
        ids = ids if offsets is None else ids + np.repeat(offsets, lengths // cp_size)
        if ids.size < length:
            in_use = to_device_of(x, np.arange(length)[None] < ids.size)
            ids = np.pad(ids, ((0, 0), (0, length - ids.size)))
    return Positions(to_device_of(x, ids), int(ids.max(initial=-1)) + 1, in_use)


def _on_device(
    x: Tensor,
    length: int | Tensor,
    starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
) -> Positions:
    """Reads no value. Bad offsets give every token the position -1, whose table row is NaN."""
    tokens = count_up(length, x)
    if cu_seqlens is None:
        ids = zigzag.full_position(tokens, length, cp_size, cp_rank).unsqueeze(0)
        return Positions(ids if starts is None else ids + starts.astype("int64").unsqueeze(1), None)

    offsets = cu_seqlens.astype("int64")
    # One more sequence, an empty one, owns the padding.
    lengths = paddle.concat([offsets[1:], offsets[-1:]]) - offsets
    sound = (lengths >= 0) & (lengths % (2 * cp_size if cp_size > 1 else 1) == 0)
    sound = sound.all() & (offsets[0] == 0) & (offsets[-1] <= length * cp_size)
    first = offsets // cp_size
    sequence = (paddle.searchsorted(first, tokens, right=True) - 1).clip(min=0)
    held = paddle.gather(lengths, sequence) // cp_size
    ids = zigzag.full_position(tokens - paddle.gather(first, sequence), held, cp_size, cp_rank)
    if starts is not None:
        ids = ids + paddle.gather(paddle.concat([starts.astype("int64"), offsets[:1]]), sequence)
    in_use = tokens < first[-1]
    ids = (ids * in_use.astype("int64") + 1) * sound.astype("int64") - 1
    return Positions(ids.unsqueeze(0), None, in_use.unsqueeze(0))
