"""Context parallelism: sharding a sequence across ranks in zigzag order, and ring attention over it."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_fusion.core import checks
from paddle_fusion.core.autograd import Function, Gradients, record
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    UNKNOWN,
    dtype_name,
    is_empty,
    needs_gradient,
    to_device_of,
)
from paddle_fusion.distributed import zigzag
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.attention_options import ScoreOptions, check_heads

_DTYPES = (*FLOAT_DTYPES, *INDEX_DTYPES, "bool")
# Paddle's CPU build cannot select from or concatenate these, forward or backward.
_CARRIERS = {"bfloat16": "float32", "float16": "float32", "bool": "int32"}
_NO_KEY = -1e30  # the log-sum-exp of a row that sees none: finite, so that two of them subtract


@dataclass(frozen=True)
class _Ring:
    group: Group | None
    size: int
    rank: int

    @staticmethod
    def of(group: Group | None) -> _Ring:
        if group is not None and not isinstance(group, Group):
            raise TypeError(f"group is {group!r}; expected a paddle.distributed group or None")
        if group is not None and not group.is_member():
            raise ValueError(f"group holds ranks {group.ranks}; expected it to hold {dist.get_rank()}")
        if dist.get_world_size(group) > 1 and not dist.is_initialized():
            raise RuntimeError("call paddle.distributed.init_parallel_env() first")
        return _Ring(group, dist.get_world_size(group), dist.get_rank(group))

    def all_gather(self, x: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [x]
        parts: list[Tensor] = []
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return parts

    def check_agreement(self, x: Tensor, what: str, facts: list[int]) -> None:
        """Raises on every rank alike; a mismatch would otherwise hang or abort in the transport."""
        rows = [row.tolist() for row in self.all_gather(to_device_of(x, np.array(facts, np.int64)))]
        for rank, row in enumerate(rows):
            if row != rows[0]:
                raise ValueError(
                    f"{what} is {rows[0]} on rank 0 but {row} on rank {rank}; expected them equal"
                )

    def pass_on(self, x: Tensor) -> Tensor:
        """Sends `x` to the next rank and returns the previous one's. Calls block: odd ranks listen first."""
        if self.size == 1:
            return x
        members = range(self.size) if self.group is None else self.group.ranks
        previous, following = members[self.rank - 1], members[(self.rank + 1) % self.size]
        received = paddle.empty_like(x)
        if self.size % 2 and x.place.is_cpu_place():
            # Gloo matches a send and a receive by each rank's count of calls, so an odd ring would hang.
            spare = paddle.empty_like(x)
            for member in members:
                buffer = x if member == members[self.rank] else received if member == previous else spare
                dist.broadcast(buffer, member, group=self.group)
            return received
        if self.rank % 2:
            dist.recv(received, previous, group=self.group)
        dist.send(x, following, group=self.group)
        if not self.rank % 2:
            dist.recv(received, previous, group=self.group)
        return received


