"""Cuts attention into blocks of query rows, so that memory is linear in length."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.autograd import Function, Gradients, record
from paddle_fusion.core.tensors import UNKNOWN, needs_gradient, size_of
from paddle_fusion.ops.blockwise.scores import Band, Rule

_BLOCK_SCORES = 2**21  # 8 MiB of float32 scores at a time
_MIN_BLOCK_ROWS = 16

Inputs = tuple[Tensor, ...]  # q, k, v, and the mask if there is one


def attend_in_blocks(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Output [B, H, S, D] and log-sum-exp [B, H, S]. `mask` has rank 4."""
    inputs = (q, k, v) if mask is None else (q, k, v, mask)
    if paddle.in_dynamic_mode():
        if len(_spans(rule, q, k)) == 1:
            return rule.attend(q, k, v, mask)
        output, lse = record(_Recomputed(rule), *inputs)
        return output, lse
    sizes = (*q.shape[:3], k.shape[2])
    is_small = UNKNOWN not in sizes and sizes[2] <= _block_rows(q, k)
    # Paddle cannot differentiate a static graph's loop.
    if is_small or sizes[2] == 1 or needs_gradient(*inputs):
        return rule.attend(q, k, v, mask)
    return _looped(rule, q, k, v, mask)


def _block_rows(q: Tensor, k: Tensor) -> int:
    return max(_MIN_BLOCK_ROWS, _BLOCK_SCORES // (q.shape[0] * q.shape[1] * k.shape[2]))


def _spans(rule: Rule, q: Tensor, k: Tensor) -> list[tuple[slice, slice]]:
    """Runs of queries, each with the run of keys (never empty) that it may see."""
    queries, keys, step = q.shape[2], k.shape[2], _block_rows(q, k)
    band = rule.visible if isinstance(rule.visible, Band) else Band(0, None, None)
    spans = []
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        first, last = band.bounds(start)[0], band.bounds(stop - 1)[1]
        first = 0 if first is None else min(max(first, 0), keys - 1)
        last = keys - 1 if last is None else min(max(last, first), keys - 1)
        spans.append((slice(start, stop), slice(first, last + 1)))
    return spans


def _indices(inputs: Inputs, rows: slice, keys: slice) -> list[tuple[slice, ...]]:
    """Where a block lies in each input."""
    whole = slice(None)
    of_mask = [(rows if m.shape[2] > 1 else whole, keys if m.shape[3] > 1 else whole) for m in inputs[3:]]
    return [(whole, whole, *index) for index in ((rows,), (keys,), (keys,), *of_mask)]


def _cut(inputs: Inputs, rows: slice, keys: slice) -> list[Tensor]:
    return [x[index] for x, index in zip(inputs, _indices(inputs, rows, keys), strict=True)]


def _unrolled(rule: Rule, inputs: Inputs) -> tuple[Tensor, Tensor]:
    results = []
    for rows, keys in _spans(rule, *inputs[:2]):
        q, k, v, mask = (*_cut(inputs, rows, keys), None)[:4]
        results.append(rule.attend(q, k, v, mask, rows.start, keys.start))
    output, lse = (paddle.concat(parts, axis=2) for parts in zip(*results, strict=True))
    return output, lse


class _Recomputed(Function):
    """Keeps only the inputs, and forms each block's scores again in backward."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        self.wanted = [i for i, x in enumerate(inputs) if not x.stop_gradient]
        self.save(*inputs)
        return _unrolled(self.rule, inputs)

    def backward(self, d_output: Tensor | None, d_lse: Tensor | None) -> Gradients:
        # Written out, since `paddle.grad` crashes when it is called within another.
        inputs = self.saved()
        d_output = paddle.zeros_like(inputs[0]) if d_output is None else d_output
        d_lse = paddle.zeros_like(inputs[0][..., 0]) if d_lse is None else d_lse
        totals = {i: paddle.zeros_like(inputs[i]) for i in self.wanted}
        for rows, keys in _spans(self.rule, *inputs[:2]):
            incoming = (d_output[:, :, rows], d_lse[:, :, rows])
            gradients = self.rule.gradients(_cut(inputs, rows, keys), *incoming, rows.start, keys.start)
            indices = _indices(inputs, rows, keys)
            for i, total in totals.items():
                broadcast = [axis for axis, size in enumerate(total.shape) if i == 3 and size == 1]
                gradient = gradients[i].sum(broadcast, keepdim=True) if broadcast else gradients[i]
                total[indices[i]] = total[indices[i]] + gradient
        return tuple(totals.get(i) for i in range(len(inputs)))


def _looped(rule: Rule, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """A static graph's blocks: one loop, whose length is set at run time."""
    batch, heads, queries, keys = (
        paddle.shape(x)[i].astype("int64") for x, i in ((q, 0), (q, 1), (q, 2), (k, 2))
    )
    step = (paddle.full([], _BLOCK_SCORES, "int64") // (batch * heads * keys).clip(min=1)).clip(
        min=_MIN_BLOCK_ROWS
    )

    def attend_from(start: Tensor) -> tuple[Tensor, Tensor]:
        rows = paddle.arange(start, paddle.minimum(start + step, queries), dtype="int64")
        rows_mask = mask
        if mask is not None and mask.shape[2] != 1:  # an unknown size may still be 1
            rows_mask = paddle.gather(mask, rows % size_of(mask, 2), axis=2)
        return rule.attend(paddle.gather(q, rows, axis=2), k, v, rows_mask, start)

    def append(start: Tensor, *so_far: Tensor) -> list[Tensor]:
        pairs = zip(so_far, attend_from(start), strict=True)
        return [start + step, *(paddle.concat(pair, axis=2) for pair in pairs)]

    first_block = attend_from(paddle.zeros([], "int64"))
    _, output, lse = paddle.static.nn.while_loop(
        lambda start, *_: start < queries, append, [step + 0, *first_block]
    )
    return output.reshape([0, 0, rule.queries, 0]), lse.reshape([0, 0, rule.queries])
