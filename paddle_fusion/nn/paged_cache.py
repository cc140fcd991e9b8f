"""`PagedKVCache`: a fixed-size pool of KV-cache blocks, shared by sequences of different lengths."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import FLOAT_DTYPES, on_host, untraced
from paddle_fusion.ops.paged import PagedWrite, paged_attention


class PagedBatch(NamedTuple):
    """Where the new tokens of some rows go, and the arguments of `paged_attention` that cover them.

    They are on the CPU, wherever the pages are.
    """

    slots: Tensor  # [tokens]: page * page_size + place
    page_table: Tensor
    kv_lengths: Tensor
    cu_seqlens_q: Tensor | None  # None if every row has one new token


def piece_ends(start: int, end: int, prompt_length: int) -> range:
    """Cuts the tokens from `start` to `end` into those of the prompt, and then each by itself."""
    return range(min(max(start + 1, prompt_length), end), end + 1)


class PagedKVCache:
    """For each layer, `k_pages` and `v_pages` of [num_pages, heads, page_size, head size].

    A row is one sequence, under any hashable name. It has its own length, and the same pages in every layer.
    On a CPU a page takes memory only once it has been used, and the lowest free page is used first. It
    carries no gradient, so generate under `paddle.no_grad()`.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: object = "float32",
        *,
        num_pages: int,
        page_size: int = 64,
        place: object = None,
    ) -> None:
        checks.not_exporting(self)
        checks.sizes(num_layers=num_layers, num_kv_heads=num_kv_heads, head_dim=head_dim)
        checks.sizes(num_pages=num_pages, page_size=page_size)
        self.dtype = checks.dtype_spelt(dtype)
        checks.choice("dtype", self.dtype, FLOAT_DTYPES)
        self.num_pages, self.page_size = int(num_pages), int(page_size)
        shape = [self.num_pages, int(num_kv_heads), self.page_size, int(head_dim)]
        place = paddle.framework._get_paddle_place(place) or paddle.framework._current_expected_place()
        self.k_pages, self.v_pages = (
            [paddle._C_ops.empty(shape, getattr(paddle, self.dtype), place) for _ in range(num_layers)]
            for _ in range(2)
        )
        self._free = list(range(self.num_pages))  # a heap
        self._pages: dict[Hashable, list[int]] = {}
        self._lengths: dict[Hashable, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def length(self, row: Hashable) -> int:
        """The tokens that a row holds; 0 for a new one."""
        return self._lengths.get(row, 0)

    def pages_held(self, row: Hashable) -> int:
        return len(self._pages.get(row, ()))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @untraced
    def reserve(self, lengths: Mapping[Hashable, int]) -> None:
        """Gives each row the pages for that length. If too few are free, it raises and gives none."""
        checks.not_exporting(self)
        missing = {row: self.pages_for(length) - self.pages_held(row) for row, length in lengths.items()}
        if (needed := sum(count for count in missing.values() if count > 0)) > len(self._free):
            raise ValueError(
                f"the sequences need {needed} more page(s); expected at most the {len(self._free)} free"
            )
        for row, count in missing.items():
            for _ in range(count):
                # A page joins one list before it leaves the other, so that a MemoryError loses none.
                self._pages.setdefault(row, []).append(self._free[0])
                heapq.heappop(self._free)

    @contextmanager
    def append(
        self, counts: Mapping[Any, int], prompt_lengths: Mapping[Any, int] | None = None
    ) -> Iterator[PagedBatch]:
        """Makes room for `counts[row]` more tokens in each row; they come packed, in that order.

        Within the block, `attend` or `write` once for each layer. The lengths advance at its end; if it
        raises, the cache is left as it was. A token past its row's entry in `prompt_lengths` is a sequence
        of the batch by itself, so attention gives it the very bits that it would get if it came alone.
        """
        for count in counts.values():
            checks.integer("a count", count)
        held = {row: self.pages_held(row) for row in counts}
        ends = {row: self.length(row) + int(count) for row, count in counts.items()}
        self.reserve(ends)
        try:
            yield self._batch(ends, prompt_lengths or {})
        except BaseException:
            for row, pages in held.items():
                self._keep_pages(row, pages)
            raise
        self._lengths.update(ends)

    def write(self, layer: int, batch: PagedBatch, k: Tensor, v: Tensor) -> None:
        """Stores the new tokens' k and v, [tokens, heads, head size], rounded to the cache's dtype."""
        checks.not_exporting(self)
        checks.integer("layer", layer)
        if layer >= len(self.k_pages):
            raise ValueError(f"layer is {layer}; expected one below {len(self.k_pages)}")
        PagedWrite.run(k, v, self.k_pages[layer], self.v_pages[layer], batch.slots)

    def attend(
        self, layer: int, batch: PagedBatch, q: Tensor, k: Tensor, v: Tensor, **options: object
    ) -> Tensor:
        """`write`, then `paged_attention` with these options. -> [tokens, H, D]"""
        self.write(layer, batch, k, v)
        return paged_attention(q, self.k_pages[layer], self.v_pages[layer], *batch[1:], **options)

    def truncate(self, row: Hashable, length: int) -> None:
        """Forgets a row's tokens after the first `length`, and frees their pages."""
        checks.integer("length", length)
        if length > self.length(row):
            raise ValueError(f"length is {length}; expected at most the {self.length(row)} tokens held")
        self._keep_pages(row, self.pages_for(length))
        self._lengths[row] = int(length)

    def release(self, row: Hashable) -> None:
        """Forgets a row, and frees its pages."""
        self._keep_pages(row, 0)
        self._lengths.pop(row, None)

    def __repr__(self) -> str:
        names = ("dtype", "num_pages", "page_size", "free_pages")
        return f"PagedKVCache({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    @untraced
    def _keep_pages(self, row: Hashable, count: int) -> None:
        checks.not_exporting(self)
        pages = self._pages.get(row, [])
        while len(pages) > count:
            heapq.heappush(self._free, pages[-1])
            pages.pop()
        if not pages:
            self._pages.pop(row, None)

    def _batch(self, ends: dict[Hashable, int], prompt_lengths: Mapping[Hashable, int]) -> PagedBatch:
        size, offsets, kv_lengths, owners = self.page_size, [0], [], []
        slots: list[int] = []
        table = np.zeros((len(ends), max(map(self.pages_held, ends), default=0)), "int64")
        for index, (row, end) in enumerate(ends.items()):
            pages, start = self._pages.get(row, []), self.length(row)
            table[index, : len(pages)] = pages
            for stop in piece_ends(start, end, prompt_lengths.get(row, end)):
                offsets.append(len(slots) + stop - start)
                kv_lengths.append(stop)
                owners.append(index)
            slots += [pages[token // size] * size + token % size for token in range(start, end)]

        one_each = offsets == list(range(len(offsets)))
        cu_seqlens_q = None if one_each else on_host(offsets, "int64")
        table = table if len(owners) == len(ends) else table[owners]
        return PagedBatch(on_host(slots, "int64"), on_host(table), on_host(kv_lengths, "int64"), cu_seqlens_q)
