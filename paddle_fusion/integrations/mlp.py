"""The forms of MLPs and activations."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations

from paddle import Tensor, nn

from paddle_fusion.integrations.form import Call, Form
from paddle_fusion.integrations.linears import present, shape_of
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.twin import is_projection
from paddle_fusion.nn.model_linears import FusedView
from paddle_fusion.ops.activation import ACTIVATIONS, bias_act
from paddle_fusion.ops.linear import GATED, Norm, mlp

_ACTIVATIONS = [name for name in ACTIVATIONS if name != "identity"]


@dataclass(frozen=True)
class FusedActivation(Form):
    description: str
    weights = ()

    def width(self, layer: nn.Layer) -> int:
        return 64

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        return bias_act(call.x, None, self.description)


def activation_forms(layer: nn.Layer) -> list[Form]:
    name = type(layer).__name__.lower()
    resembles = any(word in name for word in ("gelu", "silu", "swish", "relu")) and not layer.parameters()
    return [FusedActivation(activation) for activation in _ACTIVATIONS if resembles]


@dataclass(frozen=True)
class FusedMLP(Form):
    """weights[-1](activation([each of the other weights applied to x]))"""

    weights: tuple[str, ...]
    activation: str

    @property
    def description(self) -> str:  # type: ignore[override]
        if self.activation in GATED:
            return f"gate, up and {'SwiGLU' if self.activation == 'swiglu' else 'GeGLU'} in one call"
        return f"{self.activation} inside the first linear"

    def width(self, layer: nn.Layer) -> int:
        return shape_of(layer, self.weights[0])[0]

    def views(self, layer: nn.Layer) -> tuple[FusedView, FusedView]:
        *first, last = self.weights
        return FusedView(layer, *first, activation=self.activation), FusedView(layer, last)

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        return self.apply(layer, call.x, call.residual, call.norm)

    output = run

    def apply(
        self, layer: nn.Layer, x: Tensor, residual: Tensor | None = None, norm: Norm | None = None
    ) -> Tensor:
        first, second = self.views(layer)
        if first.compute_dtype() and (inner := first.operands()) and (outer := second.operands()):
            return mlp(x, inner, outer, residual, self.activation, norm)
        return second(first(x, norm=norm), residual)


def mlp_forms(layer: nn.Layer, *orders: tuple[str, ...]) -> list[Form]:
    """For each order of the layer's two or three projections in which their shapes fit."""
    names = [name for name, x in layer._sub_layers.items() if x is not None and x.parameters()]
    if not orders and len(names) in (2, 3) and all(is_projection(layer._sub_layers[name]) for name in names):
        orders = tuple(permutations(names))
    forms: list[Form] = []
    for order in orders:
        *first, (hidden, _) = (shape_of(layer, name) for name in order)
        if first.count(first[0]) == len(first) and len(first) * first[0][1] == 2 * hidden:
            forms += [FusedMLP(order, activation) for activation in GATED]
        elif len(first) == 1 and first[0][1] == hidden:
            forms += [FusedMLP(order, activation) for activation in _ACTIVATIONS]
    return forms


@dataclass(frozen=True)
class MLP:
    """For second(activation(first(x))). The fields name sublayers."""

    first: str
    activation: str
    second: str

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        return plan.fuse(layer, mlp_forms(layer, present(layer, (self.first, self.second))))


@dataclass(frozen=True)
class GatedMLP:
    """For down(silu(gate(x)) * up(x)). The fields name sublayers; `merged` gives [gate | up] in one."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    merged: str = "up_gate_proj"
    activation: str | None = "act_fn"

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        order = present(layer, (self.merged, self.down), (self.gate, self.up, self.down))
        return plan.fuse(layer, mlp_forms(layer, order))
