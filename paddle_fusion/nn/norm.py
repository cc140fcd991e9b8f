"""RMSNorm as a layer."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.ops.norm import add_rms_norm, rms_norm


class RMSNorm(paddle.nn.Layer):
    """x / sqrt(mean(x²) + eps) * weight. Given a `residual`, it returns `add_rms_norm`'s pair."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        checks.integer("hidden_size", hidden_size, 1)
        checks.number("eps", eps, 0)
        super().__init__()
        self.eps = eps
        self.weight = self.create_parameter(
            [hidden_size], default_initializer=paddle.nn.initializer.Constant(1.0)
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return rms_norm(x, self.weight, self.eps)
        return add_rms_norm(x, residual, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"
