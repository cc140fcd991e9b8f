"""Turns an RGB image and a prompt into token ids and tiles."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from paddle_fusion.core.config import Config
from paddle_fusion.models.chat import Chat
from paddle_fusion.models.generation_config import GenerationConfig
from paddle_fusion.models.smolvlm.tiles import Tiler
from paddle_fusion.models.vlm import ImageInputs

_IMAGE, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
_IMAGE_MARKUP = rf"{_IMAGE}|{_BORDER}|{_WHOLE}|<row_\d+_col_\d+>"
# DocTags' numbered tags. A code block's language follows its last location.
_ANSWER_MARKUP = r"<loc_\d+>(<_[^<>\s]+_>)?|</?(key|value|link|rec)_\d+>"


class Processor:
    def __init__(self, folder: Path, config: Config) -> None:
        vision = config["vision_config"]
        self.tiler = Tiler(folder, vision["image_size"])
        self.generation_config = GenerationConfig(folder)
        self.chat = Chat(folder, self.generation_config.stop_tokens, _IMAGE, _IMAGE_MARKUP, _ANSWER_MARKUP)
        self.image_token = config["image_token_id"]
        if (own := self.chat.tokenizer.token_to_id(_IMAGE)) != self.image_token:
            raise ValueError(
                f"image_token_id is {self.image_token}; expected {own}, the tokenizer's {_IMAGE}"
            )
        self.tokens_per_tile = (vision["image_size"] // vision["patch_size"] // config["scale_factor"]) ** 2

    def __call__(
        self, image: Image.Image, text: str, split: bool | None = None
    ) -> tuple[list[int], list[np.ndarray]]:
        """The ids, and uint8 tiles for `tiler.pixels`. `split` defaults to the checkpoint's own setting."""
        markup, tiles = self.image_inputs(image, split)
        return self.chat.encode(text, markup), tiles

    def image_inputs(self, image: Image.Image, split: bool | None) -> ImageInputs:
        grid = self.tiler.grid(image.size, self.tiler.splits if split is None else split)
        return ImageInputs(self._layout(*grid), self.tiler.tiles(image, grid))

    def _layout(self, columns: int, rows: int) -> str:
        slots = _IMAGE * self.tokens_per_tile
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{slots}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        whole = f"{_BORDER}{_WHOLE}{slots}{_BORDER}"
        return "\n".join([*lines, "", whole]) if lines else whole
