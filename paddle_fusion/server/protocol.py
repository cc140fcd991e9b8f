"""The schema of a chat-completion request. An unsupported field gets an error that names it."""

from __future__ import annotations

import json
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from paddle_fusion.server.errors import ApiError

MAX_MESSAGES, MAX_STOPS, MAX_STOP_CHARACTERS = 1000, 16, 1000
_MAX_JSON_VALUES = 200_000  # parsing a body of tiny values takes 30 times its size


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {k: x for k, x in given.items() if x is not None} if isinstance(given, dict) else given


class ImageUrl(_Fields):
    url: str
    detail: Literal["auto", "high"] = "auto"  # an image is always read at the model's own resolution


class ImagePart(_Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class TextPart(_Fields):
    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


_Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Zero = Annotated[float, Field(ge=0, le=0)]
_Empty = Annotated[list[object], Field(max_length=0)]


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(_as_parts), Field(min_length=1)]
    # What clients hand back of an earlier answer.
    tool_calls: _Empty = []
    annotations: _Empty = []


class StreamOptions(_Fields):
    include_usage: bool = False


class ResponseFormat(_Fields):
    type: Literal["text"]


class ProcessorOptions(_Fields):
    min_pixels: _Count | None = None
    max_pixels: _Count | None = None
    do_image_splitting: bool | None = None


class ChatRequest(_Fields):
    model: str = ""
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[_Stop], BeforeValidator(_as_list), Field(max_length=MAX_STOPS)] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    user: str = ""  # only a label

    # vLLM's additions, which PaddleOCR and docling send.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    skip_special_tokens: bool = False
    include_stop_str_in_output: bool = False
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()

    # Taken only with the value that asks for nothing.
    n: Annotated[int, Field(ge=1, le=1)] = 1
    frequency_penalty: _Zero = 0
    presence_penalty: _Zero = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    logprobs: Literal[False] = False
    top_logprobs: _Zero = 0
    store: Literal[False] = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: _Empty = []
    tool_choice: Literal["none", "auto"] = "none"

    def decoding(self) -> dict[str, float]:
        """The options of the engine's `Request`. Those that are left out are the checkpoint's."""
        options = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": 0.0 if self.top_p == 0 else self.temperature,  # only the likeliest token is left
            "top_p": self.top_p or None,
            "top_k": self.top_k and max(self.top_k, 0),
            "min_p": self.min_p,
            "seed": self.seed and self.seed % 2**63,
            "repetition_penalty": self.repetition_penalty,
        }
        return {name: value for name, value in options.items() if value is not None}


def parse(body: bytes | bytearray) -> ChatRequest:
    if sum(map(body.count, b",[{")) > _MAX_JSON_VALUES:
        raise ApiError(413, f"the body has too many values; expected at most {_MAX_JSON_VALUES:,}")
    try:
        request = ChatRequest.model_validate(json.loads(body))
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))[:200]
        reason = "it is not supported" if fault["type"] == "extra_forbidden" else fault["msg"][:200]
        raise ApiError(400, f"{param or 'the body'}: {reason}", param or None) from None
    except (RecursionError, ValueError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; expected one of them", "max_tokens")
    return request
