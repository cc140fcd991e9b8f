"""Implements each operator as a sequence of kernel launches, in the same way as the Paddle binding.

An operator takes the same arguments as its float64 reference, and likewise returns (outputs, backward). Where
the kernels have no gradient, backward is None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import interface as c

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    """Contiguous device memory, which `owner` keeps alive."""

    address: int
    shape: Shape
    dtype: str
    owner: Any


Result = tuple[Sequence[Tensor], Callable[..., dict[str, Tensor | None]] | None]


def array(x: Tensor | None, offset: int = 0) -> Any:
    if x is None:
        return c.Array()
    address = x.address + offset * c.ITEM_SIZES[x.dtype] if math.prod(x.shape) else None
    return c.Array(address, c.DTYPE_NUMBERS[x.dtype])


def _heads(x: Tensor, layout: str, shape: Shape | None = None, offset: int = 0) -> Any:
    shape = shape or x.shape
    return c.Heads(array(x, offset), *(math.prod(shape[layout.index(axis) + 1 :]) for axis in "bsh"))


def _tables(cos: Tensor | None, sin: Tensor | None, layout: str) -> dict[str, Any]:
    """A stream's fields for these tables. Without any, the stream is copied."""
    if cos is None:
        return {}
    if len(cos.shape) < 4:
        batch, rows, width = (1, *cos.shape)[-3:]
        cos, layout = cos._replace(shape=(batch, rows, 1, width)), "bshd"
    view = _heads(cos, layout)
    return {
        "cos": array(cos),
        "sin": array(sin),
        "table_batch_stride": 0 if cos.shape[layout.index("b")] == 1 else view.batch_stride,
        "table_row_stride": view.token_stride,
        "table_rows": cos.shape[layout.index("s")],
        "width": cos.shape[3],
    }


