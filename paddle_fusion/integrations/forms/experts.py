"""The fused implementation of a mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product

import paddle
from paddle import Tensor, nn

from paddle_fusion.core.precision import narrow, widen
from paddle_fusion.core.stock_layers import LayerList
from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.forms.form import Call, Declined, Form, Signature, setting
from paddle_fusion.integrations.forms.mlp import FusedMLP
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify.probes import Probe, Rows
from paddle_fusion.integrations.verify.twin import is_projection
from paddle_fusion.nn.model_linears import merged_operands, mixes_dtypes, why_unusual
from paddle_fusion.nn.packed import bias_of, operands_of, weight_of
from paddle_fusion.ops.decoder import Mixture
from paddle_fusion.ops.linear import GATED, Operands, epilogue, linear, normalised
from paddle_fusion.ops.moe import Expert, Routing, mix_experts, route

ROUTERS = ("gate", "router")
_SHARED = ("shared_experts", "shared_expert")
_SHARED_GATE = "shared_expert_gate"
_STACKS = ("gate_up_proj", "down_proj")  # [experts, in, out]
_TOP_K = ("top_k", "num_experts_per_tok", "k")


@dataclass(frozen=True)
class FusedExperts(Form):
    """A second result is the router's logits."""

    router: str
    shared_name: str | None
    top_k: int
    scoring: str
    renormalize: bool
    activation: str
    expert: FusedMLP | None  # each one's form; None if their weights are stacked
    shared: FusedMLP | None
    gates_shared: bool  # the shared expert counts by the sigmoid of a projection

    description = "routing, and tokens sorted by expert"

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.router, "experts", self.shared_name or "experts", *[_SHARED_GATE] * self.gates_shared

    def probes(self, layer: nn.Layer, signature: Signature) -> Iterable[Probe]:
        width = weight_of(layer._sub_layers[self.router]).shape[0]
        return [Rows(shape, width, (1, 0.3, 3)) for shape in ((2, 5), (7,))]

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        """Which experts run depends on the input's values. A hook would see other rows than it expects."""
        parts = layer._sub_layers
        mlps = [(self.expert, x) for x in parts["experts"]] if self.expert else []
        if layer.training and paddle.is_grad_enabled():
            # The library then runs each idle expert on zeros, and adds the result to the first token.
            biases = (bias_of(x._sub_layers[name]) for form, x in mlps for name in form.members)
            if any(x is not None for x in biases) or not self.routes_to_every_expert(layer):
                return False
        mlps += [(self.shared, parts[self.shared_name])] if self.shared else []
        projections = [x._sub_layers[name] for form, x in mlps for name in form.members]
        projections += [parts[_SHARED_GATE]] if self.gates_shared else []
        return (
            isinstance(call.x, Tensor)
            and self._router(layer) is not None
            and not any(why_unusual(x) or mixes_dtypes(x, call.x) for x in projections)
        )

    def run(self, layer: nn.Layer, call: Call) -> object:
        y, logits = self._mix(layer, call)
        return call.result(y, tensor=logits)

    def output(self, layer: nn.Layer, call: Call) -> Tensor:
        return self._mix(layer, call)[0]

    def mixture(self, layer: nn.Layer) -> Mixture:
        experts = [self._operands(layer, index) for index in range(self._count(layer))]
        if (router := self._router(layer)) is None or any(None in expert for expert in experts):
            raise Declined("its router or one of its experts is not a plain Linear")
        return Mixture(router, None, self._routing, experts, self.activation)

    def routes_to_every_expert(self, layer: nn.Layer) -> bool:
        return self._count(layer) == weight_of(layer._sub_layers[self.router]).shape[1]

    @property
    def _routing(self) -> Routing:
        return Routing(self.top_k, self.scoring, self.renormalize)

    def _mix(self, layer: nn.Layer, call: Call) -> tuple[Tensor, Tensor]:
        """The output, and the router's logits as [tokens, experts]."""
        x, residual = normalised(call.x, call.norm), call.residual
        router, experts = self._router(layer), layer._sub_layers["experts"]
        logits = linear(widen(x), router) if router else layer._sub_layers[self.router](x)
        returned = narrow(logits.flatten(0, -2), x)
        if (
            needs_gradient(logits) and "tensor" in call.convention.results
        ):  # for a hook on the caller's tensor
            logits = widen(returned).reshape(logits.shape)
        weights, chosen = route(logits, None, self._routing)
        if self.shared and self.gates_shared:
            share = nn.functional.sigmoid(widen(layer._sub_layers[_SHARED_GATE](x)))
            shared = self.shared.apply(layer._sub_layers[self.shared_name], x)
            residual = epilogue([narrow(share * widen(shared), x)], None, residual)
        elif self.shared:
            residual = self.shared.apply(layer._sub_layers[self.shared_name], x, residual)
        trained = self._count(layer) if layer.training and paddle.is_grad_enabled() else 0
        operands = {index: self._operands(layer, index) for index in {*chosen.numpy().flat, *range(trained)}}
        if self.expert is None or all(None not in expert for expert in operands.values()):
            y = mix_experts(x, weights, chosen, operands.__getitem__, self.activation, residual, trained)
            return y, returned
        # A probe's projections are stand-ins, so every expert that is used sees every token.
        shares = (
            (weights * (chosen == index).astype(weights.dtype)).sum(-1, keepdim=True) for index in operands
        )
        outputs = (self.expert.apply(experts[int(index)], x) for index in operands)
        y = sum(widen(output) * share for output, share in zip(outputs, shares, strict=True))
        return epilogue([narrow(y, x)], None, residual), returned

    def _count(self, layer: nn.Layer) -> int:
        experts = layer._sub_layers["experts"]
        return len(experts) if self.expert else weight_of(experts, _STACKS[0]).shape[0]

    def _router(self, layer: nn.Layer) -> Operands | None:
        router = layer._sub_layers[self.router]
        return merged_operands([router]) if is_projection(router) else operands_of(router, bias_name="")

    def _operands(self, layer: nn.Layer, index: int) -> Expert:
        experts, index = layer._sub_layers["experts"], int(index)
        if self.expert:
            first, second = self.expert.operands(experts[index])
        else:
            first, second = (operands_of(experts, name, bias_name="", index=index) for name in _STACKS)
        return first, second  # type: ignore[return-value]


