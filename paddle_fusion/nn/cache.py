"""One decoder layer's keys and values, for generation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.indices import take
from paddle_fusion.core.tensors import FLOAT_DTYPES, INDEX_DTYPES, UNKNOWN, needs_gradient
from paddle_fusion.ops.attention_options import Window, score_options
from paddle_fusion.ops.cache import AppendAttention, CachedAttention, RopeAppend, write_rows


class KVCache:
    """Keys and values in two [batch, heads, capacity, head size] buffers, which double when full.

    `length` counts the tokens held. A call that raises leaves the cache as it was. It carries no
    gradient, so generate under `paddle.no_grad()`.
    """

    def __init__(
        self,
        batch_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any = "float32",
        *,
        capacity: int = 256,
        place: Any = None,
    ) -> None:
        sizes = {
            "batch_size": batch_size,
            "num_kv_heads": num_kv_heads,
            "capacity": capacity,
            "head_dim": head_dim,
        }
        for name, size in sizes.items():
            checks.integer(name, size, 1)
        self.dtype = str(dtype).rpartition(".")[2].lower()
        checks.choice("dtype", self.dtype, FLOAT_DTYPES)
        self.batch_size, self.num_kv_heads, self.capacity, self.head_dim = map(int, sizes.values())
        self.length = 0
        self._keys, self._values = (self._buffer(self.capacity, place) for _ in range(2))

    @property
    def keys(self) -> Tensor:
        """A [batch, length, heads, head size] view of the buffer."""
        return self._keys[:, :, : self.length].transpose([0, 2, 1, 3])

    @property
    def values(self) -> Tensor:
        """As `keys`."""
        return self._values[:, :, : self.length].transpose([0, 2, 1, 3])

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
    ) -> Tensor:
        """Splits `qkv` [B, S, width], rotates q and k, stores k and v, and returns q as [B, S, H, D].

        Without `position_ids`, tables of S rows are the new tokens' own, and longer ones start at
        position 0 and are read from `length` on. The rest is as in `rope_qkv`.
        """
        end, position_ids = self._locate(qkv, cos, position_ids)
        keys, values, capacity = self._with_room(end)
        q = RopeAppend.run(
            qkv, cos, sin, position_ids, keys, values, self.length, num_heads, groups, interleaved
        )
        self._keys, self._values, self.capacity, self.length = keys, values, capacity, end
        return q

    def append(self, k: Tensor, v: Tensor) -> None:
        """Stores keys and values given as [B, S, heads, head size]."""
        for name, x in (("k", k), ("v", v)):
            checks.tensor(name, x, (self.dtype,), (4,))
            checks.shape(
                name, x, [self.batch_size, UNKNOWN, self.num_kv_heads, self.head_dim], "as the cache holds"
            )
            if not x.place._equals(self._keys.place):
                raise ValueError(f"{name} is on {x.place}; expected {self._keys.place}, as the cache is")
            if needs_gradient(x):
                raise ValueError(
                    f"{name} needs a gradient, which a cache cannot carry; generate under paddle.no_grad()"
                )
        checks.shape("v", v, k.shape, "the shape of k")
        end = self.length + k.shape[1]
        keys, values, capacity = self._with_room(end)
        k, v = k.clone(), v.clone()  # they may be views of the buffers
        write_rows(keys, k, self.length)
        write_rows(values, v, self.length)
        self._keys, self._values, self.capacity, self.length = keys, values, capacity, end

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
        scores = score_options(causal, scale, window, softcap, compute_dtype)
        return CachedAttention.run(q, self._keys, self._values, mask, self.length, scores)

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
    ) -> Tensor:
        """`append_qkv`, then `attend`, in one call. -> [B, S, H * D]"""
        end, position_ids = self._locate(qkv, cos, position_ids)
        keys, values, capacity = self._with_room(end)
        scores = score_options(causal, scale, window, softcap, compute_dtype)
        output = AppendAttention.run(
            qkv,
            cos,
            sin,
            position_ids,
            keys,
            values,
            self.length,
            num_heads,
            groups,
            interleaved,
            mask,
            scores,
        )
        self._keys, self._values, self.capacity, self.length = keys, values, capacity, end
        return output

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Row i becomes the old row `indices[i]`, as beam search needs. The batch may grow or shrink."""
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
        checks.integer("length", length)
        if length > self.length:
            raise ValueError(f"length is {length}; expected at most the {self.length} tokens held")
        self.length = int(length)

    def reset(self) -> None:
        """Forgets every token and keeps the buffers."""
        self.length = 0

    def __repr__(self) -> str:
        names = ("batch_size", "num_kv_heads", "head_dim", "dtype", "length", "capacity")
        return f"KVCache({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def _locate(
        self, qkv: Tensor, cos: Tensor | None, position_ids: Tensor | None
    ) -> tuple[int, Tensor | None]:
        """The length with `qkv` appended, and the rows of the tables that its tokens read."""
        shape = qkv.shape if isinstance(qkv, Tensor) else []
        if len(shape) != 3:
            checks.tensor("qkv", qkv, ranks=(3,))
        start, tokens = self.length, shape[1]
        end = start + tokens
        if start and position_ids is None and isinstance(cos, Tensor) and (rows := _rows(cos)) > tokens:
            if rows < end:
                raise ValueError(f"cos has {rows} rows; expected {tokens}, or at least {end}")
            position_ids = paddle.arange(start, end).to(cos.place)
        return end, position_ids

    def _buffer(self, capacity: int, place: Any) -> Tensor:
        zeros = paddle.zeros([self.batch_size, self.num_kv_heads, capacity, self.head_dim], self.dtype)
        return zeros if place is None else zeros.to(place)

    def _with_room(self, length: int) -> tuple[Tensor, Tensor, int]:
        """Buffers that hold the present tokens and have room for `length`, and their capacity."""
        if length <= self.capacity:
            return self._keys, self._values, self.capacity
        capacity = max(length, 2 * self.capacity)
        keys, values = (self._buffer(capacity, self._keys.place) for _ in range(2))
        write_rows(keys, self.keys, 0)
        write_rows(values, self.values, 0)
        return keys, values, capacity


def _rows(table: Tensor) -> int:
    shape = table.shape
    return shape[1] if len(shape) > 2 else shape[0] if shape else 0
