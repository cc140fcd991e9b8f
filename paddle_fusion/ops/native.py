"""The three ways in which an operator's `native(run)` reaches our kernels. Dispatch picks one per signature.

Each is `run(op, inputs, options, wanted=1)` -> the op's outputs, at least the first `wanted`. `inputs` are
its tensors and `options` the rest, in the order of its struct in custom_ops/api and in their exact types.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core.autograd import anchor_of, record
from paddle_fusion.core.kernel import Constraint, require
from paddle_fusion.core.tensors import size_of
from paddle_fusion.ops.compute import Compute

Inputs = tuple[Any, ...]
Options = tuple[Any, ...]
Run = Callable[..., Sequence[Tensor]]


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
    trained = [x for x in inputs if x is not None and not x.stop_gradient]
    link = anchor_of(trained)  # it also stands for the inputs in the graph of a gradient
    return record(_Recorded, op, options, lambda: link, *inputs, anchor=link)


def run_custom_op(op: NativeOp, inputs: Inputs, options: Options, wanted: int = 1) -> Sequence[Tensor]:
    """Through Paddle, which also records the gradient: for static graphs and CUDA."""
    return paddle._C_ops._run_custom_op(f"paddle_fusion_{op.forward.__name__}", *op.exported(inputs, options))


def eager_if(needs_it: Callable[[Any], bool]) -> Constraint:
    """For the calls that the kernels' module takes and no custom op does."""
    return require(lambda call: call.is_eager() or not needs_it(call), "only eager calls have this kernel")


EAGER_ONLY = eager_if(lambda call: True)


def or_constant(
    parameter: Tensor | None, absent: float, x: Tensor, width: int | None = None
) -> Tensor | None:
    """A static graph cannot differentiate an op that lacks an optional input, so there it gets a constant."""
    if parameter is not None or isinstance(x, Tensor) or not paddle.is_grad_enabled():
        return parameter
    return paddle.full([size_of(x, -1) if width is None else width], absent, "float32")


def is_writable(x: Tensor) -> bool:
    """Whether a kernel can write into `x` where it lies."""
    return isinstance(x, Tensor) and x.is_contiguous()


# A PyLayer takes every tensor among its arguments for an input, so any other comes inside a function.


class _Recorded(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, op: NativeOp, options: Options, link: Callable[[], Tensor], *inputs: Any) -> Any:
        outputs = op.forward(inputs, options)
        # An output that its own node held would never be freed, so the node holds detached tensors.
        saved = [x if x is None else x.detach() for x in op.saves(inputs, outputs)]
        ctx.op, ctx.options, ctx.link = op, options, link()
        ctx.trains = [None if x is None else not x.stop_gradient for x in inputs]
        ctx.versions = [None if x is None else (id(x), x.inplace_version) for x in saved]
        ctx.save_for_backward(*[x for x in saved if x is not None])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        stored = iter(ctx.saved_tensor())
        saved = tuple(
            [None if version is None else _unchanged(next(stored), *version) for version in ctx.versions]
        )
        gradients = ctx.op.backward(saved, ctx.options, incoming)
        wanted = [gradients[i] for i, trains in enumerate(ctx.trains) if trains]
        if paddle.is_grad_enabled():  # `create_graph`
            sources = [x for x in incoming if x is not None]
            wanted = _NoSecondGradient.apply(lambda: tuple(wanted), ctx.link, *sources)
        found = iter(wanted)
        return tuple([next(found) if trains else None for trains in ctx.trains if trains is not None])


def _unchanged(x: Tensor, identity: int, version: int) -> Tensor:
    """Paddle checks this for its own ops, but not for a PyLayer. Saved-tensor hooks give another object."""
    if id(x) == identity and x.inplace_version != version:
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} that backward needs has been modified by an inplace operation"
        )
    return x


class _NoSecondGradient(paddle.autograd.PyLayer):
    """Makes `results()` depend on `sources`. Otherwise Paddle would take a gradient for a constant."""

    @staticmethod
    def forward(ctx: Any, results: Callable[[], Any], *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return results()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> None:
        raise NotImplementedError(
            "paddle_fusion's kernels have no second-order gradient; run the forward pass under "
            'paddle_fusion.use_backend("paddle")'
        )