def _rows_of(lengths: np.ndarray, size: int, rank: int) -> np.ndarray:
    """A rank's rows among those of the full sequences, laid end to end."""
    firsts = np.repeat(lengths.cumsum() - lengths, lengths // size)
    return zigzag.packed_positions(lengths, size, rank) + firsts


def _lengths(name: str, tokens: int, cu_seqlens: Tensor | None, size: int) -> np.ndarray:
    """The full sequences' lengths; any padding after them counts as one more."""
    lengths = np.zeros(0, np.int64) if cu_seqlens is None else zigzag.read_lengths(cu_seqlens, tokens, size)
    lengths = np.append(lengths, tokens - lengths.sum())
    zigzag.check_divisible(name, lengths, size)
    return lengths


def _check_axis(x: Tensor, axis: int) -> int:
    checks.tensor("x", x, _DTYPES)
    checks.integer("axis", axis, -x.ndim)
    if axis >= x.ndim:
        raise ValueError(f"axis is {axis}; expected less than x's rank, {x.ndim}")
    return axis % x.ndim


def _carried(x: Tensor) -> Tensor:
    return x.astype(_CARRIERS.get(dtype_name(x), x.dtype))


def shard_positions(length: int, group: Group | None = None) -> Tensor:
    """The positions, [length / ranks], of this rank's tokens in a sequence of `length`."""
    checks.integer("length", length)
    ring = _Ring.of(group)
    return paddle.to_tensor(_rows_of(_lengths("length", length, None, ring.size), ring.size, ring.rank))


def shard_sequence(
    x: Tensor, axis: int = 1, group: Group | None = None, *, cu_seqlens: Tensor | None = None
) -> Tensor:
    """This rank's two chunks of the full `x`, or of each sequence that `cu_seqlens` packs into it."""
    axis, ring = _check_axis(x, axis), _Ring.of(group)
    rows = _rows_of(_lengths("x", x.shape[axis], cu_seqlens, ring.size), ring.size, ring.rank)
    return paddle.index_select(_carried(x), to_device_of(x, rows), axis).astype(x.dtype)


def gather_sequence(
    x: Tensor, axis: int = 1, group: Group | None = None, *, cu_seqlens: Tensor | None = None
) -> Tensor:
    """The inverse of `shard_sequence`: every rank gets the whole.

    Each rank's gradient is its own share of the incoming one, as suits a loss that all compute alike.
    """
    axis, ring = _check_axis(x, axis), _Ring.of(group)
    parts = [_carried(x)]
    if ring.size > 1:
        sizes = [x.shape[axis], int(np.prod(x.shape)), _DTYPES.index(dtype_name(x))]
        ring.check_agreement(x, "x's [length, elements, dtype]", sizes)
        own, parts = parts[0], ring.all_gather(parts[0].detach())
        parts[ring.rank] = own
    lengths = _lengths("the gathered x", x.shape[axis] * ring.size, cu_seqlens, ring.size)
    order = np.concatenate([_rows_of(lengths, ring.size, rank) for rank in range(ring.size)]).argsort()
    return paddle.index_select(paddle.concat(parts, axis), to_device_of(x, order), axis).astype(x.dtype)


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    group: Group | None = None,
    padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`attention` over a whole sequence, given and returning this rank's shard, as [B, S / ranks, H, D].

    Key/value blocks travel round a ring, so a rank holds its own and one other's, in backward too.
    Every rank of `group` must make the call, and run its backward.

    `padding_mask` is this rank's shard, [B, S / ranks], and is 0 or False for keys that are hidden.
    `cu_seqlens` has the offsets of the full sequences that each row packs, as `shard_sequence` was given.
    Each then attends only to itself, and rows past the last offset give zeros.
    """
    ring = _Ring.of(group)
    if ring.size == 1 and padding_mask is None and cu_seqlens is None:
        return attention(q, k, v, causal=causal, scale=scale)
    checks.tensor("q", q, ranks=(4,))
    for name, x in (("k", k), ("v", v)):
        checks.tensor(name, x, (dtype_name(q),), (4,))
    ScoreOptions(causal, scale).check()
    mask_shape, offsets = [-1, -1], -1
    if padding_mask is not None:
        checks.tensor("padding_mask", padding_mask, _DTYPES, (2,))
        mask_shape = list(padding_mask.shape)
    if cu_seqlens is not None:
        checks.tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, (1,))
        offsets = zlib.crc32(cu_seqlens.numpy().astype(np.int64).tobytes())
    options = [_DTYPES.index(dtype_name(q)), int(causal), int(needs_gradient(q, k, v)), *mask_shape, offsets]
    what = "[the shapes of q, k and v, dtype, causal, need of a gradient, padding_mask's shape, offsets]"
    ring.check_agreement(q, what, [*q.shape, *k.shape, *v.shape, *options])
    aligned = causal or cu_seqlens is not None
    checks.shape(
        "k", k, [q.shape[0], q.shape[1] if aligned else UNKNOWN, UNKNOWN, q.shape[3]], "to go with q"
    )
    checks.shape("v", v, k.shape, "the shape of k")
    check_heads("k", q.shape[2], k.shape[2])
    if padding_mask is not None:
        checks.shape("padding_mask", padding_mask, k.shape[:2], "with an entry for each key of this rank")
    sequences = [(slice(0, q.shape[1]), slice(0, k.shape[1]))]
    if cu_seqlens is not None:
        ends = (
            (zigzag.read_lengths(cu_seqlens, q.shape[1] * ring.size, ring.size) // ring.size)
            .cumsum()
            .tolist()
        )
        sequences = [(slice(*span), slice(*span)) for span in pairwise([0, *ends]) if span[0] < span[1]]
    elif causal:
        zigzag.check_divisible("q, over all ranks,", np.array([q.shape[1] * ring.size]), ring.size)
    if is_empty(q) or is_empty(k):
        return attention(q, k, v)
    kept = None if padding_mask is None else [x != 0 for x in ring.all_gather(padding_mask.astype("float32"))]
    return record(_RingAttention(_Plan(ring, bool(causal), scale, sequences, kept)), q, k, v)[0]


@dataclass(frozen=True)
class _Plan:
    ring: _Ring
    causal: bool
    scale: float | None
    sequences: list[tuple[slice, slice]]  # each one's queries and keys, on any rank
    kept: list[Tensor] | None  # each rank's padding mask

    def spans(self, step: int) -> Iterator[tuple[slice, slice]]:
        """The queries and keys that meet at this step, when the keys are those of rank - step."""
        for rows, keys in self.sequences:
            middle = (rows.start + rows.stop) // 2
            if not self.causal or step == 0:
                yield rows, keys
            elif step <= self.ring.rank:  # of a lower rank's chunks, only the early one precedes ours
                yield rows, slice(keys.start, middle)
            else:  # both of a higher rank's chunks lie between ours
                yield slice(middle, rows.stop), keys

    def attend(self, step: int, keys: slice, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """One block's output and log-sum-exp, the latter as [B, S, H, 1]."""
        mask = self.kept and self.kept[self.ring.rank - step][:, None, None, keys]
        output, lse = attention(
            q, k, v, mask, causal=self.causal and step == 0, scale=self.scale, return_lse=True
        )
        return output, lse.clip(min=_NO_KEY).transpose([0, 2, 1]).unsqueeze(3)


class _RingAttention(Function):
    """output = sum of w * block output, with w = exp(block lse - lse). Blocks merge in float32 or better."""

    no_second_order = "context_parallel_attention has no second-order gradient"

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        plan, queries, block = self.plan, widen(q), paddle.stack([k, v])
        output = paddle.zeros_like(queries)
        lse = paddle.full_like(queries[..., :1], _NO_KEY)
        for step in range(plan.ring.size):
            block = plan.ring.pass_on(block) if step else block
            for rows, keys in plan.spans(step):
                part, part_lse = plan.attend(step, keys, queries[:, rows], *widen(block[:, :, keys]).unbind())
                if step:
                    merged = paddle.logaddexp(lse[:, rows], part_lse)
                    part = output[:, rows] * (lse[:, rows] - merged).exp() + part * (part_lse - merged).exp()
                output[:, rows], lse[:, rows] = part, merged if step else part_lse
        self.save(q, k, v, output, lse)
        return [narrow(output, q).clone()]  # a copy, which the caller may overwrite

    def backward(self, output_grad: Tensor) -> Gradients:
        plan, (q, k, v, output, lse) = self.plan, self.saved()
        queries, block, output_grad = widen(q), paddle.stack([k, v]), widen(output_grad)
        q_grad, block_grad = paddle.zeros_like(queries), paddle.zeros_like(block, dtype=queries.dtype)
        for step in range(plan.ring.size):
            block = plan.ring.pass_on(block) if step else block
            for rows, keys in plan.spans(step):
                inputs = [x.detach() for x in (queries[:, rows], *widen(block[:, :, keys]).unbind())]
                for x in inputs:
                    x.stop_gradient = False
                with paddle.set_grad_enabled(True):
                    part, part_lse = plan.attend(step, keys, *inputs)
                part_grad = output_grad[:, rows] * (part_lse - lse[:, rows]).exp()
                lse_grad = (part_grad * (part - output[:, rows])).sum(3, keepdim=True)
                gradients = paddle.grad([part, part_lse], inputs, [part_grad, lse_grad])
                q_grad[:, rows] += gradients[0]
                block_grad[:, :, keys] += paddle.stack(gradients[1:])
            block_grad = plan.ring.pass_on(block_grad)  # follows its block; the last pass takes it home
        return [narrow(x, q) for x in (q_grad, *block_grad.unbind())]
