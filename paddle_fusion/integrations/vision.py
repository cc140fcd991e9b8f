"""Rules for vision towers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations import tables as rotary
from paddle_fusion.integrations.attending import attend, split_heads
from paddle_fusion.integrations.decoder import decline_if_parallel
from paddle_fusion.integrations.layers import present
from paddle_fusion.integrations.masks import AttentionMask
from paddle_fusion.integrations.overrides import Arguments, named
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.scope import FORWARD, in_forward_scope
from paddle_fusion.nn.model_linears import FusedView
from paddle_fusion.ops.attention import attention
from paddle_fusion.ops.linear import linear
from paddle_fusion.ops.weight import row_major


@dataclass(frozen=True)
class VisionAttention:
    """For bidirectional self-attention over `hidden_states`, in a layer with `num_heads` and `head_dim`.

    It has `q_proj`, `k_proj`, `v_proj` and `out_proj`, or `qkv` and `proj`. Input [B, S, width] comes with
    an optional additive `attention_mask`, and the result is (output, weights). Input [tokens, width] is
    cut up by `cu_seqlens`, and the result is the output alone. `tables(layer, argument)` gives (cos, sin)
    from the argument named `positions`, if that is passed.
    """

    positions: str = "rope_emb"
    tables: rotary.TableReader = rotary.as_given

    def plan(self, layer: Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        *names, last = present(layer, ("qkv", "proj"), ("q_proj", "k_proj", "v_proj", "out_proj"))
        plan.replace(layer, forward=partial(self.forward, FusedView(layer, *names), FusedView(layer, last)))
        return "merged QKV, RoPE, attention"

    def forward(
        self, project: FusedView, output: FusedView, layer: Layer, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = named(layer, args, kwargs)
        if call.get("output_attentions"):
            return original(*args, **kwargs)
        if (x := call["hidden_states"]).ndim == 2:
            return output(
                self._attend(layer, call, project, x[None], AttentionMask(offsets=call["cu_seqlens"]))
            )[0]
        return output(self._attend(layer, call, project, x, self.sight(layer, call, x))), None

    def _attend(
        self, layer: Layer, call: Arguments, project: FusedView, x: Tensor, mask: AttentionMask
    ) -> Tensor:
        source = call.get(self.positions)
        tables = (
            None if source is None else FORWARD.once(self.tables, source, lambda: self.tables(layer, source))
        )
        q, k, v = split_heads(project(x), tables, layer.num_heads, layer.num_heads)
        dropout = self.dropout(layer) if layer.training else 0.0
        return attend(q, k, v, mask, getattr(layer, "scale", None), dropout, project.compute_dtype())

    def dropout(self, layer: Layer) -> float:
        return getattr(layer, "dropout", 0.0)

    def sight(self, layer: Layer, call: Arguments, x: Tensor) -> AttentionMask:
        return AttentionMask(call.get("attention_mask"))


class RelativeAttention:
    """For attention over [B, H, W, width] whose scores get a term for the key's row and one for its column.

    Those terms are products of q with one-hot rows and columns. Appended to q and k as further
    channels, they need no [tokens, tokens] bias.
    """

    def plan(self, layer: Layer, plan: Plan) -> str:
        plan.replace(layer, forward=self.forward)
        return "attention with relative positions"

    @staticmethod
    def forward(layer: Layer, original: Any, hidden_states: Tensor) -> Tensor:
        batch, height, width, _ = hidden_states.shape
        heads = layer.num_attention_heads
        q, k, v = split_heads(layer.qkv(hidden_states.flatten(1, 2)), None, heads, heads)
        size = q.shape[-1]
        if layer.use_rel_pos:
            rows = layer.get_rel_pos(height, height, layer.rel_pos_h) / layer.scale  # [H, H, D]
            columns = layer.get_rel_pos(width, width, layer.rel_pos_w) / layer.scale  # [W, W, D]
            grid = q.reshape([batch, height, width, heads, size])
            by_row = paddle.einsum("bhwnd,hkd->bhwnk", grid, rows)
            by_column = paddle.einsum("bhwnd,wkd->bhwnk", grid, columns)
            terms = [x.reshape([*q.shape[:3], -1]) for x in (by_row, by_column)]
            row_of, column_of = (
                paddle.eye(height).repeat_interleave(width, 0),
                paddle.eye(width).tile([height, 1]),
            )
            places = paddle.concat([row_of, column_of], axis=1).astype(q.dtype).to(q.place)
            places = places[None, :, None].expand([batch, -1, heads, -1])
            q = paddle.concat([q, *terms], axis=-1)
            k, v = (paddle.concat([x, places], axis=-1) for x in (k, v))  # v only has to be as wide as k
        out = attention(q, k, v, scale=layer.scale)[..., :size]
        return layer.proj(out.reshape([batch, height, width, -1]))


class Tower:
    """For the stack of a vision tower's layers."""

    wraps = True

    def plan(self, layer: Layer, plan: Plan) -> str:
        plan.replace(layer, forward=in_forward_scope)
        return "rotary tables once per pass"


class _Convolution:
    def plan(self, layer: Layer, plan: Plan) -> str:
        plan.replace(layer, forward=self.forward)
        return "fused linear over whole patches"

    @staticmethod
    def forward(layer: Layer, original: Any, x: Tensor) -> Tensor:
        width, *patch = layer.weight.shape
        if x.shape[1:] != patch:
            return original(x)
        weight = layer.weight.flatten(1).t().contiguous()
        y = linear(x.flatten(1), ((row_major(weight),), (layer.bias,)))
        return y.reshape([x.shape[0], width, *[1] * (len(patch) - 1)])


@dataclass(frozen=True)
class PatchEmbedding:
    """For a layer that gives its unpadded `convolution` one patch at a time, which makes that a linear."""

    convolution: str

    def plan(self, layer: Layer, plan: Plan) -> str:
        present(layer, (self.convolution,))
        plan.claimed[id(getattr(layer, self.convolution))] = _Convolution()
        return ""
