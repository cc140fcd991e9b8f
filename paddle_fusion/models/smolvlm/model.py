"""The parts of a SmolVLM, loaded together."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import paddle
from PIL import Image

from paddle_fusion.engine import DecoderSpec, Request
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.decoder import decoder_weights
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm import DEFAULT_MODEL
from paddle_fusion.models.smolvlm.config import read_config
from paddle_fusion.models.smolvlm.processor import Processor
from paddle_fusion.models.smolvlm.vision import VisionTower
from paddle_fusion.native import loader


class SmolVLM:
    """A model of the SmolVLM family, from a folder or the Hugging Face Hub, on Paddle's current device.

    `Engine(model.spec, model.weights)` answers what `request` makes. The dtypes are `FusedLinear`'s, and
    with neither the weights are bfloat16.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        weight_dtype: str | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        folder = model_folder(name_or_folder)
        config = read_config(folder)
        checkpoint = Checkpoint(folder, weight_dtype, compute_dtype)
        self.spec = DecoderSpec.from_config(config["text_config"])
        self.processor = Processor(folder, config)
        loader.release_free_memory()  # what parsing the tokenizer left behind
        self.weights = decoder_weights(checkpoint, config["text_config"])
        self.tower = VisionTower(checkpoint, config)

    def request(
        self,
        image: Image.Image | None,
        text: str,
        *,
        split: bool | None = None,
        on_tile: Callable[[int, int], object] | None = None,
        **options: Any,
    ) -> Request:
        """Encodes the image, tile by tile, and calls `on_tile(done, total)` before the first and after each.

        `split` defaults to the checkpoint's own setting, and `options` are those of `Request`.
        """
        ids, tiles = self.processor(image, text, split)
        # Bad options are refused before the slow part.
        request = Request(ids, **{"stop_tokens": self.processor.chat.stop_tokens, **options})
        if not tiles:
            return request
        report = on_tile or (lambda done, total: None)
        report(0, len(tiles))
        encoded = []
        for tile in tiles:
            encoded.append(self.tower(self.processor.tiler.pixels(tile)))
            report(len(encoded), len(tiles))
        return replace(request, embeddings=paddle.concat(encoded), image_token=self.processor.image_token)
