"""`KVCache`: one decoder layer's KV cache."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import FLOAT_DTYPES, INDEX_DTYPES, UNKNOWN
from paddle_fusion.ops.attention_options import ScoreOptions, Window, score_options
from paddle_fusion.ops.cache import AppendAttention, CachedAttention, RopeAppend, write_rows
from paddle_fusion.ops.head_padding import with_head_dim

_SPARE_TOKENS = 64


class KVCache:
    """Keys and values in two [batch, heads, capacity, head size] buffers, which double when full.

    `length` counts the tokens held. A call that raises leaves the cache as it was. It carries no
    gradient, so generate under `paddle.no_grad()`.

    With a `window`, a query sees that many keys before its own. Older ones are dropped, so the buffers stop
    growing; `length` and a mask still count them. With a `value_dim`, values have that smaller head size.
    """

    def __init__(
        self,
        batch_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: object = "float32",
        *,
        capacity: int = 256,
        place: object = None,
        window: int | None = None,
        value_dim: int | None = None,
    ) -> None:
        checks.not_exporting(self)
        checks.sizes(batch_size=batch_size, num_kv_heads=num_kv_heads, capacity=capacity, head_dim=head_dim)
        self.dtype = str(dtype).rpartition(".")[2].lower()
        checks.choice("dtype", self.dtype, FLOAT_DTYPES)
        self.batch_size, self.num_kv_heads, self.head_dim = int(batch_size), int(num_kv_heads), int(head_dim)
        if window is not None:
            checks.integer("window", window)
        self.window, self.value_dim = window, self.head_dim if value_dim is None else value_dim
        checks.integer("value_dim", self.value_dim, 1)
        if self.value_dim > self.head_dim:
            raise ValueError(f"value_dim is {value_dim}; expected at most head_dim, {head_dim}")
        self.length = self._dropped = 0
        self._keys, self._values = (self._buffer(int(capacity), place) for _ in range(2))

    @property
    def capacity(self) -> int:
        return int(self._keys.shape[2])

    @property
    def keys(self) -> Tensor:
        """A [batch, tokens, heads, head size] view of those tokens that have not been dropped."""
        checks.not_exporting(self)
        return self._keys[:, :, : self.length - self._dropped].transpose([0, 2, 1, 3])

    @property
    def values(self) -> Tensor:
        """As `keys`."""
        checks.not_exporting(self)
        return self._values[:, :, : self.length - self._dropped, : self.value_dim].transpose([0, 2, 1, 3])

    def append_qkv(
        self,
        qkv: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        num_heads: int,
        groups: int = 1,
        interleaved: bool = False,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> Tensor:
        """Splits `qkv` [B, S, width], rotates q and k, stores k and v, and returns q as [B, S, H, D].

        Without `position_ids`, tables of S rows are the new tokens' own, and longer ones start at
        position 0 and are read from `length` on. The rest is as in `rope_qkv`.
        """
        end, position_ids = self._locate(qkv, cos, position_ids)
        keys, values, dropped = self._with_room(end)
        options = num_heads, groups, interleaved, q_norm, k_norm, eps, weight_offset
        q = RopeAppend.run(qkv, cos, sin, position_ids, keys, values, self.length - dropped, *options)
        self._keys, self._values, self._dropped, self.length = keys, values, dropped, end
        return q

    def append(self, k: Tensor, v: Tensor) -> None:
        """Stores keys and values given as [B, S, heads, head size]."""
        checks.not_exporting(self)
        for name, x, size in (("k", k, self.head_dim), ("v", v, self.value_dim)):
            checks.tensor(name, x, (self.dtype,), (4,))
            checks.shape(name, x, [self.batch_size, UNKNOWN, self.num_kv_heads, size], "as the cache holds")
            if not x.place._equals(self._keys.place):
                raise ValueError(f"{name} is on {x.place}; expected {self._keys.place}, as the cache is")
            checks.cacheable(name, x)
        checks.shape("v", v, [*k.shape[:3], self.value_dim], "the shape of k")
        end = self.length + k.shape[1]
        keys, values, dropped = self._with_room(end)
        k, v = k.clone(), with_head_dim(v.clone(), self.head_dim)  # they may be views of the buffers
        write_rows(keys, k, self.length - dropped)
        write_rows(values, v, self.length - dropped)
        self._keys, self._values, self._dropped, self.length = keys, values, dropped, end

    def attend(
        self,
        q: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool = True,
        scale: float | None = None,
        window: Window | None = None,
        softcap: float | None = None,
        compute_dtype: str | None = None,
    ) -> Tensor:
        """`attention` of q [B, S, H, D], the last S tokens, to the cache where it lies. -> [B, S, H * D]"""
        checks.not_exporting(self)
        scores = score_options(causal, scale, window, softcap, compute_dtype)
        if self.window is not None:
            checks.tensor("q", q, ranks=(4,))
            self._check_held("q", self.length - q.shape[1], f"{q.shape[1]} tokens long")
            mask, scores = self._within_window(mask, scores, self.length, self._dropped)
        output = CachedAttention.run(q, self._keys, self._values, mask, self.length - self._dropped, scores)
        if self.value_dim == self.head_dim:
            return output
        return with_head_dim(output.reshape(q.shape), self.value_dim).flatten(2)

    def attend_qkv(
        self,
        qkv: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        position_ids: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        num_heads: int,
        groups: int = 1,
        interleaved: bool = False,
        causal: bool = True,
        scale: float | None = None,
        window: Window | None = None,
        softcap: float | None = None,
        compute_dtype: str | None = None,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> Tensor:
        """`append_qkv`, then `attend`, in one call. -> [B, S, H * D]"""
        end, position_ids = self._locate(qkv, cos, position_ids)
        keys, values, dropped = self._with_room(end)
        scores = score_options(causal, scale, window, softcap, compute_dtype)
        if self.window is not None:
            mask, scores = self._within_window(mask, scores, end, dropped)
        options = num_heads, groups, interleaved, q_norm, k_norm, eps, weight_offset, mask, scores
        output = AppendAttention.run(
            qkv, cos, sin, position_ids, keys, values, self.length - dropped, *options
        )
        self._keys, self._values, self._dropped, self.length = keys, values, dropped, end
        return output

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Row i becomes the old row `indices[i]`, as beam search needs. The batch may grow or shrink."""
        checks.not_exporting(self)
        if isinstance(indices, Tensor):
            checks.tensor("indices", indices, INDEX_DTYPES, (1,))
            indices = indices.tolist()
        for row in indices:
            checks.integer("an entry of indices", row)
        if not len(indices) or max(indices) >= self.batch_size:
            raise ValueError(f"indices is {list(indices)}; expected rows from 0 to {self.batch_size - 1}")
        rows = paddle.to_tensor([int(row) for row in indices], place=self._keys.place)
        self._keys, self._values = take(self._keys, rows), take(self._values, rows)
        self.batch_size = len(indices)

    def truncate(self, length: int) -> None:
        """Forgets every token after the first `length`."""
        checks.not_exporting(self)
        checks.integer("length", length)
        if length > self.length:
            raise ValueError(f"length is {length}; expected at most the {self.length} tokens held")
        if length:
            self._check_held("length", length, str(length))
        self.length, self._dropped = int(length), self._dropped if length else 0

    def reset(self) -> None:
        """Forgets every token and keeps the buffers."""
        checks.not_exporting(self)
        self.length = self._dropped = 0

    def __repr__(self) -> str:
        names = ("batch_size", "num_kv_heads", "head_dim", "dtype", "length", "capacity")
        return f"KVCache({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def _locate(
        self, qkv: Tensor, cos: Tensor | None, position_ids: Tensor | None
    ) -> tuple[int, Tensor | None]:
        """The length with `qkv` appended, and the rows of the tables that its tokens read."""
        checks.not_exporting(self)
        shape = qkv.shape if isinstance(qkv, Tensor) else []
        if len(shape) != 3:
            checks.tensor("qkv", qkv, ranks=(3,))
        if self.value_dim != self.head_dim:
            raise ValueError(
                "qkv has one head size, and this cache two; expected `append(k, v)` and `attend`"
            )
        start, tokens = self.length, shape[1]
        end = start + tokens
        if start and position_ids is None and isinstance(cos, Tensor) and (rows := _rows(cos)) > tokens:
            if rows < end:
                raise ValueError(f"cos has {rows} rows; expected {tokens}, or at least {end}")
            position_ids = paddle.arange(start, end).to(cos.place)
        return end, position_ids

    def _buffer(self, capacity: int, place: object) -> Tensor:
        zeros = paddle.zeros([self.batch_size, self.num_kv_heads, capacity, self.head_dim], self.dtype)
        return zeros if place is None else zeros.to(place)

    def _with_room(self, length: int) -> tuple[Tensor, Tensor, int]:
        """Buffers with room for a sequence of `length`, and the tokens that they lack at its start."""
        if length - self._dropped <= self.capacity:
            return self._keys, self._values, self._dropped
        if self.window is None:
            dropped, capacity = 0, max(length, 2 * self.capacity)
        else:  # room for as many tokens again as are moved, so a token is copied once on average
            dropped = max(self._dropped, self.length - self.window)
            capacity = length - dropped + max(self.length - dropped, _SPARE_TOKENS)
        keys, values = (self._buffer(capacity, self._keys.place) for _ in range(2))
        kept = slice(dropped - self._dropped, self.length - self._dropped)
        for new, old in ((keys, self._keys), (values, self._values)):
            write_rows(new, old[:, :, kept].transpose([0, 2, 1, 3]), 0)
        return keys, values, dropped

    def _check_held(self, name: str, position: int, value: str) -> None:
        if self._dropped and position - (self.window or 0) < self._dropped:
            raise ValueError(f"{name} is {value}, which needs keys that the window has dropped")

    def _within_window(
        self, mask: Tensor | None, scores: ScoreOptions, length: int, dropped: int
    ) -> tuple[Tensor | None, ScoreOptions]:
        scores.check()
        left, right = scores.window or (None, None)
        if dropped and isinstance(mask, Tensor) and mask.shape[-1:] != [1]:
            checks.shape("mask", mask, [*mask.shape[:-1], length], "with a column for every token so far")
            mask = mask[..., dropped:]
        return mask, scores._replace(window=(min(x for x in (left, self.window) if x is not None), right))


def _rows(table: Tensor) -> int:
    shape = table.shape
    return shape[1] if len(shape) > 2 else shape[0] if shape else 0
