"""Bounds checks on ids, offsets and block tables, with the same error messages as the native binding."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from paddle import Tensor

from paddle_fusion.core.tensors import is_empty, values_are_cheap


def check_ids(name: str, ids: Tensor, limit: int, negative_is_padding: bool = False) -> None:
    """Every id is in [0, limit). Skipped on an accelerator, where reading them would stall the call."""
    if values_are_cheap(ids) and not is_empty(ids):
        check_values(name, ids.numpy().ravel(), limit, negative_is_padding)


def check_values(name: str, values: np.ndarray, limit: int, negative_is_padding: bool = False) -> None:
    bad = values[(values >= limit) if negative_is_padding else (values >= limit) | (values < 0)]
    if bad.size:
        raise ValueError(f"{name} holds {bad[0]}; expected values in [0, {limit})")


def read_offsets(name: str, cu_seqlens: Tensor, tokens: int) -> list[int]:
    offsets = cu_seqlens.tolist()
    for previous, offset in pairwise([0, *offsets]):
        if offsets[0] or not previous <= offset <= tokens:
            raise ValueError(
                f"{name} holds {offset}; "
                f"expected offsets that start at 0, never fall and stay within {tokens} tokens"
            )
    return offsets


def check_page_table(table: np.ndarray, lengths: np.ndarray, pages: int, page_size: int) -> int:
    """Every length fits its row, and every page within it exists. Returns the most pages that a row uses."""
    capacity = table.shape[1] * page_size
    if (bad := lengths[(lengths < 0) | (lengths > capacity)]).size:
        raise ValueError(
            f"kv_lengths holds {bad[0]}; "
            f"expected 0 to the {capacity} tokens that a row of page_table has room for"
        )
    in_use = np.arange(table.shape[1]) * page_size < lengths[:, None]
    check_values("page_table", table[in_use], pages)
    return int(in_use.sum(1).max(initial=0))
