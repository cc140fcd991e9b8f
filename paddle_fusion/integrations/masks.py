"""Who sees whom, said without a [queries, keys] matrix wherever that is possible."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.ops.flashmask import visible_keys


@dataclass(frozen=True)
class AttentionMask:
    """`attention`'s mask and causal flag, or else the `offsets` of the sequences in the flattened batch.

    `fully_masked_rows` [B, S, 1] marks the queries that see no key.
    """

    mask: Tensor | None = None
    causal: bool = False
    offsets: Tensor | None = None
    fully_masked_rows: Tensor | None = None


Sight = AttentionMask  # the name under which an override of `DecoderAttention.sight` may import it


class PaddingMask:
    """Travels through a patched decoder in place of the dense causal mask that `build` would make."""

    def __init__(self, keep: Tensor, build: Callable[[], Tensor]) -> None:
        self._keep = keep.astype("bool")  # [B, K]
        self._build = build
        self.length = keep.shape[1]

    @cached_property
    def dense(self) -> Tensor:
        return self._build()

    def for_queries(self, queries: int) -> AttentionMask:
        keep = self._keep
        if keep.all():
            return AttentionMask(causal=True)
        fully_masked_rows = keep.astype("int32").cumsum(axis=1)[:, -queries:, None] == 0
        return AttentionMask(
            keep[:, None, None],
            causal=True,
            fully_masked_rows=fully_masked_rows if fully_masked_rows.any() else None,
        )


def mask_of_row_indices(
    indices: Tensor, causal: bool, shape: tuple[int, int, int], packable: bool
) -> AttentionMask:
    """For FlashMask indices and queries of `shape` (batch, length, heads).

    One index per key implies `causal` and four rule it out, as in PaddleFormers.
    """
    batch, length, heads = shape
    indices = indices.unsqueeze(-1) if indices.ndim == 3 else indices
    causal = {1: True, 4: False}.get(indices.shape[-1], causal)
    if packable and indices.shape == [batch, 1, length, 1 if causal else 2]:
        offsets = _document_offsets(indices.numpy()[:, 0])
        if offsets is not None:
            return AttentionMask(causal=causal, offsets=paddle.to_tensor(offsets, "int32", indices.place))
    return AttentionMask(visible_keys(indices, length, causal, heads))


def _document_offsets(indices: np.ndarray) -> np.ndarray | None:
    """If indices [B, S, n] give each key its document's end (and start), where those documents begin."""
    batch, length, count = indices.shape
    if not indices.size or indices.min() < 0 or indices.max() > length:
        return None
    flat = (indices + length * np.arange(batch)[:, None, None]).reshape(-1, count)
    offsets = np.unique([0, *np.unique(flat[:, 0])])
    bounds = np.stack([offsets[1:], offsets[:-1]], axis=1)[:, :count]
    return offsets if np.array_equal(flat, bounds.repeat(np.diff(offsets), axis=0)) else None
