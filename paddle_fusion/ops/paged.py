"""The operators of a paged KV cache, whose keys and values are [pages, Hk, page_size, D]."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.autograd import moved_with_gradient
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.indices import check_page_table, check_values, read_offsets
from paddle_fusion.core.kernel import no_gradient
from paddle_fusion.core.portable import flatten, masked_fill, put_rows, take
from paddle_fusion.core.precision import connected_zeros, nan_where, narrow, widen
from paddle_fusion.core.tensors import (
    INDEX_DTYPES,
    UNKNOWN,
    count_up,
    dtype_name,
    is_empty,
    moved_to_device_of,
    size_of,
    to_device_of,
    untraced,
    values_are_cheap,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.attention import Attention
from paddle_fusion.ops.attention_options import (
    ScoreOptions,
    Window,
    check_heads,
    native_head_dim,
    score_options,
)
from paddle_fusion.ops.native import EAGER_ONLY, NativeOp, Run

# Indices are worked out in NumPy where the host has them: many plugins lack integer kernels.
Indices: TypeAlias = "Tensor | np.ndarray"


@untraced
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    compute_dtype: str | None = None,
) -> Tensor:
    """Causal attention of q [tokens, H, D] to keys and values in pages, [pages, Hk, page_size, D].

    Row b's keys are the first `kv_lengths[b]` of the pages `page_table[b]`; what lies past them has no
    effect. Its queries, which are its last tokens, are q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]], or q[b] alone
    without `cu_seqlens_q`. The pages may have another dtype than q. The options are as in `attention`.
    On an accelerator, keep the three index tensors on the CPU: they are then checked, and nothing waits.
    """
    scores = score_options(True, scale, window, softcap, compute_dtype)
    return PagedAttention.run(q, k_pages, v_pages, page_table, kv_lengths, cu_seqlens_q, scores)


class PagedAttention(Operator, name="paged_attention"):
    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    cu_seqlens_q: Tensor | None
    scores: ScoreOptions

    native_constraints = (EAGER_ONLY, native_head_dim(lambda call: call.q), no_gradient())
    host_fields = ("page_table", "kv_lengths", "cu_seqlens_q")

    def check(self) -> None:
        q = self.q
        checks.tensor("q", q, ranks=(3,))
        _check_pages(self.k_pages, self.v_pages)
        checks.shape("q", q, [UNKNOWN, UNKNOWN, self.k_pages.shape[3]], "with the pages' head size")
        check_heads("k_pages", q.shape[1], self.k_pages.shape[1])
        check_rows(q.shape[0], self.page_table, self.kv_lengths, self.cu_seqlens_q)
        self.scores.check()

    def native(self, run: Run) -> Tensor:
        rows = self.page_table, self.kv_lengths, self.cu_seqlens_q
        inputs = (
            self.q,
            self.k_pages,
            self.v_pages,
            *(x if x is None else moved_to_device_of(self.q, x) for x in rows),
        )
        return run(_PAGED_ATTENTION, inputs, self.scores.native(self.q))[0]

    def compose(self) -> Tensor:
        q, table, lengths, cu_seqlens = self.q, self.page_table, self.kv_lengths, self.cu_seqlens_q
        pages, _, page_size, _ = self.k_pages.shape
        eager = isinstance(q, Tensor)
        offsets = read_offsets("cu_seqlens_q", cu_seqlens, len(q)) if eager and cu_seqlens is not None else []
        if offsets or (values_are_cheap(table) and values_are_cheap(lengths)):
            table, lengths = table.numpy(), lengths.numpy()
            table = table[:, : check_page_table(table, lengths, pages, page_size)]
        else:
            table, lengths = moved_to_device_of(q, table), moved_to_device_of(q, lengths)
        if is_empty(q) or is_empty(table) or is_empty(self.k_pages):
            no_keys = connected_zeros([1, 0, *q.shape[1:]], q, self.k_pages, self.v_pages)
            arguments = no_keys, no_keys, None, None, self.scores, 0.0, "bshd", False
            return Attention.run(q.unsqueeze(0), *arguments).squeeze(0)
        table, lengths = table.astype("int64"), lengths.astype("int64")
        if cu_seqlens is None:
            return self._attend(q.unsqueeze(1), table, lengths).squeeze(1)
        if eager:
            return self._attend_by_query_count(np.array(offsets), table, lengths)
        return self._attend_token_by_token(cu_seqlens.astype("int64"), table, lengths)

    def _attend_by_query_count(self, offsets: np.ndarray, table: np.ndarray, lengths: np.ndarray) -> Tensor:
        """One call for all the rows that have as many queries, so that no query is padding."""
        q, counts = self.q, np.diff(offsets)
        outputs, order = [], []
        for count in np.unique(counts[counts > 0]):
            rows = np.flatnonzero(counts == count)
            order.append((offsets[rows, None] + np.arange(count)).ravel())
            queries = take(q, to_device_of(q, order[-1])).reshape([len(rows), count, *q.shape[1:]])
            outputs.append(flatten(widen(self._attend(queries, table[rows], lengths[rows])), 0, 1))
        if (used := int(offsets[-1])) < len(q):
            order.append(np.arange(used, len(q)))
            outputs.append(widen(connected_zeros([len(q) - used, *q.shape[1:]], q)))
        return narrow(take(paddle.concat(outputs), to_device_of(q, np.argsort(np.concatenate(order)))), q)

    def _attend_token_by_token(self, offsets: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        """A static graph cannot read the offsets, so each token becomes a row."""
        tokens = count_up(size_of(widen(self.q), 0), offsets)
        rows = paddle.searchsorted(offsets[:-1], tokens, right=True) - 1
        later_queries = paddle.gather(offsets[1:], rows) - tokens - 1
        seen = (paddle.gather(lengths, rows) - later_queries).clip(min=0) * (later_queries >= 0).astype(
            "int64"
        )
        return self._attend(self.q.unsqueeze(1), paddle.gather(table, rows), seen).squeeze(1)

    def _attend(self, q: Tensor, table: Indices, lengths: Indices) -> Tensor:
        """q [B, S, H, D] against copies of its rows' pages, under a mask."""
        page_size, queries, scores = self.k_pages.shape[2], q.shape[1], self.scores
        capacity, lengths = size_of(table, 1) * page_size, lengths.reshape([-1, 1, 1, 1])
        keys = _count(capacity, table)
        past_the_end = keys.reshape([1, -1, 1, 1]) >= lengths
        in_use = _count(size_of(table, 1), table) * page_size < lengths.reshape([-1, 1])
        behind = lengths - queries + _count(queries, table).reshape([-1, 1]) - keys  # [B, 1, S, K]
        mask, left = behind >= 0, scores.window and scores.window[0]
        if left is not None:
            mask &= behind <= min(left, 2**31 - 1)
        table, past_the_end, mask = (
            _placed_with(q, x) for x in (table * in_use.astype("int64"), past_the_end, mask)
        )

        # Paddle 3.0's CPU has no 16-bit masked_fill.
        wide = q if q.dtype == self.k_pages.dtype and self.device != "cpu" else widen(q)
        k, v = (
            flatten(take(pages, table).astype(wide.dtype).transpose([0, 1, 3, 2, 4]), 1, 2)
            for pages in (self.k_pages, self.v_pages)
        )
        k, v = masked_fill(k, past_the_end, 0.0), masked_fill(v, past_the_end, 0.0)  # 0 x NaN would be NaN
        k, v = moved_with_gradient(q, k), moved_with_gradient(q, v)  # the 0.0 was on the default device
        scores = scores._replace(causal=False, window=None)
        output = Attention.run(wide, k, v, mask, None, scores, 0.0, "bshd", False)
        if not isinstance(lengths, np.ndarray):  # they have not been checked
            output = nan_where((lengths < 0) | (lengths > capacity), widen(output))
        return output if output.dtype == q.dtype else narrow(output, q)


