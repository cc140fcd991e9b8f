"""Encodes a conversation with a checkpoint's chat template and tokenizer, and decodes the output."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

MAX_PROMPT_CHARACTERS = 100_000
_PROBE = "314159265358979"  # a prompt that no template holds or alters


class Turn(NamedTuple):
    role: str  # "system", "user" or "assistant"
    parts: Sequence[str | None]  # texts, and None for an image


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
    tokenizer's own is used. Without `adds_bos` a prompt is only what the template writes.
    """

    def __init__(
        self,
        folder: Path,
        stop_tokens: Sequence[int],
        image_token: str,
        image_markup: str,
        answer_markup: str,
        adds_bos: bool = True,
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
        self._image_token, self._answer_markup, self._adds_bos = image_token, answer_markup, adds_bos
        source = template_source(folder)
        self._template = compiled(source)
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_tokens = frozenset(index for index, token in added.items() if token.special)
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
        images = [] if image is None else [image]
        return self.encode_turns([Turn("user", [*[None] * len(images), text])], images)

    def encode_turns(self, turns: Sequence[Turn], images: Sequence[str]) -> list[int]:
        """With the cue for the next answer. `images` take the places of the template's image tokens."""
        texts = [part for turn in turns for part in turn.parts if part is not None]
        check_prompt("".join(texts))
        probes = [f"{_PROBE}x{index}x" for index in range(len(texts))]
        rendered = self._render(turns, probes)
        if rendered.count(self._image_token) != len(images) or any(x not in rendered for x in probes):
            roles = ", ".join(turn.role for turn in turns)
            raise ValueError(
                f"the chat template does not write the prompt and {len(images)} image(s), in turns of {roles}"
            )
        # Structure that the user typed stays text. A private-use character marks where it could begin.
        used = set(rendered).union(*texts)
        mark = next(char for char in map(chr, range(0xF0000, 0x110000)) if char not in used)
        first, *rest = self._render(turns, [self._marked(x, mark) for x in texts]).split(self._image_token)
        pieces = (first + "".join(map(str.__add__, images, rest))).split(mark)
        prompt, marked = "".join(pieces), set(accumulate(map(len, pieces[:-1])))
        has_bos = "bos_token" in self._named and prompt.startswith(self._named["bos_token"])
        encoding = self.tokenizer.encode(prompt, add_special_tokens=self._adds_bos and not has_bos)
        ids: list[int] = []
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_typed = index in self._spelt_out and not marked.isdisjoint(range(start + 1, end + 1))
            ids += self._spelt_out[index] if is_typed else [index]
        return ids

    def decode(self, tokens: Sequence[int], keep_markup: bool = True) -> str:
        kept = [token for token in tokens if keep_markup or token not in self._hidden]
        text = self.tokenizer.decode(kept, skip_special_tokens=False)
        return text if keep_markup else re.sub(self._answer_markup, "", text)

    def _marked(self, text: str, mark: str) -> str:
        """A token that `text` only begins could be ended by the next text."""
        tokens = set(self._structure.values())
        lengths = set(map(len, tokens))
        starts = [x.start() for x in re.finditer("|".join({re.escape(token[0]) for token in tokens}), text)]
        whole = {i for i in starts if any(text[i : i + n] in tokens for n in lengths)}
        begun = {i for i in starts[-max(lengths) :] if any(x.startswith(text[i:]) for x in tokens)}
        cuts = sorted(i + 1 for i in whole | begun)
        return mark.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def _render(self, turns: Sequence[Turn], texts: Sequence[str]) -> str:
        """With `texts` in place of the turns' own."""
        text = iter(texts)
        messages = [
            {
                "role": role,
                "content": [
                    {"type": "image"} if part is None else {"type": "text", "text": next(text)}
                    for part in parts
                ],
            }
            for role, parts in turns
        ]
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._named
            )
        except Exception as error:  # a template is a program
            raise ValueError(f"the chat template failed: {error}") from error
