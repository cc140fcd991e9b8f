"""Expands FlashMask row indices, which give for each key the ranges of queries that must not attend to it."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN, count_up, size_of


def visible_keys(
    startend_row_indices: Tensor, query_length: int | Tensor, causal: bool, num_heads: int | None = None
) -> Tensor:
    """The bool mask [B, 1 or H, S, K] (True keeps) for indices [B, 1 or H, K, n], [B, 1 or H, K] or [B, K].

    A key's n indices hide it from these query rows, besides those that `causal` (bottom-right) hides:

        causal, n = 1    [i0, S)                not causal, n = 2    [i0, S) and [0, i1)
        causal, n = 2    [i0, i1)               not causal, n = 4    [i0, i1) and [i2, i3)

    Given `num_heads`, indices with one row per key/value head are repeated for each query head.
    """
    name, indices = "startend_row_indices", startend_row_indices
    checks.tensor(name, indices, INDEX_DTYPES, (2, 3, 4))
    checks.flag("causal", causal)
    found = f"{name} has shape {list(indices.shape)}; expected"
    if len(indices.shape) < 4:
        indices = indices.unsqueeze([1, 3] if len(indices.shape) == 2 else [3])
    heads, count = indices.shape[1], indices.shape[3]
    if count not in ((1, 2) if causal else (2, 4)):
        raise ValueError(
            f"{found} {'1 or 2' if causal else '2 or 4'} indices per key when causal is {causal}"
        )
    if num_heads is not None and heads not in (1, num_heads, UNKNOWN):
        if not heads or num_heads % heads:
            raise ValueError(f"{found} a head axis that divides the {num_heads} query heads")
        indices = paddle.repeat_interleave(indices, num_heads // heads, axis=1)

    bounds = paddle.unbind(indices.astype("int64").unsqueeze(2), axis=4)  # each [B, H, 1, K]
    rows = count_up(query_length, indices).unsqueeze(1)
    visible = rows < bounds[0]
    if count == (2 if causal else 4):
        visible = visible | (rows >= bounds[1])
    if causal:
        keys = size_of(indices, 2)
        return visible & (count_up(keys, indices) <= rows + (keys - query_length))
    if count == 2:
        return visible & (rows >= bounds[1])
    return visible & ((rows < bounds[2]) | (rows >= bounds[3]))
