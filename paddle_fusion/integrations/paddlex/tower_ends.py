"""PaddleOCR-VL's position-embedding resize and projector, without Paddle's slow transposed copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Walk
from paddle_fusion.models.paddleocr_vl.vision import resized_table
from paddle_fusion.models.siglip import in_squares


class PositionTable:
    def plan(self, layer: Layer, plan: Plan) -> str:
        _replace(layer, plan, "interpolate_pos_encoding", _interpolate)
        return "position embedding resized by two matmuls"


class Projector:
    def plan(self, layer: Layer, plan: Plan) -> str:
        _replace(layer, plan, "forward", _project)
        return "patches merged in one gather"


class _Guarded:
    """Runs `function` in place of a known method, while all that the method reads stays the same."""

    def __init__(self, name: str, function: Callable[..., object], guards: Guards | None = None) -> None:
        self.name, self.function, self.guards = name, function, guards

    def __reduce__(self) -> tuple[type, tuple[str, Callable[..., object]]]:
        return _Guarded, (self.name, self.function)

    def __call__(
        self, layer: Layer, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        if not paddle.in_dynamic_mode():  # the replacements need real sizes
            return original(*args, **kwargs)
        if self.guards is None:  # in a copy of the model
            with suppress(Declined):
                self.guards = _known(layer, self.name)
        if self.guards is None or not self.guards.hold():
            return original(*args, **kwargs)
        return self.function(layer, original, *args, **kwargs)


def _known(layer: Layer, name: str) -> Guards:
    guards = Guards(layer)
    Walk(guards, is_apart=lambda _: True).run(layer, name)  # the replacements call the same sublayers
    return guards


def _replace(layer: Layer, plan: Plan, name: str, function: Callable[..., object]) -> None:
    """There is no trial run: each method has one replacement, and its sublayers may be anyone's code."""
    plan.replace(layer, **{name: _Guarded(name, function, _known(layer, name))})


def _interpolate(
    layer: Layer,
    original: Callable[..., object],
    /,
    embeddings: Tensor,
    height: int | Tensor,
    width: int | Tensor,
    is_after_patchify: bool = False,
) -> Tensor:
    table = layer.position_embedding.weight
    is_served = is_after_patchify and table.dtype == paddle.float32 and table.place.is_cpu_place()
    # Resized to one cell, Paddle takes the first cell and `resized_table` the middle.
    if not is_served or min(int(height), int(width)) < 2:
        return original(embeddings, height, width, is_after_patchify)
    # A matmul keeps the table for backward, and Paddle's resize does not.
    return resized_table(table.clone() if needs_gradient(table) else table, int(height), int(width))


def _project(
    layer: Layer,
    original: Callable[..., object],
    /,
    image_features: Tensor | Sequence[Tensor],
    image_grid_thw: Sequence[Sequence[int]],
) -> object:
    if not isinstance(image_features, list | tuple):
        return original(image_features, image_grid_thw)
    squares = (
        in_squares(layer.pre_norm(x), int(grid[2]), *layer.merge_kernel_size)
        for x, grid in zip(image_features, image_grid_thw, strict=False)
    )
    return [layer.linear_2(layer.act(layer.linear_1(x))) for x in squares]
