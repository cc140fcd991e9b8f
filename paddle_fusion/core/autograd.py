"""Custom autograd functions, like `torch.autograd.Function`, that support `retain_graph`.

A PyLayer would be the usual way, but Paddle frees its context in the first `backward()`, even with
`retain_graph`, and crashes in the second. Instead, the autograd graph holds only Paddle's own ops, on
one-element placeholder tensors on the CPU, and gradient hooks swap the placeholders' gradients for the real
ones:

    inputs -> views -> their sum -> held -> results -> views -> outputs

The hook on each result collects that result's incoming gradient. The hook on each input's view returns that
input's gradient, and the first of those hooks to fire calls `backward`. A tensor saved by the op that
produces `held` owns the `Function`, so the `Function` is freed or retained with Paddle's own saved tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import ClassVar

import numpy as np
import paddle
from paddle import Tensor, _C_ops
from paddle.base import core

from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.tensors import moved_to
from paddle_fusion.native import framework

Gradients = Sequence[Tensor | None]


@cache
def _bit(index: int) -> Tensor:
    return framework.from_numpy(np.array([2**index], "float32"))


class _Saved(core.eager.PyLayer):
    """Its `container` passes tensors through the user's `saved_tensors_hooks`, as recomputation needs."""


class Function:
    """One call of a differentiable function. `forward` may keep on it whatever `backward` needs."""

    # None if `backward` is made of differentiable ops; otherwise the error for a second-order gradient.
    no_second_order: ClassVar[str | None] = None

    forward: Callable[..., Sequence[Tensor]]  # the inputs -> the outputs
    # The outputs' gradients, None for an unused one -> the inputs', of which only the trained need one.
    backward: Callable[..., Gradients]

    has_backward = True  # false if no input needs a gradient

    def save(self, *tensors: Tensor | None) -> None:
        if not self.has_backward:  # a save that no graph owns cuts a non-reentrant `recompute` short
            return
        aliases = [None if x is None else self._alias(x) for x in tensors]
        self._versions = [None if x is None else (weakref.ref(x), x.inplace_version) for x in aliases]
        kept = [x for x in aliases if x is not None]
        if not all(x.is_contiguous() for x in kept) and _hooks_replace_tensors():
            # The hooks of a non-reentrant `recompute` drop a tensor's strides.
            kept = [x if x.is_contiguous() else x.clone() for x in kept]
        self._saved = _Saved()
        self._saved.container = tuple(kept)

    def _alias(self, x: Tensor) -> Tensor:
        """It keeps x's storage after `x.data = ...`, as Paddle's own saved tensors do."""
        if self.no_second_order or x.stop_gradient:
            return x.detach()
        with paddle.enable_grad():
            return _view(x)

    def saved(self) -> tuple[Tensor, ...]:
        stored = iter(self._saved.container)
        return tuple([version and _unchanged(next(stored), *version) for version in self._versions])


def _hooks_replace_tensors() -> bool:
    """Paddle cannot be asked for its saved-tensor hooks, so this saves a tensor and sees if it survives."""
    saved, probe = _Saved(), _view(_bit(0))
    saved.container, survivor = (probe,), weakref.ref(probe)
    del probe
    return survivor() is None


def _unchanged(x: Tensor, original: weakref.ref[Tensor], version: int) -> Tensor:
    """Paddle checks this for its own ops. Saved-tensor hooks give another object."""
    is_original = original() is x
    if is_original and x.inplace_version != version:
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} that backward needs has been modified by an inplace operation"
        )
    return x


@without_amp
def record(function: Function, *inputs: Tensor | None) -> Sequence[Tensor]:
    """`function.forward(*inputs)`, with `function.backward` as its gradient."""
    trained = {i: x for i, x in enumerate(inputs) if x is not None and not x.stop_gradient}
    if not (trained and framework.is_grad_enabled()):
        function.has_backward = False
        return function.forward(*inputs)
    with paddle.no_grad():
        results = function.forward(*inputs)

    node = _Node(results)
    views = [_replaced(_view(x), _bit(0), partial(node.hand_on, i)) for i, x in trained.items()]
    joined = reduce(_C_ops.add, views)
    owner = _Owner(function)
    held, is_owned = _C_ops.multiply(joined, framework.owning(owner)), weakref.ref(owner)
    del owner
    # Saved-tensor hooks drop the tensor that owns it. They have then packed the function's tensors too.
    node.function = weakref.ref(function) if is_owned() else lambda: function
    return [
        _view(_replaced(_C_ops.cast(held, result.dtype), result, partial(node.collect, i)))
        for i, result in enumerate(results)
    ]


