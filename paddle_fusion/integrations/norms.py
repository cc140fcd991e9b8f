"""The forms of norms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations.form import Call, Declined, Form
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.ops.linear import Norm, normalised

_USUAL_EPS = (1e-6, 1e-5)  # for a forward that has it written in


@dataclass(frozen=True)
class FusedNorm(Form):
    weight: str
    eps: float
    centred: bool
    offset: float = 0.0

    @property
    def description(self) -> str:  # type: ignore[override]
        return "layer_norm" if self.centred else "rms_norm"

    @property
    def weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.weight, "bias"

    def width(self, layer: Layer) -> int:
        return layer._parameters[self.weight].shape[0]

    def operands(self, layer: Layer) -> Norm:
        parameters = layer._parameters  # past Layer.__getattr__, which is slow
        bias = parameters.get("bias") if self.centred else None
        return Norm(parameters[self.weight], self.eps, bias, self.centred, self.offset)

    def run(self, layer: Layer, call: Call) -> Tensor:
        norm = self.operands(layer)
        y = normalised(call.x, norm)
        return y if self.centred or y.dtype == norm[0].dtype else y.astype(norm[0].dtype)


def norm_forms(layer: Layer, eps: Any = None) -> list[Form]:
    """None unless the layer has one vector of weights, and at most a bias besides."""
    weights = [name for name, x in layer._parameters.items() if x is not None and name != "bias"]
    if len(weights) != 1 or layer._parameters[weights[0]].ndim != 1 or layer._sub_layers:
        return []
    settings = [eps, *vars(layer).values(), *vars(type(layer)).values(), *_USUAL_EPS]
    settings += getattr(vars(layer).get("config"), "__dict__", {}).values()
    values = dict.fromkeys(x for x in settings if isinstance(x, float) and 0 <= x < 0.5)
    kinds = (False, 0.0), (True, 0.0), (False, 1.0)  # RMSNorm, LayerNorm, and Gemma's RMSNorm by 1 + weight
    return [FusedNorm(weights[0], value, *kind) for value in values for kind in kinds]


@dataclass(frozen=True)
class RMSNorm:
    """For x / sqrt(mean(x²) + eps) * weight. `eps` names the layer's attribute."""

    eps: str = "variance_epsilon"

    def plan(self, layer: Layer, plan: Plan) -> str:
        if not hasattr(layer, self.eps):
            raise Declined(f"it has no {self.eps}")
        return plan.fuse(layer, norm_forms(layer, float(getattr(layer, self.eps))))
