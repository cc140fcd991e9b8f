"""SmolVLM as a `VLM`: loads its processor, vision tower and decoder."""

from __future__ import annotations

import os

import numpy as np
from paddle import Tensor
from PIL import Image

from paddle_fusion.engine import DecoderSpec
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.decoder import decoder_weights
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.siglip import Pause
from paddle_fusion.models.smolvlm import DEFAULT_MODEL
from paddle_fusion.models.smolvlm.config import MODEL_TYPES, read_config
from paddle_fusion.models.smolvlm.processor import Processor
from paddle_fusion.models.smolvlm.vision import VisionTower
from paddle_fusion.models.vlm import VLM, ImageInputs, ImageOptions
from paddle_fusion.native import loader


class SmolVLM(VLM):
    """SmolVLM or granite-docling, on Paddle's current device. The arguments are those of `models.load`."""

    model_types = MODEL_TYPES
    document_prompt = "Convert this page to docling."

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
        self.chat, self.generation_config = self.processor.chat, self.processor.generation_config
        self.image_token = self.processor.image_token
        writes_doctags = self.chat.tokenizer.token_to_id("<doctag>") is not None
        self.default_prompt = self.document_prompt if writes_doctags else "Describe this image."
        self.nickname = "docling" if writes_doctags else "SmolVLM"
        loader.release_free_memory()  # what parsing the tokenizer left behind
        self.weights = decoder_weights(checkpoint, config["text_config"])
        self.tower = VisionTower(checkpoint, config)

    def preprocess(self, image: Image.Image, options: ImageOptions) -> ImageInputs:
        if (options.min_pixels, options.max_pixels) != (None, None):
            raise ValueError("min_pixels or max_pixels is given; expected neither, as this model reads tiles")
        return self.processor.image_inputs(image, options.split)

    def fitted(self, image: Image.Image) -> Image.Image:
        return self.processor.tiler.on_nearest_grid(image)

    def embed(self, tile: np.ndarray, pause: Pause) -> Tensor:
        return self.tower(self.processor.tiler.pixels(tile), pause)