def _view(x: Tensor) -> Tensor:
    """An op that copies nothing in either direction, whatever the strides."""
    return _C_ops.transpose(x, list(range(x.ndim)))


def _replaced(x: Tensor, data: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
    """`x` keeps its place in the graph but holds `data`. `hook` gives its gradient the old shape back."""
    data._share_underline_tensor_to(x)
    x._register_grad_hook(hook)
    return x


def _exchanged(gradient: Tensor, other: Tensor) -> Tensor:
    """For a hook to return `other`. Paddle wants the two to agree in dtype and device."""
    gradient.get_tensor()._share_data_with(other.get_tensor())
    return other


class _Owner:
    def __init__(self, function: Function) -> None:
        self.function = function


class _Node:
    """What the hooks of one call share."""

    function: Callable[[], Function | None]

    def __init__(self, results: Sequence[Tensor]) -> None:
        self._places = [] if framework.ONLY_CPU_EXISTS else [x.place for x in results]
        self._incoming: list[Tensor | None] = [None] * len(results)
        self._gradients: dict[int, Tensor] = {}
        self._running: Function | None = None

    def collect(self, index: int, gradient: Tensor) -> Tensor:
        self._running = self.function()  # `held` is about to let it go
        self._incoming[index] = _view(gradient)
        return _exchanged(gradient, _bit(index))

    def hand_on(self, index: int, link: Tensor) -> Tensor:
        if self._running is not None:
            self._run(self._running, link)
        return _exchanged(link, self._gradients.pop(index))

    @without_amp
    def _run(self, function: Function, link: Tensor) -> None:
        # `link` is the sum of the bits of this pass. One that raised may have left other gradients behind.
        bits = int(link.item()) if len(self._incoming) > 1 else 1
        incoming = [x if bits >> i & 1 else None for i, x in enumerate(self._incoming)]
        self._running, self._incoming = None, [None] * len(incoming)
        creates_graph = not link.is_leaf  # `link` then depends on every input
        is_recorded, moved = creates_graph and not function.no_second_order, incoming
        if self._places and not is_recorded:  # an op on another device may have taken a result
            moved = [
                x if x is None else moved_to(x, at) for x, at in zip(incoming, self._places, strict=True)
            ]
        with paddle.set_grad_enabled(is_recorded):
            found = function.backward(*moved)
        self._gradients = gradients = {i: x for i, x in enumerate(found) if x is not None}
        if creates_graph:
            # One that `paddle.grad` does not ask for would hold the graph that holds it.
            core.eager._add_backward_final_hook(gradients.clear)
            if function.no_second_order:
                refusal = _Refusal(list(gradients.values()), function.no_second_order)
                gradients.update(zip(list(gradients), record(refusal, link, *incoming), strict=True))


class _Refusal(Function):
    """Makes gradients depend on their sources. Otherwise Paddle would take them for constants."""

    def __init__(self, gradients: Sequence[Tensor], reason: str) -> None:
        self.gradients, self.reason = gradients, reason

    def forward(self, *_: Tensor) -> Sequence[Tensor]:
        return self.gradients

    def backward(self, *_: Tensor | None) -> Gradients:
        raise NotImplementedError(self.reason)


class _Move(Function):
    def __init__(self, source: core.Place, target: core.Place) -> None:
        self.source, self.target = source, target

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [moved_to(x, self.target) for x in inputs]

    def backward(self, *incoming: Tensor | None) -> Gradients:
        return [x if x is None else record(_Move(x.place, self.source), x)[0] for x in incoming]


def moved_with_gradient(x: Tensor, other: Tensor) -> Tensor:
    """`other` on `x`'s device. `Tensor.to` would cut its gradient off."""
    if framework.ONLY_CPU_EXISTS or not isinstance(x, Tensor) or other.place._equals(x.place):
        return other
    return record(_Move(other.place, x.place), other)[0]
