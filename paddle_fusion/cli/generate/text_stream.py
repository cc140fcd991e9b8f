"""The text of an answer, piece by piece as its tokens come."""

from __future__ import annotations

from paddle_fusion.engine import Generation
from paddle_fusion.models.chat import Chat


class TextStream:
    """Leaves out white space at the start, the stop token, and a character whose last token never came."""

    def __init__(self, chat: Chat, keep_markup: bool = True) -> None:
        self._chat, self._keep_markup = chat, keep_markup
        # Tokens before `_end` are read. Those from `_start` are decoded again, as context for the next.
        self._start = self._end = 0
        self._has_begun = False

    def read(self, generation: Generation) -> str:
        """What is new since the last call."""
        end = len(generation.tokens) - (generation.finish == "stop")
        known, text = (
            self._chat.decode(generation.tokens[self._start : stop], self._keep_markup)
            for stop in (self._end, end)
        )
        # A character may span several tokens; until its last, it decodes as U+FFFD.
        if not generation.finish and (text == known or text.endswith("\ufffd")):
            return ""
        self._start, self._end = self._end, end
        new = text[len(known) :].rstrip("\ufffd")
        new = new if self._has_begun else new.lstrip()
        self._has_begun = self._has_begun or bool(new)
        return new
