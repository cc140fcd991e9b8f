"""PaddleOCR-VL as a `VLM`: loads its processor, vision tower and decoder."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np
from paddle import Tensor
from PIL import Image

from paddle_fusion.core.config import completed
from paddle_fusion.engine import DecoderSpec
from paddle_fusion.models import siglip
from paddle_fusion.models.chat import Chat
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.decoder import decoder_weights
from paddle_fusion.models.folder import model_config, model_folder
from paddle_fusion.models.generation_config import GenerationConfig
from paddle_fusion.models.paddleocr_vl.processor import Processor
from paddle_fusion.models.paddleocr_vl.vision import VisionTower
from paddle_fusion.models.vlm import VLM, ImageInputs, ImageOptions
from paddle_fusion.native import loader

_IMAGE = "<|IMAGE_PLACEHOLDER|>"
_ANSWER_MARKUP = r"<\|LOC_\w+\|>"  # the boxes of `Spotting:`
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "layer_norm_eps": 1e-6,
}


class PaddleOCRVL(VLM):
    """On Paddle's current device. The arguments are those of `models.load`."""

    model_types = ("paddleocr_vl",)
    nickname = "PaddleOCR-VL"
    default_prompt = "OCR:"
    strips_answers = False  # it may be code's indentation
    cannot_convert = (
        "PaddleOCR-VL reads one block of a page, so whole pages need PaddleOCR's layout step: "
        'pip install "paddleocr[doc-parser]", start `paddle-fusion serve` with this model, and run '
        "`paddleocr doc_parser --vl_rec_backend llama-cpp-server --vl_rec_server_url http://127.0.0.1:8080/v1`"
    )

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        weight_dtype: str | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        folder = model_folder(name_or_folder)
        config = model_config(folder)
        vision = completed("vision_config", config.get("vision_config"), _VISION_DEFAULTS, siglip.SUPPORTED)
        checkpoint = Checkpoint(folder, weight_dtype, compute_dtype)
        self.spec = DecoderSpec.from_config(config)
        self.processor = Processor(folder, vision["patch_size"], vision["spatial_merge_size"])
        self.generation_config = GenerationConfig(folder)
        stop_tokens = self.generation_config.stop_tokens
        self.chat = Chat(
            folder, stop_tokens, _IMAGE, _IMAGE.replace("|", r"\|"), _ANSWER_MARKUP, adds_bos=False
        )
        self.image_token = config.get("image_token_id", 100295)
        if (own := self.chat.tokenizer.token_to_id(_IMAGE)) != self.image_token:
            raise ValueError(
                f"image_token_id is {self.image_token}; expected {own}, the tokenizer's {_IMAGE}"
            )
        loader.release_free_memory()  # what parsing the tokenizer left behind
        self.weights = decoder_weights(checkpoint, config)
        self.tower = VisionTower(checkpoint, vision, self.spec.hidden_size)

    def preprocess(self, image: Image.Image, options: ImageOptions) -> ImageInputs:
        if options.split:
            raise ValueError("split is True; expected False or None, since PaddleOCR-VL reads an image whole")
        tile = self.processor.tile(image, options.min_pixels, options.max_pixels)
        return ImageInputs(_IMAGE * math.prod(self.processor.squares(tile)), [tile])

    def positions(self, ids: list[int], tiles: Sequence[np.ndarray]) -> np.ndarray:
        return self.processor.positions(np.equal(ids, self.image_token), tiles)

    def embed(self, tile: np.ndarray, pause: siglip.Pause) -> Tensor:
        return self.tower(self.processor.pixels(tile), pause)
