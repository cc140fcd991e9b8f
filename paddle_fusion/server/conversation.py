"""Validates a request's messages against the size limits, before any image is decoded."""

from __future__ import annotations

import base64
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from paddle_fusion.documents.images import ImageFile
from paddle_fusion.models.chat import check_prompt
from paddle_fusion.models.images import MAX_PIXELS, check_size
from paddle_fusion.models.vlm import Message
from paddle_fusion.server import protocol
from paddle_fusion.server.errors import ApiError

MAX_IMAGES = 16
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others start a program
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class _Compressed(NamedTuple):
    param: str
    content: bytes


class Conversation:
    def __init__(self, messages: Sequence[protocol.Message]) -> None:
        parts = [part for message in messages for part in message.content]
        with _blaming("messages"):
            check_prompt("".join(x.text for x in parts if isinstance(x, protocol.TextPart)))
            if (count := sum(isinstance(x, protocol.ImagePart) for x in parts)) > MAX_IMAGES:
                raise ValueError(f"there are {count} images; expected at most {MAX_IMAGES}")
        self._pixels = 0
        self._turns = [
            (
                "system" if message.role == "developer" else message.role,
                [self._checked(f"messages.{i}.content.{j}", x) for j, x in enumerate(message.content)],
            )
            for i, message in enumerate(messages)
        ]

    def decoded(self) -> list[Message]:
        """Each image as `generate` reads it from a file. The compressed ones are let go."""
        turns, self._turns, self._pixels = self._turns, [], 0
        return [Message(role, list(map(self._decoded, parts))) for role, parts in turns]

    def _checked(self, param: str, part: protocol.TextPart | protocol.ImagePart) -> str | _Compressed:
        if isinstance(part, protocol.TextPart):
            return part.text
        with _blaming(param := f"{param}.image_url.url"):
            if not (start := _DATA_URL.match(part.image_url.url)):
                raise ValueError("expected a data: URL in base64; no other URL or path is opened")
            content = base64.b64decode("".join(part.image_url.url[start.end() :].split()), validate=True)
            self._count(Image.open(io.BytesIO(content), formats=_FORMATS))  # which reads only the header
        return _Compressed(param, content)

    def _decoded(self, part: str | _Compressed) -> str | Image.Image:
        if isinstance(part, str):
            return part
        with _blaming(part.param):
            file = ImageFile(io.BytesIO(part.content), b"", max_pages=1)
            if len(file) > 1:
                raise ValueError("it is a TIFF of several pages; expected one page for each image")
            self._count(image := file.page(1).image)  # again, since a fax is stretched
        return image

    def _count(self, image: Image.Image) -> None:
        check_size(*image.size)
        self._pixels += math.prod(image.size)
        if self._pixels > MAX_PIXELS:
            raise ValueError(f"the images are too large together; expected at most {MAX_PIXELS:,} pixels")


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ApiError(400, f"{param}: expected an image in one of {', '.join(_FORMATS)}", param) from None
    except Exception as error:  # decoders raise errors of every class on damaged data
        raise ApiError(400, f"{param}: {error}", param) from None
