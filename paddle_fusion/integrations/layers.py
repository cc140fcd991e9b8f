"""Rules for norms, linears, activations and MLPs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from paddle import Tensor, nn

from paddle_fusion.integrations.discovery import qualified
from paddle_fusion.integrations.overrides import unhooked
from paddle_fusion.integrations.plan import Declined, Plan, Rule
from paddle_fusion.integrations.scope import FINAL_NORM
from paddle_fusion.nn.model_linears import FusedView, is_packed, why_not_plain
from paddle_fusion.ops.activation import bias_act
from paddle_fusion.ops.linear import Norm, Operands, linear, mlp
from paddle_fusion.ops.norm import layer_norm, rms_norm

_PADDLEX_ACTIVATIONS = "paddlex.inference.models.common.transformers.activations"
_ACTIVATIONS = {
    qualified(nn.Silu): "silu",
    qualified(nn.ReLU): "relu",
    f"{_PADDLEX_ACTIVATIONS}.GELUActivation": "gelu",
    f"{_PADDLEX_ACTIVATIONS}.NewGELUActivation": "gelu_tanh",
    f"{_PADDLEX_ACTIVATIONS}.FastGELUActivation": "gelu_tanh",
    f"{_PADDLEX_ACTIVATIONS}.QuickGELUActivation": "quick_gelu",
    f"{_PADDLEX_ACTIVATIONS}.SiLUActivation": "silu",
    "paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._projector.GELUActivation": "gelu",
}


def activation_of(layer: Any) -> str | None:
    """Our name for the activation that `layer` computes, if we have it."""
    if type(layer) is nn.GELU:
        return "gelu" if layer._approximate in (False, "none") else "gelu_tanh"
    return _ACTIVATIONS.get(qualified(type(layer)))


def present(layer: nn.Layer, *choices: tuple[str, ...]) -> tuple[str, ...]:
    """The first choice of sublayer names that `layer` has."""
    for names in choices:
        if all(layer._sub_layers.get(name) is not None for name in names):
            return names
    raise Declined(f"it has no {' or '.join(', '.join(names) for names in choices)}")


def rule_for_basic(layer: nn.Layer) -> Rule | None:
    """The rule for one of Paddle's own layers, or for an activation."""
    if isinstance(layer, nn.Linear):
        return Linear()
    if type(layer) is nn.LayerNorm:
        return LayerNorm()
    return Activation() if activation_of(layer) else None


class Linear:
    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        if reason := why_not_plain(layer):
            raise Declined(reason)
        if id(layer._parameters["weight"]) in plan.tied:
            plan.pack(layer, None)
            return "fused linear, on a shared weight that is not narrowed"
        kept = layer._packed["weight"].weight_dtype if is_packed(layer) else None
        plan.pack(layer, plan.weight_dtype)
        weight_dtype = plan.weight_dtype or kept
        return f"fused linear, {weight_dtype} weights" if weight_dtype else "fused linear"


class Activation:
    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        activation = str(activation_of(layer))
        plan.replace(layer, forward=partial(self.forward, activation))
        return activation

    @staticmethod
    def forward(activation: str, layer: nn.Layer, original: Any, x: Tensor) -> Tensor:
        return bias_act(x, None, activation)


class LayerNorm:
    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        if len(layer._normalized_shape) != 1:
            raise Declined("it normalises several axes")
        plan.replace(layer, forward=self.forward)
        return "layer_norm"

    @staticmethod
    def forward(layer: nn.Layer, original: Any, input: Tensor) -> Tensor:
        return layer_norm(input, layer.weight, layer.bias, layer._epsilon)


@dataclass(frozen=True)
class RMSNorm:
    """For x / sqrt(mean(x²) + eps) * weight. `eps` names the layer's attribute."""

    eps: str = "variance_epsilon"

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        if not hasattr(layer, self.eps) or layer._parameters.get("weight") is None:
            raise Declined(f"it has no {self.eps} or no weight")
        plan.replace(layer, forward=self)
        return "rms_norm"

    def __call__(self, layer: nn.Layer, original: Any, hidden_states: Tensor) -> Tensor:
        if FINAL_NORM.get() is layer and hidden_states.ndim == 3 and hidden_states.shape[1] > 1:
            hidden_states = hidden_states[:, -1:]
        weight = layer._parameters["weight"]  # `layer.weight` takes a slow path
        normed = rms_norm(hidden_states, weight, getattr(layer, self.eps))
        return normed if normed.dtype == weight.dtype else normed.astype(weight.dtype)


def join_norm(norm: nn.Layer | None, x: Tensor, operands: Operands | None) -> tuple[Tensor, Norm | None]:
    """x and its norm, for a linear of these operands to apply. If it cannot, norm(x) and None."""
    if norm is None:
        return x, None
    if operands is not None and type(rule := unhooked(norm)) is RMSNorm:
        weight = norm._parameters["weight"]
        if weight.dtype == x.dtype:
            return x, (weight, getattr(norm, rule.eps), None, False)
    return norm(x), None


@dataclass(frozen=True)
class FusedMLP:
    """The forward of one MLP, with its `activation` in `first`."""

    first: FusedView
    second: FusedView
    activation: str

    def __call__(self, layer: nn.Layer, original: Any, /, *x: Tensor, **named: Tensor) -> Tensor:
        return self.run(*x, *named.values())

    def run(self, x: Tensor, residual: Tensor | None = None, norm: nn.Layer | None = None) -> Tensor:
        first = self.first.operands()
        x, joined_norm = join_norm(norm, x, first)
        if first is None:
            return self.second(self.first(x), residual)
        if self.first.compute_dtype() and (second := self.second.operands()):
            return mlp(x, first, second, residual, self.activation, joined_norm)
        return self.second(linear(x, first, None, self.activation, joined_norm), residual)


@dataclass(frozen=True)
class MLP:
    """For second(activation(first(x))). The fields name sublayers."""

    first: str
    activation: str
    second: str

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        present(layer, (self.first, self.second))
        function = getattr(layer, self.activation, None)
        if (activation := activation_of(function)) is None:
            raise Declined(f"its activation, {type(function).__name__}, has no fused form")
        views = FusedView(layer, self.first, activation=activation), FusedView(layer, self.second)
        plan.replace(layer, forward=FusedMLP(*views, activation))
        plan.absorbed.add(id(function))
        return f"{activation} inside the first linear"


@dataclass(frozen=True)
class GatedMLP:
    """For down(silu(gate(x)) * up(x)). The fields name sublayers; `merged` gives [gate | up] in one.

    With `activation=None`, the layer has SiLU written into its forward.
    """

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    merged: str = "up_gate_proj"
    activation: str | None = "act_fn"

    def plan(self, layer: nn.Layer, plan: Plan) -> str:
        *first, _ = present(layer, (self.merged, self.down), (self.gate, self.up, self.down))
        function = getattr(layer, self.activation, None) if self.activation else None
        if self.activation and not getattr(layer, "fuse_swiglu", False) and activation_of(function) != "silu":
            raise Declined(f"its activation is {type(function).__name__}, not SiLU")
        views = FusedView(layer, *first, activation="swiglu"), FusedView(layer, self.down)
        plan.replace(layer, forward=FusedMLP(*views, "swiglu"))
        plan.absorbed.add(id(function))
        if len(first) == 1:
            plan.gated.add(id(getattr(layer, self.merged)))
        return "gate, up and SwiGLU in one call"
