"""The interface of every vision-language model."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from PIL import Image

from paddle_fusion.engine import DecoderSpec, DecoderWeights, Request
from paddle_fusion.models.chat import Chat, Turn, check_prompt
from paddle_fusion.models.generation_config import GenerationConfig
from paddle_fusion.models.images import as_viewed
from paddle_fusion.models.siglip import Pause

_MAX_DRAFT_CHARACTERS = 100_000  # far more than an answer holds


class ImageOptions(NamedTuple):
    """None is the checkpoint's own setting. A family refuses one that it cannot obey."""

    split: bool | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None


class ImageInputs(NamedTuple):
    markup: str  # which takes the place of the chat template's image token
    tiles: list[np.ndarray]  # one for each pass of the vision tower


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant"
    parts: Sequence[str | Image.Image]


class VLM(ABC):
    """`Engine(model.spec, model.weights)` answers what `request` makes, and `decode` gives the text."""

    model_types: ClassVar[Sequence[str]]
    spec: DecoderSpec
    weights: DecoderWeights
    chat: Chat
    generation_config: GenerationConfig
    image_token: int
    default_prompt: str
    nickname: str  # a word of the model's published name, by which a client may ask for it
    document_prompt: ClassVar[str]  # which asks for a whole page in DocTags
    strips_answers: ClassVar[bool] = True  # white space at the start only parts an answer from its cue
    cannot_convert: ClassVar[str | None] = None  # if it reads no whole page: why, and what to do

    @abstractmethod
    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        weight_dtype: str | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        """Takes the arguments of `models.load`, and sets the attributes above."""

    @abstractmethod
    def preprocess(self, image: Image.Image, options: ImageOptions) -> ImageInputs:
        """For an upright RGB image."""

    @abstractmethod
    def embed(self, tile: np.ndarray, pause: Pause) -> Tensor:
        """[the tile's image tokens, the decoder's width]. It calls `pause` before each block."""

    def positions(self, ids: list[int], tiles: Sequence[np.ndarray]) -> np.ndarray | None:
        """[axes, S] for M-RoPE."""
        return None

    def fitted(self, image: Image.Image) -> Image.Image:
        """A page at a size that takes the vision tower less work, and reads as well."""
        return image

    def request(
        self,
        image: Image.Image | None,
        text: str,
        *,
        split: bool | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        on_tile: Callable[[int, int], object] | None = None,
        **options: object,
    ) -> Request:
        """Encodes the image, tile by tile, and calls `on_tile(done, total)` before the first and after each.

        `options` are those of `Request`. They and the image's default to the checkpoint's own settings.
        """
        check_prompt(text)
        message = Message("user", [text] if image is None else [as_viewed(image), text])
        request, tiles = self.prepare([message], ImageOptions(split, min_pixels, max_pixels), **options)
        return self.with_embeddings(request, tiles, on_tile or (lambda done, total: None))

    def prepare(
        self, messages: Sequence[Message], image_options: ImageOptions, **options: object
    ) -> tuple[Request, list[np.ndarray]]:
        """A conversation's request and tiles. All that can be refused is, before the slow part."""
        parts = [part for message in messages for part in message.parts]
        images = [self.preprocess(x, image_options) for x in parts if not isinstance(x, str)]
        turns = [Turn(role, [x if isinstance(x, str) else None for x in own]) for role, own in messages]
        ids = self.chat.encode_turns(turns, [image.markup for image in images])
        tiles = [tile for image in images for tile in image.tiles]
        return self._request(ids, {"position_ids": self.positions(ids, tiles)} | options), tiles

    def with_embeddings(
        self,
        request: Request,
        tiles: Sequence[np.ndarray],
        on_tile: Callable[[int, int], object] = lambda done, total: None,
        pause: Pause = lambda: None,
    ) -> Request:
        """Runs the vision tower. Equal tiles, such as blank ones, go through it once."""
        if not tiles:
            return request
        on_tile(0, len(tiles))
        embeddings: list[Tensor] = []
        for tile in tiles:
            same = (x for x, earlier in zip(embeddings, tiles, strict=False) if np.array_equal(tile, earlier))
            known = next(same, None)
            embeddings.append(self.embed(tile, pause) if known is None else known)
            on_tile(len(embeddings), len(tiles))
        return replace(request, embeddings=paddle.concat(embeddings), image_token=self.image_token)

    def draft(self, text: str) -> list[int]:
        """A page's own text as a request's `draft`: without its line ends."""
        words = text[:_MAX_DRAFT_CHARACTERS].split()
        ids = self.chat.tokenizer.encode(" ".join(words), add_special_tokens=False).ids
        rows = len(self.weights.embedding)
        return [token for token in ids if token < rows]

    def check(self, text: str, **options: object) -> None:
        """Raises if `request` would refuse this prompt or these options, whatever the image."""
        self._request(self.chat.encode(text, image=""), options)

    def decode(self, tokens: Sequence[int], keep_markup: bool = True) -> str:
        """The text of an answer, without the stop token that ends it."""
        has_stopped = len(tokens) > 0 and tokens[-1] in self.chat.stop_tokens
        return self.chat.decode(tokens[:-1] if has_stopped else tokens, keep_markup)

    def _request(self, ids: list[int], options: dict[str, Any]) -> Request:
        if len(ids) >= self.spec.max_length:
            raise ValueError(f"the prompt has {len(ids)} tokens; expected fewer than {self.spec.max_length}")
        return self.generation_config.request(ids, {"stop_tokens": self.chat.stop_tokens} | options)
