"""Loads a checkpoint's image-processor settings, and normalises pixel values."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_fusion.core.config import Config, completed
from paddle_fusion.models.folder import read_json

_DEFAULTS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


def image_settings(folder: Path, defaults: Config, supported: dict[str, Sequence[object]]) -> Config:
    given = read_json(folder / "processor_config.json").get("image_processor")
    given = given or read_json(folder / "preprocessor_config.json")
    if not given:
        raise ValueError(f"{folder} has no preprocessor_config.json; expected the settings for images")
    return completed("preprocessor_config", given, _DEFAULTS | defaults, supported)


class Normaliser:
    def __init__(self, config: Config) -> None:
        self._scale = np.float32(config["rescale_factor"] if config["do_rescale"] else 1)
        moments = (config["image_mean"], config["image_std"]) if config["do_normalize"] else (0, 1)
        self._mean, self._std = (np.array(x, "float32").reshape(-1, 1, 1) for x in moments)

    def __call__(self, tile: np.ndarray) -> np.ndarray:
        """uint8 [height, width, 3] -> float32 [3, height, width], as a tower reads it."""
        return (np.ascontiguousarray(tile.transpose(2, 0, 1)) * self._scale - self._mean) / self._std
