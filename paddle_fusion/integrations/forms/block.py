"""The fused implementation of a pre-norm transformer block, in a decoder or a vision tower."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import NamedTuple

import paddle
from paddle.nn import Layer

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.forms.attention import FusedAttention, returned_cache, weights_unused
from paddle_fusion.integrations.forms.experts import FusedExperts
from paddle_fusion.integrations.forms.form import Call, Declined, Expected, Form, Signature
from paddle_fusion.integrations.forms.linears import shape_of
from paddle_fusion.integrations.forms.mlp import FusedMLP
from paddle_fusion.integrations.forms.norms import FusedNorm
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.probes import Probe
from paddle_fusion.nn.packed import weights_in
from paddle_fusion.ops.linear import Norm, epilogue, normalised


class NamedNorm(NamedTuple):
    name: str
    form: FusedNorm

    def operands(self, block: Layer) -> Norm:
        return self.form.operands(block._sub_layers[self.name])


@dataclass(frozen=True)
class FusedBlock(Form):
    """x += attention(norm(x)); x += mlp(norm(x)). The `out` norms act on a branch before it is added."""

    attention_name: str
    attention: FusedAttention
    mlp_name: str
    mlp: FusedMLP | FusedExperts
    attention_probes: list[Probe] = field(compare=False)
    attention_norm: NamedNorm
    mlp_norm: NamedNorm
    attention_out_norm: NamedNorm | None = None
    mlp_out_norm: NamedNorm | None = None

    description = "norms and residual adds inside the linears"

    @property
    def norms(self) -> dict[str, NamedNorm]:
        """By their names in `LayerWeights`."""
        names = "attention_norm", "mlp_norm", "attention_out_norm", "mlp_out_norm"
        return {name: norm for name in names if (norm := getattr(self, name))}

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.attention_name, self.mlp_name, *(norm.name for norm in self.norms.values())

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.attention.arguments

    @property
    def positions(self) -> str:
        return self.attention.positions

    def formulas(self, call: Call) -> Iterable[Expected]:
        x = f.INPUT
        for norm, name, out_norm in (
            (self.attention_norm, self.attention_name, self.attention_out_norm),
            (self.mlp_norm, self.mlp_name, self.mlp_out_norm),
        ):
            branch = f.applied(name, f.applied(norm.name, x))
            x += f.applied(out_norm.name, branch) if out_norm else branch
        return [Expected(x, (f.PAST,))]

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        """Small inputs, which the residual does not let hide the branches."""
        return [replace(probe, sizes=(0.3, 1, 0.01)) for probe in self.attention_probes]

    def kind(self, layer: Layer, call: Call) -> Hashable:
        return self.attention.kind(layer._sub_layers[self.attention_name], call)

    def accepts(self, layer: Layer, call: Call) -> bool:
        """With a gradient, the block's own forward, which may recompute, calls the fused parts."""
        trained = paddle.is_grad_enabled() and (layer.training or needs_gradient(*Layer.parameters(layer)))
        return (
            not (trained or needs_gradient(call.x))
            and self.attention_norm.operands(layer).weight.dtype == call.x.dtype
            and self.mlp.accepts(layer._sub_layers[self.mlp_name], call)
            and self.attention.accepts(layer._sub_layers[self.attention_name], call)
        )

    def stepping_aside(self, layer: Layer, call: Call) -> AbstractContextManager[object]:
        if call.convention.uses_weights:
            return nullcontext()
        return weights_unused(layer._sub_layers[self.attention_name])

    def run(self, layer: Layer, call: Call) -> object:
        x, after = call.x, self.attention_out_norm
        call.norm, call.residual = self.attention_norm.operands(layer), None if after else x
        y, pair, _ = self.attention.compute(layer._sub_layers[self.attention_name], call)
        x = call.x = epilogue([normalised(y, after.operands(layer))], None, x) if after else y

        after = self.mlp_out_norm
        call.norm, call.residual = self.mlp_norm.operands(layer), None if after else x
        y = self.mlp.output(layer._sub_layers[self.mlp_name], call)
        y = epilogue([normalised(y, after.operands(layer))], None, x) if after else y
        return call.result(y, returned_cache(call, pair))


@dataclass(frozen=True)
class DecoderBlock:
    """For a pre-norm block of attention and an MLP."""

    def plan(self, layer: Layer, plan: Plan) -> str:
        parts = {
            name: plan.form_of(x) for name, x in layer._sub_layers.items() if x is not None and weights_in(x)
        }
        for name, form in parts.items():
            if form is None:
                raise Declined(f"its {name} is not fused")
        norms = [NamedNorm(name, x) for name, x in parts.items() if isinstance(x, FusedNorm)]
        attentions = [name for name, x in parts.items() if isinstance(x, FusedAttention)]
        mlps = [(name, x) for name, x in parts.items() if isinstance(x, FusedMLP | FusedExperts)]
        if len(norms) not in (2, 4) or (len(attentions), len(mlps), len(parts)) != (1, 1, len(norms) + 2):
            raise Declined(
                f"its parts are {', '.join(parts)}; the fused implementation has two or four norms, "
                "attention and an MLP"
            )
        for name, form in parts.items():
            if not _keeps_its_width(layer._sub_layers[name], form):
                raise Declined(f"the output of its {name} broadcasts into the residual")
        probes, ways = zip(*plan.proofs[layer._sub_layers[attentions[0]]].probes, strict=True)
        forms = [
            FusedBlock(attentions[0], attention, *mlps[0], list(probes), *order)
            for order in permutations(norms)
            for attention in dict.fromkeys(ways)
        ]
        return plan.fuse(layer, forms)


def _keeps_its_width(part: Layer, form: Form | None) -> bool:
    if isinstance(form, FusedAttention):
        return shape_of(part, form.inputs[0])[0] == shape_of(part, form.output)[1]
    return not isinstance(form, FusedMLP) or shape_of(part, form.first[0])[0] == shape_of(part, form.last)[1]
