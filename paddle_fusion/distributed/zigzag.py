"""Zigzag sharding: a sequence is cut into 2n chunks, and rank r of n holds chunks r and 2n - 1 - r.

Each rank then has an early and a late chunk, so causal attention costs all ranks the same.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import INDEX_DTYPES


def check_rank(cp_size: int, cp_rank: int) -> None:
    checks.integer("cp_size", cp_size, 1)
    checks.integer("cp_rank", cp_rank)
    if cp_rank >= cp_size:
        raise ValueError(f"cp_rank is {cp_rank}; expected less than cp_size, {cp_size}")


def full_position(index: Any, held: Any, cp_size: int, cp_rank: int) -> Any:
    """Where token `index` of the `held` on this rank lies in its full sequence. Arrays or tensors."""
    if cp_size == 1:
        return index
    chunk = held // 2
    is_late = (index >= chunk).astype("int64")
    return index + chunk * cp_rank + is_late * chunk * (2 * (cp_size - 1 - cp_rank))


def check_divisible(name: str, lengths: np.ndarray, cp_size: int) -> None:
    if cp_size > 1 and (uneven := lengths[lengths % (2 * cp_size) != 0]).size:
        raise ValueError(
            f"{name} has a sequence of {uneven[0]} tokens; expected a multiple of {2 * cp_size}, "
            f"two chunks for each of {cp_size} ranks"
        )


def read_lengths(cu_seqlens: Tensor, tokens: int, cp_size: int) -> np.ndarray:
    """The checked lengths of full sequences that are packed into at most `tokens` rows."""
    checks.tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, (1,))
    offsets = cu_seqlens.numpy().astype(np.int64)
    if not offsets.size or offsets[0]:
        raise ValueError(f"cu_seqlens starts with {offsets[:1].tolist()}; expected it to start at 0")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        before, after = offsets[falls[0] : falls[0] + 2]
        raise ValueError(f"cu_seqlens falls from {before} to {after}; expected offsets that never fall")
    lengths = offsets[1:] - offsets[:-1]
    check_divisible("cu_seqlens", lengths, cp_size)
    if offsets[-1] > tokens:
        raise ValueError(f"cu_seqlens ends at {offsets[-1]}; expected at most {tokens}, the tokens in all")
    return lengths


def packed_positions(lengths: np.ndarray, cp_size: int, cp_rank: int) -> np.ndarray:
    """For each token on this rank, its position within its sequence, given the full lengths."""
    held = lengths // cp_size
    index = np.arange(held.sum()) - np.repeat(held.cumsum() - held, held)
    return index if cp_size == 1 else full_position(index, np.repeat(held, held), cp_size, cp_rank)
