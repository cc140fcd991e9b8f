"""Optional imports of Paddle and this package. Both are None when this folder is imported on its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__ == "paddle_fusion.testing.framework":
    import paddle
    import paddle.nn.functional as F
    from paddle import Tensor

    import paddle_fusion as pf
    from paddle_fusion.core.tensors import dtype_name
else:
    paddle = F = Tensor = pf = dtype_name = None

__all__ = ["F", "Tensor", "as_parameter", "dtype_name", "paddle", "pf"]


def as_parameter(x: Tensor) -> Tensor:
    """`x` as a Parameter, on the same memory."""
    parameter_type = paddle.base.framework.EagerParamBase
    return (
        x if isinstance(x, parameter_type) else parameter_type.from_tensor(x, trainable=not x.stop_gradient)
    )
