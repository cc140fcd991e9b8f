"""What `cpu` and `cuda` share: an operator's own `native` method as a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.backends import fallback
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import Constraint, Kernel, dtypes, require
from paddle_fusion.core.tensors import KERNEL_DTYPES, needs_gradient
from paddle_fusion.ops.native import run_custom_op, run_eagerly, run_with_gradient

_NOT_EMPTY = require(lambda call: not call.has_empty_tensor(), "a tensor is empty")


def needs_custom_op(call: Operator) -> bool:
    """The kernels' module takes eager, dense tensors on the CPU; Paddle's custom ops take the rest."""
    eager = paddle.in_dynamic_mode() and all(
        isinstance(x, Tensor) and x.is_dense() for _, x in call.tensors()
    )
    return not eager or call.device != "cpu"


@dataclass(frozen=True)
class _NativeKernel(Kernel):
    def function_for(self, call: Any) -> Callable[[Any], Any]:
        if call.has_empty_tensor():  # Paddle drops an empty optional input, and 3.0 an empty output
            return fallback.KERNELS[type(call)].run
        if needs_custom_op(call):
            return methodcaller("native", run_custom_op)
        trains = needs_gradient(*[x for _, x in call.tensors()])
        return methodcaller("native", run_with_gradient if trains else run_eagerly)


def native_kernel(operator: Any, *constraints: Constraint) -> Kernel:
    constraints = (*constraints, *operator.native_constraints, dtypes(*KERNEL_DTYPES))
    return _NativeKernel(
        operator.native, constraints if operator in fallback.KERNELS else (*constraints, _NOT_EMPTY)
    )
