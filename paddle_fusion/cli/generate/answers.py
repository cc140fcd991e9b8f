"""Prints answers in input order, although the engine generates them concurrently."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from typing import NamedTuple

from paddle_fusion.cli.console import Console
from paddle_fusion.documents.loops import LoopDetector
from paddle_fusion.engine import Generation, Request
from paddle_fusion.models import VLM
from paddle_fusion.models.text_stream import TextStream


class Place(NamedTuple):
    input: str
    number: int | None  # from 1; None for a file that is one image

    def __str__(self) -> str:
        return self.input if self.number is None else f"{self.input}, page {self.number}"


@dataclass
class _Answer:
    page: Place
    prompt_tokens: int
    tiles: int
    limit: int | None
    stream: TextStream
    loops: LoopDetector
    has_looped: bool = False
    fed: int = 0  # how many tokens the stream has had
    unwritten: str = ""
    tokens: int = 0
    finish: str | None = None
    error: str | None = None
    first_token_s: float = 0.0
    total_s: float = 0.0

    def read(self, generation: Generation) -> None:
        """Adds the new text, without the stop token."""
        new = generation.tokens[self.fed : len(generation.tokens) - (generation.finish == "stop")]
        self.fed += len(new)
        self.unwritten += "".join(map(self.stream.add, new)) + (
            self.stream.end() if generation.finish else ""
        )


class Answers:
    """Keeps an answer only until it is printed. Times are counted from when this was made."""

    def __init__(self, model: VLM, prompt: str, console: Console, as_json: bool) -> None:
        self._model, self._prompt, self._console, self._as_json = model, prompt, console, as_json
        self._waiting: dict[int, _Answer] = {}
        self._turn = 0
        self._start = time.perf_counter()

    def expect(self, page: Place, request: Request, tiles: int, page_text: str = "") -> None:
        """Announces the next request."""
        tokenizer = self._model.chat.tokenizer
        loops = LoopDetector(tokenizer, page_text, self._prompt)
        stream = TextStream(tokenizer, self._model.strips_answers)
        answer = _Answer(page, len(request.ids), tiles, request.max_new_tokens, stream, loops)
        self._waiting[self._turn + len(self._waiting)] = answer

    def add(self, index: int, generation: Generation) -> bool:
        """Takes what the engine yields. True if the answer is in a loop, and should be cancelled."""
        answer, seconds = self._waiting[index], time.perf_counter() - self._start
        answer.first_token_s, answer.total_s = answer.first_token_s or seconds, seconds
        answer.tokens = len(generation.tokens)
        answer.finish, answer.error = "loop" if answer.has_looped else generation.finish, generation.error
        if not answer.finish:
            answer.has_looped = answer.loops.add(generation.tokens[-1]) is not None
        answer.read(generation)
        if answer.finish:
            self._console.pages_done += 1
            self._console.refresh()
        while current := self._waiting.get(self._turn):
            if not self._as_json:
                self._console.write(current.unwritten)
                current.unwritten = ""
            if not current.finish:
                break
            self._end(self._waiting.pop(self._turn))
            self._turn += 1
        return answer.has_looped

    def _end(self, answer: _Answer) -> None:
        if not self._as_json:
            self._console.write("\n")
        elif answer.finish != "error":
            self._console.write(json.dumps(_record(answer)) + "\n")
        if answer.finish == "error":
            self._console.error(f"{answer.page}: {answer.error}")
        elif answer.finish == "loop":
            self._console.error(f"{answer.page}: the answer was stopped in a loop, at {answer.tokens} tokens")
        elif answer.finish == "length":
            cut = f"{answer.page}: the answer was cut at {answer.tokens} token(s), the limit of"
            if answer.tokens == answer.limit:
                self._console.note(f"warning: {cut} --max-new-tokens")
            else:
                self._console.error(f"{cut} the model's context")


def _record(answer: _Answer) -> dict[str, object]:
    return {
        "input": answer.page.input,
        "page": answer.page.number,
        "text": answer.unwritten,
        "tokens": answer.tokens,
        "finish": answer.finish,
        "prompt_tokens": answer.prompt_tokens,
        "tiles": answer.tiles,
        "first_token_s": round(answer.first_token_s, 6),
        "total_s": round(answer.total_s, 6),
    }
