"""Fused implementations for PaddleFormers' Qwen3-Next: gated delta net, gated norm and gated attention.

They replace known code only (see `verify.known`). A call with a cache runs the layer's original forward.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.portable import flatten
from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.tensors import needs_gradient, to_device_of
from paddle_fusion.integrations.forms.attention import FusedAttention, gives_weights, weights_unused
from paddle_fusion.integrations.forms.attention_rules import DecoderAttention, with_head_norms
from paddle_fusion.integrations.forms.form import Call, Declined, Form, Signature
from paddle_fusion.integrations.forms.linears import are_accounted_for, present, shape_of
from paddle_fusion.integrations.forms.masks import ROW_INDICES, attend, attend_with_weights
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Known, Walk
from paddle_fusion.integrations.verify.probes import Probe, Rows, TableFormat, Tokens, noise
from paddle_fusion.nn.packed import bias_of, compute_dtype_of
from paddle_fusion.ops.convolution import causal_conv1d
from paddle_fusion.ops.delta_rule import gated_delta_rule
from paddle_fusion.ops.norm import gated_rms_norm


@dataclass(frozen=True, kw_only=True)
class _RowsAnd(Rows):
    """With one more argument, whose shape is that of the input's first `axes` axes."""

    name: str
    axes: int

    def arguments(self, form: Form, like: Tensor, layer_idx: int = 0) -> dict[str, Tensor]:
        shape = (*self.shape, self.width)[: self.axes]
        return super().arguments(form, like) | {self.name: to_device_of(like, noise(2, *shape))}


@dataclass(frozen=True)
class FusedGatedNorm(Form):
    description = "gated_rms_norm"
    members = ("weight",)
    arguments = ("gate",)

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        width = layer.weight.shape[0]
        return [_RowsAnd((2, 3, 5)[:axes], width, name="gate", axes=axes + 1) for axes in (1, 2, 3)]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        return super().kind(layer, call), getattr(call["gate"], "shape", None) == call.x.shape

    def accepts(self, layer: Layer, call: Call) -> bool:
        return call["gate"].is_floating_point() and layer.weight.shape == call.x.shape[-1:]

    def run(self, layer: Layer, call: Call) -> Tensor:
        # The library keeps float32 copies for backward, so a caller may write to a 16-bit input.
        is_kept = needs_gradient(call.x, call["gate"], layer.weight)
        x, gate = (y.clone() if is_kept and y.dtype != paddle.float32 else y for y in (call.x, call["gate"]))
        return gated_rms_norm(x, gate, layer.weight, layer.variance_epsilon)


@dataclass(frozen=True)
class FusedDeltaNet(Form):
    description = "causal_conv1d, gated_delta_rule"
    members = ("in_proj_qkvz", "in_proj_ba", "out_proj", "conv1d", "dt_bias", "A_log", "norm")
    arguments = ("attention_mask", "cache_position")

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        width = shape_of(layer, "in_proj_qkvz")[0]
        return [Rows((2, 9), width, (1, 3)), _RowsAnd((2, 9), width, (1, 3), name="attention_mask", axes=2)]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        mask = call["attention_mask"]
        return super().kind(layer, call), None if mask is None else mask.shape == call.x.shape[:2]

    def accepts(self, layer: Layer, call: Call) -> bool:
        return (
            min(call.x.shape) > 0  # the layer's own code branches on these, so a static graph must know them
            and layer.conv1d.weight.shape == [layer.conv_dim, 1, layer.conv_kernel_size]
            and layer.A_log.shape == layer.dt_bias.shape == [layer.num_v_heads]
            and are_accounted_for(layer, self.members[:3], call)
        )

    def run(self, layer: Layer, call: Call) -> Tensor:
        x, mask = call.x, call["attention_mask"]
        if mask is not None and min(mask.shape) > 1:  # as in the library, which leaves a single row's padding
            x = narrow(widen(x) * widen(mask, x).unsqueeze(2), x)
        key_heads, heads, key_dim, value_dim = (
            layer.num_k_heads,
            layer.num_v_heads,
            layer.head_k_dim,
            layer.head_v_dim,
        )
        # Each key head has a run of [q | k | v | z], and one of [b | a], with the value heads that share it.
        values = heads // key_heads * value_dim
        runs = layer.in_proj_qkvz(x).reshape([0, 0, key_heads, -1])
        *qkv, z = paddle.split(runs, [key_dim, key_dim, values, values], 3)
        b, a = (flatten(y, 2) for y in widen(layer.in_proj_ba(x)).reshape([0, 0, key_heads, -1]).split(2, 3))
        mixed = paddle.concat([flatten(y, 2) for y in qkv], 2)
        mixed = causal_conv1d(mixed, flatten(layer.conv1d.weight, 1), bias_of(layer.conv1d))[0]
        q, k, v = paddle.split(mixed, [key_heads * key_dim] * 2 + [heads * value_dim], 2)
        q, k = (y.reshape([0, 0, key_heads, key_dim]) for y in (q, k))
        g = -paddle.exp(widen(layer.A_log, a)) * F.softplus(a + widen(layer.dt_bias, a))
        v = v.reshape([0, 0, heads, value_dim])
        out, _ = gated_delta_rule(q, k, v, g, F.sigmoid(b), normalize_qk=True)
        out = layer.norm(out.reshape([-1, value_dim]), z.reshape([-1, value_dim]))
        return layer.out_proj(out.reshape([*x.shape[:2], heads * value_dim]))