def _count(length: int | Tensor, like: Indices) -> Indices:
    return np.arange(length) if isinstance(like, np.ndarray) else count_up(length, like)


def _placed_with(q: Tensor, x: Indices) -> Tensor:
    return to_device_of(q, x) if isinstance(x, np.ndarray) else x


class PagedWrite(Operator, name="paged_write"):
    """Stores token t's k and v, [tokens, Hk, D], at slot `slots[t]` = page * page_size + place."""

    k: Tensor
    v: Tensor
    k_pages: Tensor
    v_pages: Tensor
    slots: Tensor

    native_constraints = (EAGER_ONLY,)
    native_is_direct = False
    host_fields = ("slots",)

    def check(self) -> None:
        checks.tensor("k", self.k, ranks=(3,))
        _check_pages(self.k_pages, self.v_pages)
        _, kv_heads, _, head_dim = self.k_pages.shape
        checks.shape("k", self.k, [UNKNOWN, kv_heads, head_dim], "as the cache holds")
        checks.tensor("v", self.v, (dtype_name(self.k),))
        checks.shape("v", self.v, self.k.shape, "the shape of k")
        checks.tensor("slots", self.slots, INDEX_DTYPES)
        checks.shape("k", self.k, [*self.slots.shape, kv_heads, head_dim], "one row for each new token")
        checks.cacheable("k", self.k, self.v)

    def native(self, run: Run) -> None:
        run(_PAGED_WRITE, (self.k, self.v, self.k_pages, self.v_pages, self.slots), ())

    def fallback(self) -> None:
        pages, kv_heads, page_size, head_dim = self.k_pages.shape
        slots = self.slots.numpy().astype("int64")[:, None]
        check_values("slots", slots, pages * page_size)
        if is_empty(self.k):
            return
        # Of the pages as one matrix, with a row for each head of each token.
        rows = ((slots // page_size * kv_heads + np.arange(kv_heads)) * page_size + slots % page_size).ravel()
        rows = to_device_of(self.k, rows)
        for x, stored in ((self.k, self.k_pages), (self.v, self.v_pages)):
            values = x.detach() if x.dtype == stored.dtype else narrow(widen(x.detach()), stored)
            put_rows(stored, rows, values.reshape([-1, head_dim]))


_PAGED_ATTENTION = NativeOp(kernels.paged_attention)
_PAGED_WRITE = NativeOp(kernels.paged_write)


def check_rows(tokens: int, page_table: Tensor, kv_lengths: Tensor, cu_seqlens_q: Tensor | None) -> None:
    checks.tensor("page_table", page_table, INDEX_DTYPES, (2,))
    rows = page_table.shape[0]
    checks.tensor("kv_lengths", kv_lengths, INDEX_DTYPES)
    checks.shape("kv_lengths", kv_lengths, [rows], "one for each row of page_table")
    if cu_seqlens_q is None:
        why = "one row for each token of q, since there is no cu_seqlens_q"
        checks.shape("page_table", page_table, [tokens, UNKNOWN], why)
    else:
        checks.tensor("cu_seqlens_q", cu_seqlens_q, INDEX_DTYPES)
        expected = [UNKNOWN if rows == UNKNOWN else rows + 1]
        checks.shape("cu_seqlens_q", cu_seqlens_q, expected, "one more than page_table has rows")


def _check_pages(k_pages: Tensor, v_pages: Tensor) -> None:
    checks.tensor("k_pages", k_pages, ranks=(4,))
    checks.tensor("v_pages", v_pages, (dtype_name(k_pages),))
    checks.shape("v_pages", v_pages, k_pages.shape, "the shape of k_pages")
