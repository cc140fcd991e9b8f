"""The operators behind `nn.KVCache`. A cache is a pair of [B, Hk, capacity, D] buffers."""

from __future__ import annotations

from typing import ClassVar

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import Constraint, no_gradient
from paddle_fusion.core.portable import flatten, replace_values
from paddle_fusion.core.registry import lacks_kernel
from paddle_fusion.core.tensors import (
    UNKNOWN,
    dtype_name,
    is_empty,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.attention import Attention
from paddle_fusion.ops.attention_options import ScoreOptions, check_heads, native_head_dim
from paddle_fusion.ops.head_norms import NORMS_FOR_INFERENCE, head_norms, run_with_norms
from paddle_fusion.ops.merged_qkv import check_merged, split_merged
from paddle_fusion.ops.native import Inputs, NativeOp, Options, Run
from paddle_fusion.ops.rope import Rope
from paddle_fusion.ops.rope_tables import check_tables


class RopeAppend(Operator, name="rope_append"):
    """Splits qkv [B, S, width], rotates, and stores k and v from token `start`. -> q [B, S, H, D]"""

    qkv: Tensor
    cos: Tensor | None
    sin: Tensor | None
    position_ids: Tensor | None
    keys: Tensor
    values: Tensor
    start: int
    num_heads: int
    groups: int
    interleaved: bool
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    weight_offset: float

    norms = property(head_norms)

    native_constraints: ClassVar[tuple[Constraint, ...]] = (NORMS_FOR_INFERENCE,)

    def check(self) -> None:
        qkv, num_heads = self.qkv, self.num_heads
        checks.tensor("qkv", qkv, ranks=(3,))
        _check_buffers("qkv", qkv, self.keys, self.values)
        batch, kv_heads, capacity, head_dim = self.keys.shape
        tokens = qkv.shape[1]
        checks.integer("num_heads", num_heads, 1)
        why = f"for the cache's batch and {num_heads} + 2 x {kv_heads} heads of {head_dim}"
        checks.shape("qkv", qkv, [batch, UNKNOWN, (num_heads + 2 * kv_heads) * head_dim], why)
        check_merged(qkv, num_heads, kv_heads, self.groups)
        check_heads("the cache", num_heads, kv_heads)
        checks.flag("interleaved", self.interleaved)
        if self.cos is not None or self.sin is not None:
            check_tables((batch, tokens, head_dim), self.cos, self.sin, self.position_ids, "bshd")
        elif self.position_ids is not None:
            raise ValueError("position_ids was given without cos and sin; expected all three or no positions")
        if self.norms is not None:
            self.norms.check(head_dim)
        checks.integer("start", self.start)
        if self.start + tokens > capacity:
            raise ValueError(
                f"start is {self.start}; expected room for {tokens} tokens in a cache of {capacity}"
            )
        checks.cacheable("qkv", qkv, self.cos, self.sin, self.q_norm, self.k_norm)

    def native_arguments(self) -> tuple[Inputs, Options]:
        inputs = self.qkv, self.cos, self.sin, self.position_ids, self.keys, self.values
        return inputs, (int(self.start), int(self.num_heads), int(self.groups), bool(self.interleaved))

    def native(self, run: Run) -> Tensor:
        return run_with_norms(run, _ROPE_APPEND, *self.native_arguments(), self.norms)[0]

    def compose(self) -> Tensor:
        q, k, v = split_merged(self.qkv, self.num_heads, self.keys.shape[1], self.groups)
        if self.norms is not None:
            q, k = self.norms.applied_to(q, k)
        if self.cos is not None:
            q, k = Rope.run(q, k, self.cos, self.sin, self.position_ids, self.interleaved, "bshd")
        write_rows(self.keys, k, self.start)
        write_rows(self.values, v, self.start)
        return q


class CachedAttention(Operator, name="cached_attention"):
    """Attends q [B, S, H, D] to the cache's first `length` tokens. -> [B, S, H * D]"""

    q: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    length: int
    scores: ScoreOptions

    native_constraints = (native_head_dim(lambda call: call.keys), no_gradient())

    def check(self) -> None:
        q = self.q
        checks.tensor("q", q, ranks=(4,))
        _check_buffers("q", q, self.keys, self.values)
        batch, kv_heads, capacity, head_dim = self.keys.shape
        checks.shape("q", q, [batch, UNKNOWN, UNKNOWN, head_dim], "the cache's batch and head size")
        check_heads("the cache", q.shape[2], kv_heads)
        checks.integer("length", self.length)
        if self.length > capacity:
            raise ValueError(f"length is {self.length}; expected at most the cache's capacity, {capacity}")
        checks.mask(self.mask, [batch, q.shape[2], q.shape[1], self.length])
        self.scores.check()

    def native(self, run: Run) -> Tensor:
        inputs = self.q, self.keys, self.values, self.mask
        return run(_CACHED_ATTENTION, inputs, (int(self.length), *self.scores.native(self.keys)))[0]

    def compose(self) -> Tensor:
        k, v = (buffer[:, :, : self.length].transpose([0, 2, 1, 3]) for buffer in (self.keys, self.values))
        return flatten(Attention.run(self.q, k, v, self.mask, None, self.scores, 0.0, "bshd", False), 2)


class AppendAttention(RopeAppend, name="append_attention"):
    """`RopeAppend`, then `CachedAttention`, in one call."""

    mask: Tensor | None
    scores: ScoreOptions

    native_constraints = (*CachedAttention.native_constraints, NORMS_FOR_INFERENCE)

    def check(self) -> None:
        super().check()
        batch, tokens, _ = self.qkv.shape
        checks.mask(self.mask, [batch, self.num_heads, tokens, self.start + tokens])
        self.scores.check()

    def native(self, run: Run) -> Tensor:
        inputs, options = self.native_arguments()
        options += self.scores.native(self.keys)
        return run_with_norms(run, _APPEND_ATTENTION, (*inputs, self.mask), options, self.norms)[0]

    def compose(self) -> Tensor:
        mask = self.mask
        if mask is not None and any(mask._is_shared_buffer_with(x) for x in (self.keys, self.values)):
            mask = mask.clone()
        q = RopeAppend.run(*RopeAppend.arguments(self))
        return CachedAttention.run(q, self.keys, self.values, mask, self.start + q.shape[1], self.scores)


_ROPE_APPEND = NativeOp(kernels.rope_append), NativeOp(kernels.normed_rope_append)
_CACHED_ATTENTION = NativeOp(kernels.cached_attention)
_APPEND_ATTENTION = NativeOp(kernels.append_attention), NativeOp(kernels.normed_append_attention)


def write_rows(buffer: Tensor, rows: Tensor, start: int) -> None:
    """Stores [B, S, Hk, D] rows in a cache buffer, from token `start` on."""
    if is_empty(rows):
        return
    rows, stop = rows.detach().transpose([0, 2, 1, 3]), start + rows.shape[1]
    if not lacks_kernel("set_value_with_tensor", buffer):
        buffer[:, :, start:stop] = rows
        return
    before = [buffer[:, :, :start]] if start else []
    after = [buffer[:, :, stop:]] if stop < buffer.shape[2] else []
    replace_values(buffer, paddle.concat([*before, rows, *after], axis=2))


def _check_buffers(name: str, x: Tensor, keys: Tensor, values: Tensor) -> None:
    checks.tensor("keys", keys, ranks=(4,))
    checks.tensor("values", values, (dtype_name(keys),))
    checks.shape("values", values, keys.shape, "the shape of keys")
    if x.dtype != keys.dtype:
        raise TypeError(f"{name} has dtype {dtype_name(x)}; expected the cache's, {dtype_name(keys)}")
