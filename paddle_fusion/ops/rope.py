"""Rotary position embedding, on separate q and k or on a merged QKV projection."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import no_gradient
from paddle_fusion.core.layouts import bshd_sizes, relayout
from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import (
    UNKNOWN,
    is_empty,
    needs_gradient,
    size_of,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.head_norms import NORMS_FOR_INFERENCE, head_norms, run_with_norms
from paddle_fusion.ops.merged_qkv import check_merged, split_merged
from paddle_fusion.ops.native import Inputs, NativeOp, Run
from paddle_fusion.ops.rope_tables import check_tables, token_rows


@untraced
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    layout: str = "bshd",
) -> tuple[Tensor, Tensor | None]:
    """Rotates the first R channels of every head: x * cos + partner(x) * sin.

    Channel i pairs with i + R/2, or 2i with 2i + 1 if `interleaved`; a pair (a, b) has partner (-b, a).
    `layout` is "bshd", "bhsd" or "sbhd". Tables are [N, R], [B, N, R], or rank 4 in `layout`'s order
    with one head; a batch axis of 1 broadcasts. `position_ids` ([S], [1, S] or [B, S]) picks their
    rows; without it, the first S serve.
    """
    return Rope.run(q, k, cos, sin, position_ids, interleaved, checks.lowered(layout))


@untraced
def rope_qkv(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    num_heads: int,
    num_kv_heads: int,
    groups: int = 1,
    key_tables: tuple[Tensor, Tensor] | None = None,
    interleaved: bool = False,
    layout: str = "bshd",
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a merged projection into (q, k, v) and rotates q and k, in one pass.

    `qkv` is [B, S, width], or [S, B, width] for layout "sbhd". Its last axis holds `groups` runs, each
    its share of the query heads, then of the key heads, then of the value heads. `key_tables` is a
    (cos, sin) of its own for k. `q_norm` and `k_norm`, each [head size], are the weights of an `rms_norm` of
    every head, before the rotation. The rest is as in `rope`.
    """
    key_cos, key_sin = key_tables or (None, None)
    options = (num_heads, num_kv_heads, groups, interleaved, checks.lowered(layout))
    return RopeQKV.run(
        qkv,
        cos,
        sin,
        position_ids,
        key_cos,
        key_sin,
        *options,
        q_norm,
        k_norm,
        eps,
        weight_offset,
    )


class Rope(Operator, name="rope"):
    q: Tensor
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    position_ids: Tensor | None
    interleaved: bool
    layout: str

    native_constraints = (no_gradient("cos", "sin"),)

    def check(self) -> None:
        q, layout = self.q, self.layout
        checks.choice("layout", layout, ("bshd", "bhsd", "sbhd"))
        checks.flag("interleaved", self.interleaved)
        checks.tensor("q", q, ranks=(4,))
        if self.k is not None:
            checks.tensor("k", self.k)
            expected = [UNKNOWN if axis == "h" else size for axis, size in zip(layout, q.shape, strict=True)]
            checks.shape("k", self.k, expected, "q's shape with any number of heads")
        batch, length, _, head_dim = bshd_sizes(q, layout)
        check_tables((batch, length, head_dim), self.cos, self.sin, self.position_ids, layout)

    def native(self, run: Run) -> tuple[Tensor | None, ...]:
        q, k = self.q, self.k
        tables, options = (self.cos, self.sin, self.position_ids), (bool(self.interleaved), self.layout)
        if k is None or needs_gradient(q, k):  # the loss may use only one
            return tuple([x if x is None else run(_ROPE, (x, *tables), options)[0] for x in (q, k)])
        return tuple(run(_ROPE_QK, (q, k, *tables), options))

    def fallback(self) -> tuple[Tensor, Tensor | None]:
        q, k, layout = self.q, self.k, self.layout
        if self.cos.shape[-1] == 0 or 0 in (q.shape[layout.index("b")], q.shape[layout.index("s")]):
            return q.clone(), None if k is None else k.clone()
        # On a CPU, a graph of Paddle 3.0 cannot read the shape of a 16-bit tensor.
        length = size_of(q if paddle.in_dynamic_mode() else widen(q), layout.index("s"))
        cos, sin = (
            relayout(token_rows(table, self.position_ids, length, layout).unsqueeze(2), "bshd", layout)
            for table in (self.cos, self.sin)
        )
        rotated_k = None if k is None else _rotate(k, cos, sin, self.interleaved)
        return _rotate(q, cos, sin, self.interleaved), rotated_k


