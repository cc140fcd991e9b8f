"""A checkpoint's tokenizer and chat template: one turn of a user's as tokens, and the answer as text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

MAX_PROMPT_CHARACTERS = 100_000
_PROBE = "314159265358979"  # a prompt that no template holds or alters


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
    """The template writes `image_token` for an image.

    Two patterns describe a family: `image_markup` matches the tokens that lay out an image, and
    `answer_markup` the markup of an answer that is not one special token. With no `stop_tokens`, the
    tokenizer's own is used.
    """

    def __init__(
        self,
        folder: Path,
        stop_tokens: Sequence[int],
        image_token: str,
        image_markup: str,
        answer_markup: str,
    ) -> None:
        # Only here, so that the package imports without Jinja and Tokenizers.
        from paddle_fusion.models.template import compiled, template_source
        from paddle_fusion.models.tokenizer import read_tokenizer

        self.tokenizer, self._named = read_tokenizer(folder)
        self.stop_tokens = tuple(stop_tokens) or (
            self.tokenizer.token_to_id(self._named.get("eos_token", "")),
        )
        if None in self.stop_tokens:
            raise ValueError(f"{folder} names no stop token; expected eos_token_id in generation_config.json")
        self._image_token, self._answer_markup = image_token, answer_markup
        source = template_source(folder)
        self._template = compiled(source)
        added = self.tokenizer.get_added_tokens_decoder()
        # Tokens that structure the chat, unlike the markup of an answer.
        self._structure = {
            index: token.content
            for index, token in added.items()
            if index in self.stop_tokens
            or (token.content in source and not token.content.isspace())
            or token.content in self._named.values()
            or re.fullmatch(rf"<\|.*\|>|{image_markup}", token.content)
        }
        # Only special tokens can be encoded as plain text.
        self.tokenizer.add_special_tokens([added[i] for i in self._structure if not added[i].special])
        self.tokenizer.encode_special_tokens = True
        self._spelt_out = {
            index: self.tokenizer.encode(text, add_special_tokens=False).ids
            for index, text in self._structure.items()
        }
        self.tokenizer.encode_special_tokens = False
        # A token such as `<key_` only opens a tag, which `answer_markup` then removes whole.
        self._hidden = {
            index
            for index, token in added.items()
            if token.special and not re.fullmatch(answer_markup, f"{token.content}0>")
        }

    def encode(self, text: str, image: str | None = None) -> list[int]:
        """A user's turn and the cue for the answer. `image` takes the place of the template's image token."""
        check_prompt(text)
        probe, expected = self._render(_PROBE, image), int(image is not None)
        if _PROBE not in probe or probe.count(self._image_token) != expected:
            raise ValueError(f"the chat template does not write the prompt and {expected} image(s)")
        # Structure that the user typed stays text. A private-use character marks it through the template.
        used = set(text + probe)
        mark = next(char for char in map(chr, range(0xF0000, 0x110000)) if char not in used)
        for token in self._structure.values():
            text = text.replace(token, token[0] + mark + token[1:])
        pieces = self._render(text, image).replace(self._image_token, image or "").split(mark)
        prompt, marked = "".join(pieces), set(accumulate(map(len, pieces[:-1])))
        has_bos = "bos_token" in self._named and prompt.startswith(self._named["bos_token"])
        encoding = self.tokenizer.encode(prompt, add_special_tokens=not has_bos)
        ids: list[int] = []
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_typed = index in self._spelt_out and not marked.isdisjoint(range(start + 1, end + 1))
            ids += self._spelt_out[index] if is_typed else [index]
        return ids

    def decode(self, tokens: Sequence[int], keep_markup: bool = True) -> str:
        kept = [token for token in tokens if keep_markup or token not in self._hidden]
        text = self.tokenizer.decode(kept, skip_special_tokens=False)
        return text if keep_markup else re.sub(self._answer_markup, "", text)

    def _render(self, text: str, image: str | None) -> str:
        content = [{"type": "image"}] * (image is not None) + [{"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._named
            )
        except Exception as error:  # a template is a program
            raise ValueError(f"the chat template failed: {error}") from error
