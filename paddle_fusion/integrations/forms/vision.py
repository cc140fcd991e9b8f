"""Fused implementations of the layers that are specific to vision towers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations.forms.form import Call, Form, Signature
from paddle_fusion.integrations.forms.linears import are_accounted_for, shape_of
from paddle_fusion.integrations.forms.norms import FusedNorm
from paddle_fusion.integrations.verify.probes import Probe, Rows
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.linear import linear, normalised
from paddle_fusion.ops.merged_qkv import split_merged
from paddle_fusion.ops.weight import row_major


@dataclass(frozen=True)
class RelativeAttention(Form):
    """For attention over [B, H, W, width] whose scores get a term for the key's row and one for its column.

    Those terms are products of q with one-hot rows and columns. Appended to q and k as further
    channels, they need no [tokens, tokens] bias.
    """

    description = "attention with relative positions"
    members = ("qkv", "proj", "rel_pos_h", "rel_pos_w")

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        return [Rows((2, 3, 4), shape_of(layer, "qkv")[0], (1, 0.5, 2))]

    def accepts(self, layer: Layer, call: Call) -> bool:
        return min(call.x.shape) > 0 and are_accounted_for(layer, ("qkv", "proj"), call)  # -1 is dynamic

    def run(self, layer: Layer, call: Call) -> Tensor:
        batch, height, width, _ = call.x.shape
        heads = layer.num_attention_heads
        q, k, v = split_merged(layer.qkv(call.x).flatten(1, 2), heads, heads, 1)
        size = q.shape[-1]
        if layer.use_rel_pos:
            rows = layer.get_rel_pos(height, height, layer.rel_pos_h) / layer.scale  # [H, H, D]
            columns = layer.get_rel_pos(width, width, layer.rel_pos_w) / layer.scale  # [W, W, D]
            grid = q.reshape([batch, height, width, heads, size])
            by_row = paddle.einsum("bhwnd,hkd->bhwnk", grid, rows)
            by_column = paddle.einsum("bhwnd,wkd->bhwnk", grid, columns)
            terms = [x.reshape([*q.shape[:3], -1]) for x in (by_row, by_column)]
            row_of, column_of = (
                paddle.eye(height, dtype="float32").repeat_interleave(width, 0),
                paddle.eye(width, dtype="float32").tile([height, 1]),
            )
            places = paddle.concat([row_of, column_of], axis=1).astype(q.dtype).to(q.place)
            places = places[None, :, None].expand([batch, -1, heads, -1])
            q = paddle.concat([q, *terms], axis=-1)
            k, v = (paddle.concat([x, places], axis=-1) for x in (k, v))  # v only has to be as wide as k
        out = attention(q, k, v, scale=layer.scale)[..., :size]
        return layer.proj(out.reshape([batch, height, width, -1]))


@dataclass(frozen=True)
class ChannelNorm(FusedNorm):
    """Over axis 1 of [B, channels, H, W]."""

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        return [Rows((2, self.width(layer), 3), 7, (1, 0.5, 2))]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        return call.x.ndim

    def run(self, layer: Layer, call: Call) -> Tensor:
        return normalised(call.x.transpose([0, 2, 3, 1]), self.operands(layer)).transpose([0, 3, 1, 2])


@dataclass(frozen=True)
class PatchConvolution(Form):
    """A convolution that is given one whole patch at a time, which makes it a linear."""

    description = "fused linear over whole patches"
    members = ("weight", "bias")

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        *outer, width = layer.weight.shape[1:]
        return [Rows((3, *outer), width, (1,))]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        return call.x.shape[1:] == layer.weight.shape[1:]

    def run(self, layer: Layer, call: Call) -> Tensor:
        weight = layer.weight.flatten(1).t().contiguous()
        y = linear(call.x.flatten(1), ((row_major(weight),), (layer.bias,)))
        return y.reshape([*y.shape, *[1] * (call.x.ndim - 2)])
