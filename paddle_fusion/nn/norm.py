"""The `RMSNorm` layer, and the logic for fusing a norm layer into the linear layer that follows it."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.call_graph import has_stock_forward
from paddle_fusion.core.stock_layers import LayerNorm
from paddle_fusion.nn.packed import bias_of
from paddle_fusion.ops.linear import Norm
from paddle_fusion.ops.norm import add_rms_norm, rms_norm


class RMSNorm(paddle.nn.Layer):
    """x / sqrt(mean(x²) + eps) * (weight + weight_offset), where that sum starts at 1.

    Given a `residual`, it returns `add_rms_norm`'s pair.
    """

    def __init__(self, hidden_size: int, eps: float = 1e-6, *, weight_offset: float = 0.0) -> None:
        checks.integer("hidden_size", hidden_size, 1)
        checks.number("eps", eps, 0)
        checks.number("weight_offset", weight_offset)
        super().__init__()
        self.eps, self.weight_offset = eps, weight_offset
        self.weight = self.create_parameter(
            [hidden_size], default_initializer=paddle.nn.initializer.Constant(1.0 - weight_offset)
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return rms_norm(x, self.weight, self.eps, weight_offset=self.weight_offset)
        return add_rms_norm(x, residual, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}" + f", weight_offset={self.weight_offset}" * bool(
            self.weight_offset
        )


def join_norm(x: Tensor, norm: paddle.nn.Layer | Norm | None) -> tuple[Tensor, Norm | None]:
    """A linear's input and the norm to apply in its own call. A layer that cannot join it is called here."""
    if not isinstance(norm, paddle.nn.Layer):
        return x, norm
    joined = _operands_of(norm, x)
    return (norm(x), None) if joined is None else (x, joined)


def _operands_of(norm: paddle.nn.Layer, x: Tensor) -> Norm | None:
    kind = type(norm)
    if (kind is not RMSNorm and kind is not LayerNorm) or not isinstance(x, Tensor) or is_customised(norm):
        return None
    parameters = norm._parameters  # past Layer.__getattr__, which is slow
    if kind is RMSNorm:
        return Norm(parameters["weight"], norm.eps, None, False, norm.weight_offset)
    if len(norm._normalized_shape) != 1 or parameters.get("weight") is None or not has_stock_forward(kind):
        return None
    return Norm(parameters["weight"], norm._epsilon, bias_of(norm), True)


def is_customised(layer: paddle.nn.Layer) -> bool:
    """Whether calling `layer` may do more than its class's forward."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks) or "forward" in layer.__dict__
