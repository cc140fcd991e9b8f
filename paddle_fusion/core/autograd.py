"""Applies a PyLayer so that `paddle.grad` may ask for the gradients of only some of its inputs.

Paddle wants None for an input whose gradient was not asked for, but does not tell `backward` which those
are. Of a list of inputs it checks only the first. So the inputs go in one list, behind an anchor: a tensor
that depends on them all, and so is wanted whenever any of them is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from paddle_fusion.native import framework


def anchor_of(trained: Sequence[Tensor]) -> Tensor:
    """It stands for the tensors in a graph, without keeping their memory."""
    return _Anchor.apply(*trained)


def record(layer: type[PyLayer], *args: object, anchor: Tensor | None = None) -> Any:
    """As `layer.apply(*args)`."""
    trained = [x for x in args if isinstance(x, Tensor) and not x.stop_gradient]
    if len(trained) < 2:
        return layer.apply(*args)
    return _Listed.apply(layer, lambda: args, [anchor_of(trained) if anchor is None else anchor, *trained])


class _Anchor(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, *trained: Tensor) -> Tensor:
        ctx.count = len(trained)
        ctx.set_materialize_grads(False)
        return framework.empty([1], paddle.float32, framework.CPU)

    @staticmethod
    def backward(ctx: PyLayerContext, _: Tensor | None) -> tuple[None, ...]:
        return (None,) * ctx.count


class _Listed(PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, layer: type[PyLayer], args: Callable[[], Sequence[object]], _: object
    ) -> Any:
        ctx.layer, ctx.listed = layer, [not x.stop_gradient for x in args() if isinstance(x, Tensor)]
        return layer.forward(ctx, *args())

    @staticmethod
    def backward(ctx: PyLayerContext, *incoming: Tensor | None) -> tuple[list[Tensor | None]]:
        gradients = zip(ctx.layer.backward(ctx, *incoming), ctx.listed, strict=True)
        return ([None, *(gradient for gradient, is_listed in gradients if is_listed)],)