class Operators:
    def __init__(
        self, library: c.Library, empty: Callable[[Shape, str], Tensor], stream: int | None = None
    ) -> None:
        self._library, self._empty, self._stream = library, empty, stream

    def _like(self, x: Any) -> Any:
        return None if x is None else self._empty(x.shape, x.dtype)

    def _launch_with_scratch(self, kernel: str, args: Any) -> None:
        scratch = self._empty((self._library.scratch_floats(kernel, args),), "float32")
        self._library.launch(kernel, args, scratch.address, self._stream)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        residual: Tensor | None = None,
    ) -> Result:
        out, total = self._like(x), None if residual is None else self._like(x)
        options = (math.prod(x.shape[:-1]), x.shape[-1], eps, weight_offset)
        args = c.NormArgs(*map(array, (x, residual, weight, None, out, total)), *options)
        self._library.launch("norm", args, self._stream)

        def backward(out_grad: Tensor, sum_grad: Tensor | None = None) -> dict[str, Tensor | None]:
            gradients = {"x": self._like(x), "residual": self._like(residual), "weight": self._like(weight)}
            tensors = (total or x, weight, out_grad, sum_grad, *gradients.values(), None)
            args = c.NormGradArgs(*map(array, tensors), *options)
            self._launch_with_scratch("norm_grad", args)
            return gradients

        return [out] if total is None else [out, total], backward

    add_rms_norm = rms_norm

    def _gated(self, x: Tensor, y: Tensor | None, activation: str) -> Result:
        width = x.shape[-1] if y else x.shape[-1] // 2
        options = (math.prod(x.shape[:-1]), width, x.shape[-1], c.ACTIVATION_NUMBERS[activation])

        def halves(gate: Tensor, up: Tensor | None) -> tuple[Any, Any]:
            return array(gate), array(up) if up else array(gate, width)

        def forward(out: Tensor) -> Any:
            return c.ActivationArgs(*halves(x, y), c.Array(), array(out), *options)

        def backward(out_grad: Tensor) -> dict[str, Tensor | None]:
            x_grad, y_grad = self._like(x), self._like(y)
            args = c.ActivationGradArgs(forward(out_grad), *halves(x_grad, y_grad))
            self._library.launch("activation_grad", args, self._stream)
            return {"x": x_grad, "y": y_grad}

        out = self._empty((*x.shape[:-1], width), x.dtype)
        self._library.launch("activation", forward(out), self._stream)
        return [out], backward

    def swiglu(self, x: Tensor, y: Tensor | None = None) -> Result:
        return self._gated(x, y, "silu")

    def geglu(self, x: Tensor, y: Tensor | None = None, approximate: str = "tanh") -> Result:
        return self._gated(x, y, "gelu_tanh" if approximate == "tanh" else "gelu")

    def _rotate(
        self, streams: list[Any], shape: Shape, layout: str, positions: Tensor | None, *flags: bool
    ) -> None:
        """`flags` are `interleaved` and `transposed`."""
        batch, tokens = (shape[layout.index(axis)] for axis in "bs")
        stride = tokens if positions and math.prod(positions.shape[:-1]) > 1 else 0
        args = c.RopeArgs(
            tuple(streams), len(streams), array(positions), stride, batch, tokens, shape[3], *flags
        )
        self._library.launch("rope", args, self._stream)

    def rope(
        self,
        q: Tensor,
        k: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        position_ids: Tensor | None = None,
        interleaved: bool = False,
        layout: str = "bshd",
    ) -> Result:
        def rotate(sources: Sequence[Tensor], transposed: bool) -> list[Tensor]:
            targets, tables = [self._like(x) for x in sources], _tables(cos, sin, layout)
            streams = [
                c.RopeStream(_heads(x, layout), _heads(y, layout), 1, x.shape[layout.index("h")], **tables)
                for x, y in zip(sources, targets, strict=True)
            ]
            self._rotate(streams, q.shape, layout, position_ids, interleaved, transposed)
            return targets

        outputs = rotate([q, k] if k else [q], False)
        return outputs, lambda *incoming: dict(zip("qk", rotate(incoming, True), strict=False))

    def rope_qkv(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        num_heads: int,
        num_kv_heads: int,
        position_ids: Tensor | None = None,
        key_cos: Tensor | None = None,
        key_sin: Tensor | None = None,
        groups: int = 1,
        interleaved: bool = False,
        layout: str = "bshd",
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        cache: tuple[Tensor, Tensor, int] | None = None,
    ) -> Result:
        """`cache` is two [B, Hk, capacity, D] buffers, and the token from which they take k and v."""
        counts = (num_heads, num_kv_heads, num_kv_heads)
        size = qkv.shape[2] // sum(counts)
        whole = (*qkv.shape[:2], sum(counts), size)
        tables = [_tables(cos, sin, layout), _tables(key_cos or cos, key_sin or sin, layout), {}]
        norms = [c.HeadNorm(array(weight), eps, weight_offset) for weight in (q_norm, k_norm, None)]

        def rotate(merged: Tensor, separate: list[Any], transposed: bool) -> None:
            streams = []
            for i, view in enumerate(separate):
                heads, part = (
                    counts[i] // groups,
                    _heads(merged, layout, whole, sum(counts[:i]) // groups * size),
                )
                views, strides = [part, view], [qkv.shape[2] // groups, heads * view.head_stride]
                step = -1 if transposed else 1
                fields = tables[i] | {"norm": norms[i]}
                streams.append(c.RopeStream(*views[::step], groups, heads, *strides[::step], **fields))
            self._rotate(streams, whole, layout, position_ids, interleaved, transposed)

        def backward(*incoming: Tensor) -> dict[str, Tensor | None]:
            gradient = self._like(qkv)
            rotate(gradient, [_heads(x, layout) for x in incoming], True)
            return {"qkv": gradient}

        outputs = [self._empty((*whole[:2], count, size), qkv.dtype) for count in counts[: 1 if cache else 3]]
        tails = [_heads(x, "bhsd", offset=cache[2] * size) for x in cache[:2]] if cache else []
        rotate(qkv, [_heads(x, layout) for x in outputs] + tails, False)
        return outputs, None if q_norm or k_norm else backward

    def paged_attention(
        self,
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        page_table: Tensor,
        kv_lengths: Tensor,
        cu_seqlens_q: Tensor | None = None,
        scale: float | None = None,
        window: tuple[int, int] = (c.UNLIMITED, 0),
        softcap: float = 0.0,
    ) -> Result:
        (tokens, heads, size), (pages, kv_heads, page_size, _) = q.shape, k_pages.shape
        out, (rows, width) = self._like(q), page_table.shape
        shape = (1, *q.shape) if cu_seqlens_q else (rows, 1, heads, size)
        args = c.AttentionArgs(
            q=_heads(q, "bshd", shape),
            k=_heads(k_pages, "bhsd"),
            v=_heads(v_pages, "bhsd"),
            out=_heads(out, "bshd", shape),
            paging=c.Paging(array(page_table), array(kv_lengths), width, page_size, pages),
            query_offsets=array(cu_seqlens_q),
            batch=rows,
            queries=tokens if cu_seqlens_q else 1,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=size,
            left=window[0],
            scale=size**-0.5 if scale is None else scale,
            softcap=softcap,
        )
        self._launch_with_scratch("paged_attention", args)
        return [out], None

    def repetition_penalty_(self, logits: Tensor, input_ids: Tensor, penalty: float) -> Result:
        sizes = (math.prod(logits.shape[:-1]), logits.shape[-1], input_ids.shape[-1])
        args = c.PenaltyArgs(array(logits), array(input_ids), *sizes, penalty)
        self._library.launch("penalty", args, self._stream)
        return [logits], None
