"""The form of a pre-norm block, in a decoder or a vision tower."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.attention import DecoderAttention, FusedAttention
from paddle_fusion.integrations.form import Call, Declined, Form, Signature
from paddle_fusion.integrations.mixture import FusedMixture
from paddle_fusion.integrations.mlp import FusedMLP
from paddle_fusion.integrations.norms import FusedNorm
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.probes import Probe
from paddle_fusion.nn.packed import weights_in
from paddle_fusion.ops.linear import Norm, epilogue, normalised


@dataclass(frozen=True)
class FusedBlock(Form):
    """x += attention(norm(x)); x += mlp(norm(x)). `weights` names the four parts, in that order.

    Two more norms, if there are, act on each branch before it is added.
    """

    weights: tuple[str, ...]
    norms: tuple[FusedNorm, ...]
    attention: FusedAttention
    mlp: FusedMLP | FusedMixture
    attention_probes: list[Probe] = field(compare=False)

    description = "norms and residual adds inside the linears"
    made_of_parts = True
    has_gradient = False  # the block's own forward, which may recompute, calls the fused parts

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.attention.arguments

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        """Small inputs, which the residual does not let hide the branches."""
        return [replace(probe, sizes=(0.3, 1, 0.01)) for probe in self.attention_probes]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        return self.attention.kind(layer._sub_layers[self.weights[1]], call)

    def accepts(self, layer: Layer, call: Call) -> bool:
        first_norm, attention = (layer._sub_layers[name] for name in self.weights[:2])
        plain = self.norms[0].operands(first_norm)[0].dtype == call.x.dtype and not needs_gradient(call.x)
        plain = plain and self.mlp.accepts(layer._sub_layers[self.weights[3]], call)
        trained = layer.training and paddle.is_grad_enabled()  # PaddleX predicts in training mode
        return plain and not trained and self.attention.accepts(attention, call)

    def run(self, layer: Layer, call: Call) -> Any:
        attention, mlp = (layer._sub_layers[name] for name in self.weights[1:4:2])
        first, second, *after = self.norm_operands(layer)
        x = call.x
        call.norm, call.residual = first, None if after else x
        y, pair = self.attention.output_and_pair(attention, call)
        x = call.x = epilogue([normalised(y, after[0])], None, x) if after else y
        call.norm, call.residual = second, None if after else x
        y = self.mlp.output(mlp, call)
        y = epilogue([normalised(y, after[1])], None, x) if after else y
        return DecoderAttention.result(self.attention.rule, call, y, pair)

    def norm_operands(self, layer: Layer) -> list[Norm]:
        names = *self.weights[:3:2], *self.weights[4:]
        return [norm.operands(layer._sub_layers[name]) for norm, name in zip(self.norms, names, strict=True)]


@dataclass(frozen=True)
class DecoderBlock:
    """For a pre-norm block of attention and an MLP."""

    def plan(self, layer: Layer, plan: Plan) -> str:
        parts = {name: x for name, x in layer._sub_layers.items() if x is not None and weights_in(x)}
        for name, part in parts.items():
            if part not in plan.proofs:
                raise Declined(f"its {name} is not fused")
        proved = {name: plan.proofs[part].form for name, part in parts.items()}
        norms, attentions, mlps = (
            [name for name, form in proved.items() if isinstance(form, kind)]
            for kind in (FusedNorm, FusedAttention, FusedMLP | FusedMixture)
        )
        if len(norms) not in (2, 4) or (len(attentions), len(mlps), len(parts)) != (1, 1, len(norms) + 2):
            raise Declined(
                f"its parts are {', '.join(parts)}; the fused form has two or four norms, attention "
                "and an MLP"
            )
        probes, ways = zip(*plan.proofs[parts[attentions[0]]].probes, strict=True)
        forms: list[Form] = [
            FusedBlock(
                (order[0], *attentions, order[1], *mlps, *order[2:]),
                tuple(proved[name] for name in order),
                attention,
                proved[mlps[0]],
                list(probes),
            )
            for order in permutations(norms)
            for attention in dict.fromkeys(ways)
        ]
        return plan.fuse(layer, forms)