def is_mixture(layer: nn.Layer) -> bool:
    parts = layer._sub_layers
    return parts.get("experts") is not None and any(parts.get(name) is not None for name in ROUTERS)


class AnyExperts:
    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        names = [name for name in (*ROUTERS, "experts", *_SHARED) if layer._sub_layers.get(name) is not None]
        router, experts, *shared = (layer._sub_layers[name] for name in names)
        stacked = experts._parameters.keys() == set(_STACKS)
        if getattr(weight_of(router), "ndim", 0) != 2 or not (stacked or isinstance(experts, LayerList)):
            raise Declined("its router and experts are not of a known kind")
        expert = None if stacked else _common_form(list(experts), plan)
        counts = [
            x for holder in (layer, router) for name in _TOP_K if type(x := setting(holder, name)) is int
        ]
        activations = [expert.activation] if expert else GATED
        form = partial(
            FusedExperts,
            router=names[0],
            shared_name=names[2] if shared else None,
            expert=expert,
            shared=_common_form(shared, plan) if shared else None,
            gates_shared=bool(shared) and _SHARED_GATE in layer._sub_layers,
        )
        choices = product(dict.fromkeys(counts), ("softmax", "sigmoid"), (True, False), activations)
        forms = [form(top_k=k, scoring=s, renormalize=r, activation=a) for k, s, r, a in choices]
        description = plan.fuse(layer, forms)
        if not stacked or is_hooked(experts) or any(plan.sharers(experts, name) for name in _STACKS):
            return description
        plan.pack(experts, _STACKS[0], gated=True)
        return description + plan.pack(experts, _STACKS[1])


def _common_form(mlps: list[nn.Layer], plan: Plan) -> FusedMLP:
    forms = set(map(plan.form_of, mlps))
    form = forms.pop() if len(forms) == 1 else None
    if not isinstance(form, FusedMLP) or form.activation not in GATED:
        raise Declined("its experts are not gated MLPs of one fused implementation")
    return form
