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
from paddle_fusion.integrations.mlp import FusedMLP
from paddle_fusion.integrations.norms import FusedNorm
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.probes import Probe


@dataclass(frozen=True)
class FusedBlock(Form):
    """x += attention(norm(x)); x += mlp(norm(x)). `weights` names the four parts, in that order."""

    weights: tuple[str, ...]
    norms: tuple[FusedNorm, FusedNorm]
    attention: FusedAttention
    mlp: FusedMLP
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
        trained = layer.training and paddle.is_grad_enabled()  # PaddleX predicts in training mode
        return plain and not trained and self.attention.accepts(attention, call)

    def run(self, layer: Layer, call: Call) -> Any:
        first_norm, attention, second_norm, mlp = (layer._sub_layers[name] for name in self.weights)
        call.norm, call.residual = self.norms[0].operands(first_norm), call.x
        call.x, pair = self.attention.output_and_pair(attention, call)
        call.norm, call.residual = self.norms[1].operands(second_norm), call.x
        return DecoderAttention.result(self.attention.rule, call, self.mlp.run(mlp, call), pair)


@dataclass(frozen=True)
class DecoderBlock:
    """For a pre-norm block of attention and an MLP. What it returns is read from the block itself."""

    returns_cache: bool = True
    in_tuple: bool = False

    def plan(self, layer: Layer, plan: Plan) -> str:
        parts = {name: x for name, x in layer._sub_layers.items() if x is not None and x.parameters()}
        for name, part in parts.items():
            if part not in plan.proofs:
                raise Declined(f"its {name} is not fused")
        proved: dict[str, Any] = {name: plan.proofs[part].probes for name, part in parts.items()}
        forms: list[Form] = []
        for names in permutations(parts) if len(parts) == 4 else ():
            first, attention, second, mlp = (proved[name][0][1] for name in names)
            if [type(x) for x in (first, attention, second, mlp)] == [
                FusedNorm,
                FusedAttention,
                FusedNorm,
                FusedMLP,
            ]:
                probes, attentions = zip(*proved[names[1]], strict=True)
                forms += [
                    FusedBlock(names, (first, second), x, mlp, list(probes))
                    for x in dict.fromkeys(attentions)
                ]
        if not forms:
            raise Declined(
                f"its parts are {', '.join(parts)}; the fused form has two norms, attention and an MLP"
            )
        return plan.fuse(layer, forms)
