"""Applies a PyLayer so that `paddle.grad` may ask for the gradients of only some of its inputs.

Paddle wants None for an input whose gradient was not asked for, but does not tell `backward` which those
are. Of a list of inputs it checks only the first. So the inputs go in one list, behind an anchor: a tensor
that depends on them all, and so is wanted whenever any of them is.

Paddle also drops a PyLayer's context in `backward()`, even with `retain_graph`, and crashes on reaching that
node again. A hook, which runs before the node, raises an error instead.
"""

from __future__ import annotations

import weakref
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
    """As `layer.apply(*args)`, for a layer whose `backward` gives a tuple."""
    trained = [x for x in args if isinstance(x, Tensor) and not x.stop_gradient]
    if not (trained and paddle.is_grad_enabled()):
        return layer.apply(*args)
    if len(trained) > 1:
        trained.insert(0, anchor_of(trained) if anchor is None else anchor)
    token = _Token()
    outputs = _Listed.apply(layer, token, lambda: args, trained)
    (outputs if isinstance(outputs, Tensor) else outputs[0])._register_grad_hook(token.guard())
    return outputs


class _Token:
    """Lives as long as the context that holds it."""

    def guard(self) -> Callable[[Tensor | None], None]:
        alive = weakref.ref(self)

        def hook(_: Tensor | None) -> None:
            if alive() is None:
                raise RuntimeError(
                    "backward() has already passed through this paddle_fusion operator, and Paddle cannot "
                    "retain its graph; add the losses up and call backward() once, or use "
                    "paddle.grad(..., retain_graph=True) for all but the last pass"
                )

        return hook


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
        ctx: PyLayerContext,
        layer: type[PyLayer],
        token: _Token,
        args: Callable[[], Sequence[object]],
        _: object,
    ) -> Any:
        ctx.token = token
        ctx.layer, ctx.listed = layer, [not x.stop_gradient for x in args() if isinstance(x, Tensor)]
        return layer.forward(ctx, *args())

    @staticmethod
    def backward(ctx: PyLayerContext, *incoming: Tensor | None) -> tuple[list[Tensor | None]]:
        gradients = zip(ctx.layer.backward(ctx, *incoming), ctx.listed, strict=True)
        wanted = [gradient for gradient, is_listed in gradients if is_listed]
        return ([None, *wanted] if len(wanted) > 1 else wanted,)
