"""A checkpoint's tokenizer and chat template: one turn of a user's as tokens, and the answer as text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from paddle_fusion.models.folder import read_json

MAX_PROMPT_CHARACTERS = 100_000
_MARK = "\0\1\0"  # stands for the user's text, to find what the template puts around it


def check_prompt(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"the prompt is a {type(text).__name__}; expected a str")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(
            f"the prompt has {len(text):,} characters; expected at most {MAX_PROMPT_CHARACTERS:,}"
        )
    if stray := re.search("[\ud800-\udfff]", text):  # how Python keeps bytes that it could not decode
        raise ValueError(f"the prompt is not valid UTF-8, at character {stray.start() + 1}")


class Chat:
    """The template writes `image_token` for an image. `image_markup` matches the tokens that lay one out."""

    def __init__(self, folder: Path, image_token: str, image_markup: str) -> None:
        self.tokenizer = _read_tokenizer(folder / "tokenizer.json")
        self._image_token, self._source = image_token, _template_source(folder)
        settings = read_json(folder / "tokenizer_config.json")
        self._named = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.get(name))
        }
        self.stop_tokens = self._read_stop_tokens(folder)
        self._template = _compiled(self._source)
        self._spelt_out = self._spell_out_structure(image_markup)

    def encode(self, text: str, image: str | None = None) -> list[int]:
        """A user's turn and the cue for the answer. `image` takes the place of the template's image token."""
        check_prompt(text)
        before, mark, after = self._render(_MARK, image).partition(_MARK)
        images, expected = (before + after).count(self._image_token), int(image is not None)
        if not mark or images != expected:
            raise ValueError(f"the chat template does not write the prompt and {expected} image(s)")
        text = self._render(text, image).removeprefix(before).removesuffix(after)  # it may be trimmed
        before, after = (part.replace(self._image_token, image or "") for part in (before, after))
        encoding = self.tokenizer.encode(before + text + after)
        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_typed = end > len(before) and start < len(before) + len(text)
            ids += self._spelt_out.get(token, [token]) if is_typed else [token]
        return ids

    def decode(self, tokens: Sequence[int], keep_markup: bool = True) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not keep_markup)

    def _render(self, text: str, image: str | None) -> str:
        content = [{"type": "image"}] * (image is not None) + [{"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self._named)
        except Exception as error:  # a template is a program
            raise ValueError(f"the chat template failed: {error}") from error

    def _read_stop_tokens(self, folder: Path) -> tuple[int, ...]:
        stop = read_json(folder / "generation_config.json").get("eos_token_id")
        if stop is None:
            stop = self.tokenizer.token_to_id(self._named.get("eos_token", ""))
        if stop is None:
            raise ValueError(f"{folder} names no stop token; expected eos_token_id in generation_config.json")
        return tuple(stop) if isinstance(stop, list) else (stop,)

    def _spell_out_structure(self, image_markup: str) -> dict[int, list[int]]:
        """The plain-text form of each token that structures the chat, unlike the markup of an answer."""
        structure = {
            index: token.content
            for index, token in self.tokenizer.get_added_tokens_decoder().items()
            if index in self.stop_tokens
            or token.content in self._source
            or token.content in self._named.values()
            or re.fullmatch(rf"<\|.*\|>|{image_markup}", token.content)
        }
        self.tokenizer.encode_special_tokens = True  # that is, as plain text
        spelt_out = {
            index: self.tokenizer.encode(text, add_special_tokens=False).ids
            for index, text in structure.items()
        }
        self.tokenizer.encode_special_tokens = False
        return spelt_out


def _read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no class of its own
        raise ValueError(f"cannot read {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _template_source(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8")
    for name in ("chat_template", "processor_config", "tokenizer_config"):
        if isinstance(source := read_json(folder / f"{name}.json").get("chat_template"), str):
            return source
    raise ValueError(f"{folder} has no chat template; expected chat_template.jinja or chat_template.json")


def _compiled(source: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return sandbox.from_string(source, {"raise_exception": refuse})
    except TemplateError as error:
        raise ValueError(f"cannot read the chat template: {error}") from error
