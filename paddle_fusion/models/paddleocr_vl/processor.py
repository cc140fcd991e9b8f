"""Resizes an image to a whole grid of merged patches, and computes each image token's position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from paddle_fusion.core import checks
from paddle_fusion.models.pixels import Normaliser, image_settings

MOST_PIXELS = 2**22  # that a request may ask for: 21,000 patches
_MOST_RATIO = 200
_FILTERS = (3, 0, 1, 2, 4, 5)  # Pillow's numbers, bicubic first
_DEFAULTS = {  # CLIP's moments
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class Processor:
    """A square is `merge` x `merge` patches, and becomes one token."""

    def __init__(self, folder: Path, patch: int, merge: int) -> None:
        fixed = {"do_resize": True, "patch_size": patch, "merge_size": merge, "temporal_patch_size": 1}
        config = image_settings(
            folder, _DEFAULTS, {"resample": _FILTERS} | {k: (v,) for k, v in fixed.items()}
        )
        size = config.get("size") or {}  # where Transformers 5 saves the limits
        self._least = config.get("min_pixels") or size.get("min_pixels") or size.get("shortest_edge", 384**2)
        self._most = config.get("max_pixels") or size.get("max_pixels") or size.get("longest_edge", 1536**2)
        self._square, self._filter = patch * merge, Image.Resampling(config["resample"])
        self.pixels = Normaliser(config)

    def tile(self, image: Image.Image, min_pixels: int | None, max_pixels: int | None) -> np.ndarray:
        """The whole image, scaled: uint8 [height, width, 3]."""
        for name, limit in (("min_pixels", min_pixels), ("max_pixels", max_pixels)):
            if limit is not None:
                checks.integer(name, limit, 1)
                if limit > MOST_PIXELS:
                    raise ValueError(f"{name} is {limit:,}; expected at most {MOST_PIXELS:,}")
        size = self._scaled(*image.size, min_pixels or self._least, max_pixels or self._most)
        return np.asarray(image.resize(size, self._filter))

    def squares(self, tile: np.ndarray) -> tuple[int, int]:
        """Rows and columns."""
        return tile.shape[0] // self._square, tile.shape[1] // self._square

    def positions(self, is_image: np.ndarray, tiles: Sequence[np.ndarray]) -> np.ndarray:
        """[time, row, column; S]. An image starts where the text is, which goes on past its longer side."""
        runs, done, position = [], 0, 0
        for rows, columns in map(self.squares, tiles):
            text = int(is_image[done:].argmax())
            runs += [np.tile(np.arange(text), (3, 1)) + position]
            runs += [np.indices((1, rows, columns)).reshape(3, -1) + position + text]
            done, position = done + text + rows * columns, position + text + max(rows, columns)
        return np.concatenate([*runs, np.tile(np.arange(len(is_image) - done), (3, 1)) + position], axis=1)

    def _scaled(self, width: int, height: int, least: int, most: int) -> tuple[int, int]:
        """The model was trained on these sizes, down to how each side is rounded."""
        square, given = self._square, f"{width} x {height}"
        if height < square:
            width, height = round(width * square / height), square
        if width < square:
            width, height = square, round(height * square / width)
        if max(width, height) > _MOST_RATIO * min(width, height):
            raise ValueError(f"the image is {given}; expected one side at most {_MOST_RATIO} times the other")
        across, down = round(width / square), round(height / square)
        if across * down * square**2 > most:
            shrink = math.sqrt(width * height / most)
            across, down = (max(1, math.floor(side / shrink / square)) for side in (width, height))
        elif across * down * square**2 < least:
            grow = math.sqrt(least / (width * height))
            across, down = (math.ceil(side * grow / square) for side in (width, height))
        return across * square, down * square
