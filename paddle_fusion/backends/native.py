"""Wraps an operator's `native` method as a backend kernel, for the `cpu` and `cuda` backends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from paddle import Tensor

from paddle_fusion.backends import fallback
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import NOT_EMPTY, Constraint, DirectCall, Kernel, dtypes
from paddle_fusion.core.tensors import KERNEL_DTYPES, needs_gradient
from paddle_fusion.ops.native import (
    Inputs,
    NativeOp,
    Options,
    Run,
    run_custom_op,
    run_eagerly,
    run_with_gradient,
)


def needs_custom_op(call: Operator) -> bool:
    """The kernels' module takes eager, dense tensors on the CPU; Paddle's custom ops take the rest."""
    return not call.is_eager() or call.device != "cpu"


@dataclass(frozen=True)
class _NativeKernel(Kernel):
    def bind(self, call: Any) -> tuple[Callable[[Any], Any], DirectCall | None]:
        if call.has_empty_tensor():  # Paddle drops an empty optional input, and 3.0 an empty output
            return fallback.KERNELS[type(call)].run, None
        run = _route(call)
        is_direct = call.native_is_direct and run is run_eagerly
        return methodcaller("native", run), _trace(call) if is_direct else None


def _route(call: Operator) -> Run:
    if needs_custom_op(call):
        return run_custom_op
    return run_with_gradient if needs_gradient(*[x for _, x in call.tensors()]) else run_eagerly


def _trace(call: Any) -> DirectCall | None:
    """Runs `native` with no kernel, to see which argument goes where and what is returned."""
    # Detached, so that a tensor in two roles is two objects.
    arguments = [x.detach() if isinstance(x, Tensor) else x for x in call.arguments(call)]
    position_of: dict[int, int | None] = {id(x): i for i, x in enumerate(arguments)} | {id(None): None}
    runs, outputs = [], (object(), object(), object())

    def record(op: NativeOp, inputs: Inputs, options: Options, wanted: int = 1) -> Any:
        runs.append((op.forward, inputs, options, wanted))
        return outputs

    result = type(call)(*arguments).native(record)
    (function, inputs, options, wanted), *more = runs
    returns_tuple = isinstance(result, tuple) and result == outputs[: len(result)]
    if more or not (returns_tuple or result is outputs[0]) or not all(id(x) in position_of for x in inputs):
        return None
    return DirectCall(function, tuple(position_of[id(x)] for x in inputs), options, wanted, returns_tuple)


def native_kernel(operator: Any, *constraints: Constraint) -> Kernel:
    constraints = (*constraints, *operator.native_constraints, dtypes(*KERNEL_DTYPES))
    return _NativeKernel(
        operator.native, constraints if operator in fallback.KERNELS else (*constraints, NOT_EMPTY)
    )
