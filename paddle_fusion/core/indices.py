"""Checks on index values, worded as the native binding words them."""

from __future__ import annotations

from itertools import pairwise

from paddle import Tensor

from paddle_fusion.core.tensors import is_empty, values_are_cheap


def check_ids(name: str, ids: Tensor, limit: int, negative_is_padding: bool = False) -> None:
    """Every id is in [0, limit). Skipped on an accelerator, where reading them would stall the call."""
    if not values_are_cheap(ids) or is_empty(ids):
        return
    values = ids.numpy().ravel()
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
