"""Turns an image and a prompt into token ids and tiles."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from paddle_fusion.core.config import Config
from paddle_fusion.models.chat import Chat
from paddle_fusion.models.images import as_viewed
from paddle_fusion.models.smolvlm.tiles import Size, Tiler

_IMAGE, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
_IMAGE_MARKUP = rf"{_IMAGE}|{_BORDER}|{_WHOLE}|<row_\d+_col_\d+>"


class Processor:
    def __init__(self, folder: Path, config: Config) -> None:
        vision = config["vision_config"]
        self.tiler = Tiler(folder, vision["image_size"])
        self.chat = Chat(folder, _IMAGE, _IMAGE_MARKUP)
        self.image_token = config["image_token_id"]
        if (own := self.chat.tokenizer.token_to_id(_IMAGE)) != self.image_token:
            raise ValueError(
                f"image_token_id is {self.image_token}; expected {own}, the tokenizer's {_IMAGE}"
            )
        self.tokens_per_tile = (vision["image_size"] // vision["patch_size"] // config["scale_factor"]) ** 2
        self._max_length = config["text_config"]["max_position_embeddings"]

    def __call__(
        self, image: Image.Image | None, text: str, split: bool | None = None
    ) -> tuple[list[int], list[np.ndarray]]:
        """The ids, and uint8 tiles for `tiler.pixels`. `split` defaults to the checkpoint's own setting."""
        if image is None:
            return self.ids(text, None), []
        image = as_viewed(image)
        grid = self.tiler.grid(image.size, self.tiler.splits if split is None else split)
        return self.ids(text, grid), self.tiler.tiles(image, grid)

    def ids(self, text: str, grid: Size | None = (0, 0)) -> list[int]:
        """The prompt for an image with this grid of tiles, or for none. It must leave room for an answer."""
        ids = self.chat.encode(text, None if grid is None else self._layout(*grid))
        if len(ids) >= self._max_length:
            raise ValueError(f"the prompt has {len(ids)} tokens; expected fewer than {self._max_length}")
        return ids

    def _layout(self, columns: int, rows: int) -> str:
        slots = _IMAGE * self.tokens_per_tile
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{slots}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        whole = f"{_BORDER}{_WHOLE}{slots}{_BORDER}"
        return "\n".join([*lines, "", whole]) if lines else whole