class RopeQKV(Operator, name="rope_qkv"):
    qkv: Tensor
    cos: Tensor
    sin: Tensor
    position_ids: Tensor | None
    key_cos: Tensor | None
    key_sin: Tensor | None
    num_heads: int
    num_kv_heads: int
    groups: int
    interleaved: bool
    layout: str
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    weight_offset: float

    norms = property(head_norms)

    native_constraints = (no_gradient("cos", "sin", "key_cos", "key_sin"), NORMS_FOR_INFERENCE)

    def check(self) -> None:
        qkv, layout = self.qkv, self.layout
        checks.choice("layout", layout, ("bshd", "sbhd"))
        checks.flag("interleaved", self.interleaved)
        head_dim = check_merged(qkv, self.num_heads, self.num_kv_heads, self.groups)
        sizes = (qkv.shape[layout.index("b")], qkv.shape[layout.index("s")], head_dim)
        check_tables(sizes, self.cos, self.sin, self.position_ids, layout)
        if self.key_cos is not None or self.key_sin is not None:
            check_tables(sizes, self.key_cos, self.key_sin, self.position_ids, layout)
        if self.norms is not None:
            self.norms.check(head_dim)

    def native(self, run: Run) -> tuple[Tensor, ...]:
        inputs = self.qkv, self.cos, self.sin, self.position_ids, self.key_cos, self.key_sin
        heads = int(self.num_heads), int(self.num_kv_heads), int(self.groups)
        options = *heads, bool(self.interleaved), self.layout
        return tuple(run_with_norms(run, _ROPE_QKV, inputs, options, self.norms))

    def compose(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = split_merged(self.qkv, self.num_heads, self.num_kv_heads, self.groups)
        if self.norms is not None:
            q, k = self.norms.applied_to(q, k)
        shared = self.position_ids, self.interleaved, self.layout
        if self.key_cos is None:
            q, k = Rope.run(q, k, self.cos, self.sin, *shared)
        else:
            q, _ = Rope.run(q, None, self.cos, self.sin, *shared)
            k, _ = Rope.run(k, None, self.key_cos, self.key_sin, *shared)
        return q, k, v


def _tables(inputs: Inputs, outputs: Sequence[Tensor]) -> Inputs:
    return inputs[1:]


_ROPE = NativeOp(kernels.rope, kernels.rope_grad, _tables)
_ROPE_QK = NativeOp(kernels.rope_qk)
_ROPE_QKV = NativeOp(kernels.rope_qkv, kernels.rope_qkv_grad, _tables), NativeOp(kernels.normed_rope_qkv)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if is_empty(x):
        return connected_zeros(x.shape, x, cos, sin)
    wide, width = widen(x), cos.shape[-1]
    turned, kept = (wide, None) if width == x.shape[-1] else paddle.split(wide, [width, -1], axis=-1)
    if interleaved:
        a, b = paddle.unbind(turned.reshape([0, 0, 0, width // 2, 2]), axis=4)
        partner = paddle.stack([-b, a], axis=4).reshape([0, 0, 0, width])
    else:
        a, b = paddle.chunk(turned, 2, axis=-1)
        partner = paddle.concat([-b, a], axis=-1)
    turned = turned * widen(cos, x) + partner * widen(sin, x)
    return narrow(turned if kept is None else paddle.concat([turned, kept], axis=-1), x)
