"""Fused implementations of normalisation layers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.forms.form import Call, Declined, Expected, Form, Signature, setting
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.probes import Probe, Rows
from paddle_fusion.nn.packed import bias_of, weight_of
from paddle_fusion.ops.linear import Norm, normalised

_USUAL_EPS = (1e-6, 1e-5)  # for a forward that has it written in


@dataclass(frozen=True)
class FusedNorm(Form):
    weight: str
    eps: float
    centred: bool
    offset: float = 0.0
    has_bias: bool = False  # the layer holds one, which a centred norm adds

    @property
    def description(self) -> str:  # type: ignore[override]
        return "layer_norm" if self.centred else "rms_norm"

    @property
    def members(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.weight, "bias"

    def width(self, layer: Layer) -> int:
        return layer._parameters[self.weight].shape[0]

    def formulas(self, call: Call) -> Iterable[Expected]:
        weight = f.Formula.named(self.weight)
        y = f.normalised(f.centred(f.INPUT) if self.centred else f.INPUT) * (
            weight + f.CONSTANT if self.offset else weight
        )
        return [Expected(y + f.Formula.named("bias") if self.centred and self.has_bias else y)]

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        """Whatever eps is, it counts in one of these rows."""
        sizes = tuple(10.0**-power for power in range(-1, 19))  # the last squares are near float32's least
        shapes = (2, len(sizes)), (len(sizes),), (2, 3, 5), ()
        return [Rows(shape, self.width(layer), sizes) for shape in shapes]

    def accepts(self, layer: Layer, call: Call) -> bool:
        return weight_of(layer, self.weight).ndim == 1

    def operands(self, layer: Layer) -> Norm:
        bias = bias_of(layer) if self.centred else None
        return Norm(weight_of(layer, self.weight), self.eps, bias, self.centred, self.offset)

    def run(self, layer: Layer, call: Call) -> Tensor:
        x, norm = call.x, self.operands(layer)
        # The libraries keep a float32 copy for backward, so a caller may write to a 16-bit input.
        if call.is_known and x.dtype != paddle.float32 and needs_gradient(x, norm.weight):
            x = x.clone()
        y = normalised(x, norm)
        return (
            y if self.centred or self.offset or y.dtype == norm.weight.dtype else y.astype(norm.weight.dtype)
        )


def norm_forms(layer: Layer, eps: object = None) -> list[Form]:
    """None unless the layer has one vector of weights, and at most a bias besides."""
    weights = [name for name, x in layer._parameters.items() if x is not None and name != "bias"]
    if len(weights) != 1 or layer._parameters[weights[0]].ndim != 1 or layer._sub_layers:
        return []
    settings = [eps, *vars(layer).values(), *vars(type(layer)).values(), *_USUAL_EPS]
    config = vars(layer).get("config")
    settings += (
        config.values()
        if isinstance(config, dict)
        else [setting(config, x) for x in dir(config) if "eps" in x]
    )
    values = dict.fromkeys(float(x) for x in settings if isinstance(x, float | np.floating) and 0 <= x < 0.5)
    kinds = (False, 0.0), (True, 0.0), (False, 1.0)  # RMSNorm, LayerNorm, and Gemma's RMSNorm by 1 + weight
    has_bias = bias_of(layer) is not None
    return [FusedNorm(weights[0], value, *kind, has_bias) for value in values for kind in kinds]


@dataclass(frozen=True)
class RMSNorm:
    """For x / sqrt(mean(x²) + eps) * weight. `eps` names the layer's attribute."""

    eps: str = "variance_epsilon"

    def plan(self, layer: Layer, plan: Plan) -> str:
        if not hasattr(layer, self.eps):
            raise Declined(f"it has no {self.eps}")
        eps = getattr(layer, self.eps)
        return plan.fuse(layer, norm_forms(layer, float(eps) if isinstance(eps, Real) else None))
