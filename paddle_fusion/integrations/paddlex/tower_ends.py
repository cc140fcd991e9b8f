"""The two ends of PaddleOCR-VL's tower, where Paddle's copies of transposed tensors take most of the time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.form import Declined
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.probes import noise
from paddle_fusion.integrations.twin import Twin


class PositionTable:
    def plan(self, layer: Layer, plan: Plan) -> str:
        def arguments(like: Tensor) -> list[tuple[Any, ...]]:
            return [(like, *size, True) for size in ((2, 44), (30, 4))]  # fewer and more than the table has

        _prove(layer, "interpolate_pos_encoding", _interpolate, layer.position_embedding.weight, arguments)
        plan.replace(layer, interpolate_pos_encoding=_interpolate)
        return "position table resized by two products"


class Projector:
    def plan(self, layer: Layer, plan: Plan) -> str:
        def arguments(like: Tensor) -> list[tuple[Any, ...]]:
            features = [to_device_of(like, noise(count, count, len(like))) for count in (24, 8)]
            return [(features, to_device_of(like, np.array([[1, 4, 6], [2, 2, 2]])))]

        _prove(layer, "forward", _project, layer.pre_norm.weight, arguments)
        plan.replace(layer, forward=_project)
        return "squares of patches gathered in one pass"


def _prove(
    layer: Layer, name: str, function: Any, like: Tensor, arguments: Callable[[Tensor], list[tuple[Any, ...]]]
) -> None:
    with Twin(layer, seeded=True) as twin:
        original = partial(getattr(type(layer), name), twin.layer)
        for given in arguments(like.astype("float32")):
            try:
                results = original(*given), function(twin.layer, original, *given)
                expected, found = (paddle.concat(paddle.utils.flatten(x)).numpy() for x in results)
            except Exception as error:
                raise Declined(f"its {name} refuses a probe: {error!r:.120}") from error
            if (
                found.shape != expected.shape
                or np.abs(found - expected).max() > 3e-5 * np.abs(expected).max()
            ):
                raise Declined(f"its {name} differs from the fused form")


def _interpolate(
    layer: Layer,
    original: Any,
    /,
    embeddings: Tensor,
    height: Any,
    width: Any,
    is_after_patchify: bool = False,
) -> Tensor:
    """Bilinear, from a square table to [1, height * width, channels]."""
    table = layer.position_embedding.weight
    if not (is_after_patchify and table.dtype == paddle.float32 and table.place.is_cpu_place()):
        return original(embeddings, height, width, is_after_patchify)
    side = int(len(table) ** 0.5)
    by_row, by_column = (to_device_of(table, _blend(int(size), side)) for size in (height, width))
    rows = (by_row @ table.reshape([side, -1])).reshape([len(by_row), side, -1])
    return (by_column @ rows).reshape([1, -1, table.shape[1]])


def _blend(size: int, side: int) -> np.ndarray:
    """[size, side]: how much of each old cell a new one takes, with their centres aligned."""
    centres = np.clip((np.arange(size) + 0.5) * side / size - 0.5, 0, side - 1)
    return np.maximum(1 - np.abs(centres[:, None] - np.arange(side)), 0).astype("float32")


def _project(layer: Layer, original: Any, /, image_features: Any, image_grid_thw: Any) -> Any:
    if not isinstance(image_features, list | tuple):
        return original(image_features, image_grid_thw)
    (down, across), projected = layer.merge_kernel_size, []
    for x, grid in zip(image_features, image_grid_thw, strict=False):
        frames, height, width = map(int, grid)
        squares = np.arange(len(x)).reshape(frames * height // down, down, width // across, across)
        x = take(layer.pre_norm(x), to_device_of(x, squares.swapaxes(1, 2).ravel()))
        projected.append(
            layer.linear_2(layer.act(layer.linear_1(x.reshape([-1, down * across * x.shape[1]]))))
        )
    return projected
