"""Cuts an image into the square tiles that the vision tower reads."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from PIL import Image

from paddle_fusion.core import checks
from paddle_fusion.core.config import Config
from paddle_fusion.models.pixels import Normaliser, image_settings

_DEFAULTS = {
    "size": {"longest_edge": 1456},
    "do_image_splitting": True,
    "max_image_size": {"longest_edge": 364},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_FILTERS = (1, 0, 2, 3, 4, 5)  # Pillow's numbers, Lanczos first
_LARGEST_EDGE = 4096  # whatever the checkpoint asks for

Size = tuple[int, int]  # width, height


class Tiler:
    """The model was trained on these sizes and this chain of resizes, down to how each side is rounded."""

    def __init__(self, folder: Path, side: int) -> None:
        config = image_settings(folder, _DEFAULTS, {"resample": _FILTERS})
        if (stated := _longest_edge(config, "max_image_size")) != side:
            raise ValueError(f"max_image_size is {stated}; expected {side}, the vision tower's image_size")
        self.side, self.splits = side, bool(config["do_image_splitting"])
        self._edge = _longest_edge(config, "size") if config["do_resize"] else None
        self._filter = Image.Resampling(config["resample"])
        self.pixels = Normaliser(config)

    def grid(self, size: Size, split: bool) -> Size:
        """The columns and rows of tiles that come before the whole image's own. (0, 0) if there are none."""
        if not split:
            return 0, 0
        width, height = self._scaled(size)
        along = math.ceil(max(width, height) / self.side)
        across = math.ceil(max(_short_side((width, height), along * self.side), 1) / self.side)
        if along == 1:
            return 0, 0
        return (along, across) if width >= height else (across, along)

    def tiles(self, image: Image.Image, grid: Size) -> list[np.ndarray]:
        """uint8 [side, side, 3] each: the grid's, row by row, and then the whole image."""
        (columns, rows), side, tiles = grid, self.side, []
        image = self._resized(image, self._scaled(image.size))
        if columns:
            image = self._resized(image, (columns * side, rows * side))
            corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
            tiles = [np.asarray(image.crop((x, y, x + side, y + side))) for x, y in corners]
        return [*tiles, np.asarray(self._resized(image, (side, side)))]

    def on_nearest_grid(self, image: Image.Image) -> Image.Image:
        """`grid` rounds up: US Letter, at 3.1 tiles across, would take 4."""
        columns, rows = (max(1, round(length / self.side)) for length in self._scaled(image.size))
        return self._resized(image, (columns * self.side, rows * self.side)) if self.splits else image

    def _scaled(self, size: Size) -> Size:
        if self._edge is None:
            return size
        short = _short_side(size, self._edge)
        size = _oriented(size, self._edge, short + short % 2)
        if max(size) > _LARGEST_EDGE:
            return _oriented(size, _LARGEST_EDGE, _short_side(size, _LARGEST_EDGE))
        return size

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self._filter)


def _short_side(size: Size, long: int) -> int:
    ratio = size[0] / size[1]
    return int(long / ratio if ratio >= 1 else long * ratio)


def _oriented(like: Size, long: int, short: int) -> Size:
    return (long, max(short, 1)) if like[0] >= like[1] else (max(short, 1), long)


def _longest_edge(config: Config, key: str) -> int:
    if not (isinstance(config[key], dict) and "longest_edge" in config[key]):
        raise ValueError(f"preprocessor_config.{key} is {config[key]!r}; expected a longest_edge")
    checks.integer(f"preprocessor_config.{key}.longest_edge", config[key]["longest_edge"], 1)
    return config[key]["longest_edge"]
