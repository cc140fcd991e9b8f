"""The three ways to call our kernels: eagerly, eagerly with autograd, or through a Paddle custom op.

Dispatch picks one for each call signature, and passes it to the operator's `native(run)`. Each is `run(op,
inputs, options, wanted=1)`, and returns at least the first `wanted` of the op's outputs. `inputs` are the
op's tensors and `options` its other arguments, in the order and exact types of its struct in custom_ops/api.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core.autograd import Function, Gradients, record
from paddle_fusion.core.kernel import Constraint, require
from paddle_fusion.core.tensors import size_of
from paddle_fusion.ops.compute import Compute

Inputs = tuple[Any, ...]
Options = tuple[Any, ...]
Run = Callable[..., Sequence[Tensor]]

NO_SECOND_ORDER = (
    "paddle_fusion's kernels have no second-order gradient; run the forward pass under "
    'paddle_fusion.use_backend("paddle")'
)


def _without_compute(inputs: Inputs, options: Options) -> Sequence[Any]:
    """The custom ops compute in float32."""
    return *inputs, *(option for option in options if not isinstance(option, Compute))


@dataclass(frozen=True)
class NativeOp:
    """`forward` and `backward` are functions of the kernels' module.

    `saves(inputs, outputs)` lists the tensors that `backward` takes, which gives the first inputs' gradients.
    `exported(inputs, options)` gives the custom op's arguments, where those are not the same.
    """

    forward: Callable[..., list[Tensor]]
    backward: Callable[..., list[Tensor | None]] | None = None
    saves: Callable[[Inputs, Sequence[Tensor]], Inputs] = lambda inputs, outputs: inputs
    exported: Callable[[Inputs, Options], Sequence[Any]] = _without_compute


def run_eagerly(op: NativeOp, inputs: Inputs, options: Options, wanted: int = 1) -> Sequence[Tensor]:
    return op.forward(inputs, options, (), wanted)


def run_with_gradient(op: NativeOp, inputs: Inputs, options: Options, wanted: int = 1) -> Sequence[Tensor]:
    return record(_Recorded(op, options), *inputs)


def run_custom_op(op: NativeOp, inputs: Inputs, options: Options, wanted: int = 1) -> Sequence[Tensor]:
    """Through Paddle, which also records the gradient: for static graphs and CUDA."""
    name = f"paddle_fusion_{op.forward.__name__}"
    outputs = paddle._C_ops._run_custom_op(name, *op.exported(inputs, options))
    if not paddle.is_grad_enabled():  # which a static graph's custom op does not heed
        for output in outputs:
            if output is not None:
                output.stop_gradient = True
    return outputs


def eager_if(needs_it: Callable[[Any], bool]) -> Constraint:
    """For the calls that the kernels' module takes and no custom op does."""
    return require(lambda call: call.is_eager() or not needs_it(call), "only eager calls have this kernel")


EAGER_ONLY = eager_if(lambda call: True)


def needs_constants(x: Tensor) -> bool:
    """A static graph cannot differentiate an op that lacks an optional input, so there it gets a constant."""
    return not isinstance(x, Tensor) and paddle.is_grad_enabled()


def or_constant(
    parameter: Tensor | None, absent: float, x: Tensor, width: int | None = None
) -> Tensor | None:
    if parameter is not None or not needs_constants(x):
        return parameter
    return paddle.full([size_of(x, -1) if width is None else width], absent, "float32")


def with_copied_bias(inputs: Inputs, outputs: Sequence[Tensor] = ()) -> Inputs:
    """Backward needs only the bias's shape and dtype, so the caller may write to it, as with Paddle's ops."""
    *others, bias = inputs
    return *others, None if bias is None else bias.clone()


def is_writable(x: Tensor) -> bool:
    """Whether a kernel can write into `x` where it lies."""
    return isinstance(x, Tensor) and x.is_contiguous()


class _Recorded(Function):
    no_second_order = NO_SECOND_ORDER

    def __init__(self, op: NativeOp, options: Options) -> None:
        self.op, self.options = op, options

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = self.op.forward(inputs, self.options)
        self.save(*self.op.saves(inputs, outputs))
        return outputs

    def backward(self, *incoming: Tensor | None) -> Gradients:
        assert self.op.backward is not None
        return self.op.backward(self.saved(), self.options, incoming)
