"""The `paddle` backend: each operator's pure-Paddle fallback, which runs on any device."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

import paddle
from paddle import Tensor

from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.autograd import moved_with_gradient
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import Backend, Kernel
from paddle_fusion.native.framework import ONLY_CPU_EXISTS
from paddle_fusion.ops import ALL

_Result = TypeVar("_Result")


def _staying_on_the_cpu(fallback: Callable[[Operator], _Result]) -> Callable[[Operator], _Result]:
    """Paddle creates scalars on the default device, and a CPU tensor that meets one follows it there."""

    @wraps(fallback)
    def run(call: Operator) -> _Result:
        result, x = fallback(call), call.arguments(call)[0]
        if not (isinstance(x, Tensor) and x.place.is_cpu_place()):
            return result
        return paddle.utils.map_structure(
            lambda y: moved_with_gradient(x, y) if isinstance(y, Tensor) else y, result
        )

    return fallback if ONLY_CPU_EXISTS else run


KERNELS = {
    operator: Kernel(without_amp(_staying_on_the_cpu(operator.fallback)))
    for operator in ALL
    if hasattr(operator, "fallback")
}
BACKEND = Backend("paddle", None, KERNELS)