@dataclass(frozen=True)
class FusedGatedAttention(Form):
    """`attention`, times the sigmoid of a gate that follows each query head in the projection."""

    attention: FusedAttention

    description = "q/k norm, RoPE, gated attention"
    keywords = (ROW_INDICES, "output_router_logits")

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.attention.members

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return *self.attention.arguments, *self.keywords

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        width, size = shape_of(layer, "qkv_proj")[0], self.attention.head_dim
        return [
            Tokens(
                (2, 9),
                width,
                (1, 3),
                takes_past=False,
                tables=TableFormat("pair", 3, turned),
                mask=mask,
                packed=False,
            )
            for turned in (size, size // 4 * 2)
            for mask in ("dense", None, *"124")
        ]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        """The tables may turn any even number of a head's first channels."""
        tables, size = call["position_embeddings"], self.attention.head_dim
        rest = Call(call, position_embeddings=None, use_cache=False)
        rest.x = call.x
        return self.attention.kind(layer, rest), isinstance(tables, tuple | list) and tuple(
            x.shape[:-1] in ([1, call.x.shape[1]], call.x.shape[:2])
            and x.shape[-1] in range(2, size + 1, 2)
            and x.dtype == call.x.dtype
            for x in tables
        )

    def accepts(self, layer: Layer, call: Call) -> bool:
        return call.get("past_key_value") is None and self.attention.accepts(layer, call)

    def run(self, layer: Layer, call: Call) -> object:
        form, size = self.attention, self.attention.head_dim
        runs = layer.qkv_proj(call.x).reshape([0, 0, form.kv_heads, -1])
        gated, k, v = paddle.split(runs, [form.heads // form.kv_heads * 2 * size, size, size], 3)
        q, gate = gated.reshape([0, 0, form.heads, 2 * size]).split(2, 3)
        call.causal, parts = form.causal, [flatten(x, 2) for x in (q, k, v)]
        q, k, v = form.split_heads(layer, parts, *call["position_embeddings"])
        with_weights, weights = gives_weights(layer, call), None
        visible = form.rule.sight(layer, call, parts[0], k.shape[1], not with_weights)
        if with_weights:
            out, weights = attend_with_weights(q, k, v, visible, form.scale)
        else:
            out = attend(q, k, v, visible, scale=form.scale, compute_dtype=compute_dtype_of(layer.qkv_proj))
        out = narrow(widen(out) * F.sigmoid(widen(flatten(gate, 2))), out)
        return call.result(layer.o_proj(out), tensor=weights)


@dataclass(frozen=True)
class GatedAttention:
    rule: DecoderAttention

    def plan(self, layer: Layer, plan: Plan) -> str:
        inputs, _ = present(layer, ("qkv_proj", "o_proj"))
        like = self.rule.forms(layer)  # which take the gates for keys and values
        heads, size = like[0].heads, like[0].head_dim
        kv_heads = shape_of(layer, inputs)[1] // size // 2 - heads
        forms = [replace(x, kv_heads=kv_heads) for x in like if x.groups == 1 and not x.packed]
        return plan.fuse(layer, [FusedGatedAttention(x) for x in with_head_norms(layer, plan, forms)])


class Block:
    """A block runs its own forward, which drops its attention's weights. So they need not be computed."""

    def plan(self, block: Layer, plan: Plan) -> str:
        if block._sub_layers.get("self_attn") is not None:
            known = Known(_walk_block)
            known.of(block)
            plan.replace(block, forward=partial(_without_weights, known))
        return ""


def _walk_block(block: Layer, guards: Guards) -> None:
    Walk(guards, lambda _: True).run(block, "forward")


def _without_weights(
    known: Known[None], block: Layer, original: Callable[..., Tensor], /, *args: object, **kwargs: object
) -> Tensor:
    context: AbstractContextManager[None] = nullcontext()
    with suppress(Declined):
        known.of(block)
        if (attention := block._sub_layers.get("self_attn")) is not None and not is_hooked(attention):
            context = weights_unused(attention)
    with context:
        return original(*args, **kwargs)
