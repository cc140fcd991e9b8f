"""Detokenises a generation incrementally into a completion's text, and ends it at a stop string."""

from __future__ import annotations

from typing import NamedTuple

from paddle_fusion.engine import Generation
from paddle_fusion.models import VLM
from paddle_fusion.models.text_stream import TextStream
from paddle_fusion.server.protocol import ChatRequest


class Piece(NamedTuple):
    text: str
    finish: str | None  # "stop" or "length", in the last
    prompt_tokens: int
    completion_tokens: int


class Answer:
    """It takes one token at a time, so that nothing depends on how many a step gave."""

    def __init__(self, model: VLM, request: ChatRequest, prompt_tokens: int) -> None:
        self._stream, self._prompt_tokens = (
            TextStream(model.chat.tokenizer, model.strips_answers),
            prompt_tokens,
        )
        self._skipped = model.chat.special_tokens if request.skip_special_tokens else frozenset()
        self._stops, self._keeps_stop = request.stop, request.include_stop_str_in_output
        self._unsent, self._tokens = "", 0
        self.finish: str | None = None

    def read(self, generation: Generation) -> None:
        tokens = generation.tokens
        while self._tokens < len(tokens) and not self.finish:
            token, self._tokens = tokens[self._tokens], self._tokens + 1
            is_stop_token = generation.finish == "stop" and self._tokens == len(tokens)
            if not is_stop_token and token not in self._skipped:
                self._add(self._stream.add(token))
        if generation.finish and not self.finish:
            self._add(self._stream.end())
            self.finish = self.finish or generation.finish

    def take(self) -> Piece:
        """The text since the last piece, but for an end that may turn out to begin a stop string."""
        unsent, longest = self._unsent, 0 if self.finish else max(map(len, self._stops), default=0)
        starts = range(max(len(unsent) - longest, 0), len(unsent))
        held = next((i for i in starts if any(x.startswith(unsent[i:]) for x in self._stops)), len(unsent))
        self._unsent = unsent[held:]
        return Piece(unsent[:held], self.finish, self._prompt_tokens, self._tokens)

    def _add(self, text: str) -> None:
        known, self._unsent = len(self._unsent), self._unsent + text
        places = ((self._unsent.find(x, max(known - len(x), 0)), len(x)) for x in self._stops)
        if found := [(start + length, start) for start, length in places if start >= 0]:
            end, start = min(found)
            self._unsent, self.finish = self._unsent[: end if self._keeps_stop else start], "stop"
