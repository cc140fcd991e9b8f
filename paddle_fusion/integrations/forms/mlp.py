"""Fused implementations of MLPs and activations."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import permutations

from paddle import Tensor, nn

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.forms.form import Call, Declined, Expected, Form, Signature
from paddle_fusion.integrations.forms.linears import are_accounted_for, present, shape_of
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.probes import Probe
from paddle_fusion.integrations.verify.twin import is_projection
from paddle_fusion.nn.model_linears import merged_operands, project
from paddle_fusion.nn.packed import compute_dtype_of, weights_in
from paddle_fusion.ops.activation import ACTIVATIONS, bias_act
from paddle_fusion.ops.linear import GATED, Norm, Operands, mlp

_ACTIVATIONS = [name for name in ACTIVATIONS if name != "identity"]
_GATES = {"swiglu": "silu", "geglu": "gelu_tanh"}


def _spellings(activation: str, x: f.Formula) -> list[f.Formula]:
    gelu = f.applied("gelu", x)
    return {
        "silu": [f.applied("silu", x), x * f.applied("sigmoid", x)],
        "quick_gelu": [x * f.applied("sigmoid", x)],
        "gelu": [gelu, x + x * f.applied("erf", x)],
        "gelu_tanh": [gelu, x + x * f.applied("tanh", x + x * x * x)],
        "relu": [f.applied("relu", x)],
    }[activation]


@dataclass(frozen=True)
class FusedActivation(Form):
    description: str
    members = ()

    def width(self, layer: nn.Layer) -> int:
        return 64

    def formulas(self, call: Call) -> Iterable[Expected]:
        return map(Expected, _spellings(self.description, f.INPUT))

    def kind(self, layer: nn.Layer, call: Call) -> Hashable:
        return call.x.ndim

    def probes(self, layer: nn.Layer, signature: Signature) -> Iterable[Probe]:
        return [replace(probe, any_width=True) for probe in super().probes(layer, signature)]

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        """Paddle's ReLU keeps its output for backward, which leaves the caller free to write to its input."""
        return not (self.description == "relu" and needs_gradient(call.x))

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        return bias_act(call.x, None, self.description)


def activation_forms(layer: nn.Layer) -> list[Form]:
    name = type(layer).__name__.lower()
    resembles = any(word in name for word in ("gelu", "silu", "swish", "relu")) and not nn.Layer.parameters(
        layer
    )
    return [FusedActivation(activation) for activation in _ACTIVATIONS if resembles]


@dataclass(frozen=True)
class FusedMLP(Form):
    """last(activation([each of `first` applied to x])), which name the layer's projections."""

    first: tuple[str, ...]
    last: str
    activation: str

    @property
    def description(self) -> str:  # type: ignore[override]
        if self.activation in GATED:
            return f"gate, up and {'SwiGLU' if self.activation == 'swiglu' else 'GeGLU'} in one call"
        return f"{self.activation} inside the first linear"

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return *self.first, self.last

    def width(self, layer: nn.Layer) -> int:
        return shape_of(layer, self.first[0])[0]

    def formulas(self, call: Call) -> Iterable[Expected]:
        gate, up = (f.applied(name, f.INPUT) for name in (self.first[0], self.first[-1]))
        for hidden in _spellings(_GATES.get(self.activation, self.activation), gate):
            yield Expected(f.applied(self.last, hidden * up if self.activation in GATED else hidden))

    def linears(self, layer: nn.Layer) -> tuple[list[nn.Layer], list[nn.Layer]]:
        """Those before the activation, and the one after it."""
        return [layer._sub_layers[name] for name in self.first], [layer._sub_layers[self.last]]

    def operands(self, layer: nn.Layer, are_plain: bool = False) -> tuple[Operands | None, Operands | None]:
        first, second = self.linears(layer)
        return merged_operands(first, self.activation, are_plain), merged_operands(second, None, are_plain)

    def accepts(self, layer: nn.Layer, call: Call) -> bool:
        return are_accounted_for(layer, self.members, call)

    def run(self, layer: nn.Layer, call: Call) -> Tensor:
        return self.apply(layer, call.x, call.residual, call.norm, call.are_plain)

    output = run

    def apply(
        self,
        layer: nn.Layer,
        x: Tensor,
        residual: Tensor | None = None,
        norm: Norm | None = None,
        are_plain: bool = False,
    ) -> Tensor:
        first, second = self.linears(layer)
        if compute_dtype_of(first[0]):
            inner, outer = self.operands(layer, are_plain)
            if inner and outer:
                return mlp(x, inner, outer, residual, self.activation, norm)
        hidden = project(first, x, None, norm, self.activation, are_plain)
        return project(second, hidden, residual, are_plain=are_plain)


def mlp_forms(layer: nn.Layer, *orders: tuple[str, ...]) -> list[FusedMLP]:
    """For each order of the layer's two or three projections in which their shapes fit."""
    names = [name for name, x in layer._sub_layers.items() if x is not None and weights_in(x)]
    if not orders and len(names) in (2, 3) and all(is_projection(layer._sub_layers[name]) for name in names):
        orders = tuple(permutations(names))
    forms = []
    for order in orders:
        *first, (hidden, _) = (shape_of(layer, name) for name in order)
        if first.count(first[0]) == len(first) and len(first) * first[0][1] == 2 * hidden:
            forms += [FusedMLP(order[:-1], order[-1], activation) for activation in GATED]
        elif len(first) == 1 and first[0][1] == hidden:
            forms += [FusedMLP(order[:-1], order[-1], activation) for activation in _ACTIVATIONS]
    return forms


@dataclass(frozen=True)
class MLP:
    """For second(activation(first(x))). The fields name sublayers."""

    first: str
    activation: str
    second: str

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        _require_activation(layer, self.activation)
        return plan.fuse(layer, mlp_forms(layer, present(layer, (self.first, self.second))))


@dataclass(frozen=True)
class GatedMLP:
    """For down(activation(gate(x)) * up(x)). The fields name sublayers; `merged` gives [gate | up] in one."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    merged: str = "up_gate_proj"
    activation: str | None = None

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        order = present(layer, (self.merged, self.down), (self.gate, self.up, self.down))
        _require_activation(layer, self.activation)
        return plan.fuse(layer, mlp_forms(layer, order))


def _require_activation(layer: nn.Layer, name: str | None) -> None:
    """Tracing finds which one it is. It is not verified yet, so it must not run here."""
    if name is not None and not callable(getattr(layer, name, None)):
        raise Declined(f"it has no {name}")
