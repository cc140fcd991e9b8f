"""PaddleOCR-VL's position-embedding resize and projector, without Paddle's slow transposed copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import needs_gradient, to_device_of
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.overrides import shallow_copy
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Walk
from paddle_fusion.integrations.verify.probes import noise
from paddle_fusion.integrations.verify.twin import Twin
from paddle_fusion.models.paddleocr_vl.vision import resized_table
from paddle_fusion.models.siglip import in_squares


class PositionTable:
    def plan(self, layer: Layer, plan: Plan) -> str:
        def arguments(like: Tensor) -> list[tuple[object, ...]]:
            return [(like, *size, True) for size in ((2, 44), (30, 4))]  # fewer and more than the table has

        _replace(
            layer, plan, "interpolate_pos_encoding", _interpolate, layer.position_embedding.weight, arguments
        )
        return "position embedding resized by two matmuls"


class Projector:
    def plan(self, layer: Layer, plan: Plan) -> str:
        def arguments(like: Tensor) -> list[tuple[object, ...]]:
            features = [to_device_of(like, noise(count, count, len(like))) for count in (24, 8)]
            return [(features, to_device_of(like, np.array([[1, 4, 6], [2, 2, 2]])))]

        _replace(layer, plan, "forward", _project, layer.pre_norm.weight, arguments)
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


def _replace(
    layer: Layer,
    plan: Plan,
    name: str,
    function: Callable[..., object],
    like: Tensor,
    arguments: Callable[[Tensor], list[tuple[object, ...]]],
) -> None:
    guards, used = _known(layer, name), shallow_copy(layer)
    used._sub_layers.pop("packing_position_embedding", None)  # 150 MB, which neither method reads
    with Twin(used) as twin:
        original = partial(getattr(type(layer), name), twin.layer)
        for given in arguments(like.astype("float32")):
            results = original(*given), function(twin.layer, original, *given)
            expected, found = (paddle.concat(paddle.utils.flatten(x)).numpy() for x in results)
            if (
                found.shape != expected.shape
                or np.abs(found - expected).max() > 3e-5 * np.abs(expected).max()
            ):
                raise Declined(f"its {name} differs from the fused implementation")
    plan.replace(layer, **{name: _Guarded(name, function, guards)})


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
    if not (is_after_patchify and table.dtype == paddle.float32 and table.place.is_cpu_place()):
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
