"""The interface of every vision-language model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from PIL import Image

from paddle_fusion.engine import DecoderSpec, DecoderWeights, Request
from paddle_fusion.models.chat import Chat
from paddle_fusion.models.generation_config import GenerationConfig
from paddle_fusion.models.images import as_viewed

_MAX_DRAFT_CHARACTERS = 100_000  # far more than an answer holds


class ModelInputs(NamedTuple):
    ids: list[int]
    tiles: Sequence[np.ndarray] = ()  # one for each pass of the vision tower
    position_ids: np.ndarray | None = None  # [axes, S] for M-RoPE


class VLM(ABC):
    """`Engine(model.spec, model.weights)` answers what `request` makes, and `decode` gives the text.

    A family's constructor takes the arguments of `models.load`, and sets the attributes below.
    """

    model_types: ClassVar[Sequence[str]]
    spec: DecoderSpec
    weights: DecoderWeights
    chat: Chat
    generation_config: GenerationConfig
    image_token: int
    default_prompt: str
    document_prompt: str  # which asks for a whole page in DocTags

    @abstractmethod
    def preprocess(self, image: Image.Image, text: str, split: bool | None) -> ModelInputs:
        """For an upright RGB image. A family that never splits images refuses a `split` of True."""

    @abstractmethod
    def embed(self, tile: np.ndarray) -> Tensor:
        """[the tile's image tokens, the decoder's width]"""

    def fitted(self, image: Image.Image) -> Image.Image:
        """A page at a size that takes the vision tower less work, and reads as well."""
        return image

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

        `options` are those of `Request`. They and `split` default to the checkpoint's own settings.
        """
        if image is None:
            return self._request(ModelInputs(self.chat.encode(text)), options)
        inputs = self.preprocess(as_viewed(image), text, split)
        request = self._request(inputs, options)  # bad options are refused before the slow part
        report = on_tile or (lambda done, total: None)
        report(0, len(inputs.tiles))
        embeddings: list[Tensor] = []
        for tile in inputs.tiles:
            same = (
                x
                for x, earlier in zip(embeddings, inputs.tiles, strict=False)
                if np.array_equal(tile, earlier)
            )
            known = next(same, None)  # blank tiles are alike
            embeddings.append(self.embed(tile) if known is None else known)
            report(len(embeddings), len(inputs.tiles))
        return replace(request, embeddings=paddle.concat(embeddings), image_token=self.image_token)

    def draft(self, text: str) -> list[int]:
        """A page's own text as a request's `draft`: without its line ends."""
        words = text[:_MAX_DRAFT_CHARACTERS].split()
        ids = self.chat.tokenizer.encode(" ".join(words), add_special_tokens=False).ids
        rows = len(self.weights.embedding)
        return [token for token in ids if token < rows]

    def check(self, text: str, **options: Any) -> None:
        """Raises if `request` would refuse this prompt or these options, whatever the image."""
        self._request(ModelInputs(self.chat.encode(text, image="")), options)

    def decode(self, tokens: Sequence[int], keep_markup: bool = True) -> str:
        """The text of an answer, without the stop token that ends it."""
        has_stopped = len(tokens) > 0 and tokens[-1] in self.chat.stop_tokens
        return self.chat.decode(tokens[:-1] if has_stopped else tokens, keep_markup)

    def _request(self, inputs: ModelInputs, options: dict[str, Any]) -> Request:
        if (length := len(inputs.ids)) >= self.spec.max_length:
            raise ValueError(f"the prompt has {length} tokens; expected fewer than {self.spec.max_length}")
        options = {"stop_tokens": self.chat.stop_tokens, "position_ids": inputs.position_ids} | options
        return self.generation_config.request(inputs.ids, options)
