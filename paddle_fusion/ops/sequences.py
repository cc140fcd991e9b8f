"""Helpers for operators with a recurrent state per sequence, on dense batches or packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.indices import read_offsets
from paddle_fusion.core.precision import connected_zeros
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN, is_empty, moved_to_device_of, size_of

# (tensors [B, S, ...], the state before them) -> (the output, of the first tensor's shape; the state after)
Scan = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]


def check_state(state: Tensor | None, x: Tensor, cu_seqlens: Tensor | None, row: Sequence[int]) -> None:
    """`x` is [B, S, ...], and `row` the shape of one sequence's state."""
    count = x.shape[0]
    if cu_seqlens is not None:
        checks.tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, (1,))
        if not checks.agree(count, 1):
            raise ValueError(f"the batch is {count}; expected 1, with cu_seqlens")
        if cu_seqlens.shape[0] in (0, 1):
            raise ValueError("cu_seqlens has no sequence; expected at least two offsets")
        count = max(cu_seqlens.shape[0] - 1, UNKNOWN)
    if state is not None:
        checks.tensor("state", state)
        checks.shape("state", state, [count, *row], "a row for each sequence")


def zero_state(x: Tensor, cu_seqlens: Tensor | None, row: Sequence[int], dtype: paddle.dtype | str) -> Tensor:
    count = size_of(x, 0) if cu_seqlens is None else size_of(cu_seqlens, 0) - 1
    return moved_to_device_of(x, paddle.zeros([count, *row], dtype))


def scan_sequences(
    scan: Scan, tensors: Sequence[Tensor], state: Tensor, cu_seqlens: Tensor | None, *weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scan` on the batch, or on each packed sequence. `weights` are what else it reads."""
    first, offsets = tensors[0], None
    if cu_seqlens is not None:
        if not paddle.in_dynamic_mode():
            raise ValueError("in a static graph, only the CPU kernel takes cu_seqlens; pad the sequences")
        offsets = read_offsets("cu_seqlens", cu_seqlens, first.shape[1])
    if is_empty(first) or (offsets and not offsets[-1]):
        return connected_zeros(first.shape, *tensors, *weights), state * 1
    if offsets is None:
        return scan(tensors, state)

    lengths = [end - start for start, end in pairwise([*offsets, first.shape[1]])]  # the last is padding
    pieces = zip(*[paddle.split(x, list(filter(None, lengths)), 1) for x in tensors], strict=True)
    outputs, states = [], paddle.split(state, len(lengths) - 1)
    for i, length in enumerate(lengths[:-1]):
        if length:
            output, states[i] = scan(next(pieces), states[i])
            outputs.append(output)
    outputs += [paddle.zeros_like(padding[0]) for padding in pieces]
    return paddle.concat(outputs, 1), paddle.concat(states)
