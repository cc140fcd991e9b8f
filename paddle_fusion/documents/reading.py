"""Converts one page: rotates it upright, splits it if it is long, checks the result, and retries.

The steps are generators, which yield a `Question` (an engine request) and are sent its `Answer`. Many pages
can therefore share one engine, while each page's result depends on that page alone.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from PIL import Image

from paddle_fusion.documents import doctags, ink, text_layer
from paddle_fusion.documents.doctags import GRID, Box
from paddle_fusion.documents.orientation import likely_turns
from paddle_fusion.documents.page import Page, Reading
from paddle_fusion.engine import Request
from paddle_fusion.models import VLM

T = TypeVar("T")

# How far to go with a page that fails. Sampling may miss the token that led into a loop. Halves give larger
# print, and shorter answers.
_ONCE, _SAMPLING, _HALVES = range(3)
_RETRY: dict[str, Any] = {"temperature": 0.5, "top_k": 20, "seed": 0, "repetition_penalty": 1.05}
_NEARLY = 0.8  # of the best score
_FAILURES = {"loop": "the model fell into a loop", "length": "the answer was cut at its limit"}


class Question(NamedTuple):
    request: Request
    page_text: str = ""


class Answer(NamedTuple):
    tokens: list[int]  # without a loop's repetitions
    finish: str  # as a generation's, or "loop"


Steps: TypeAlias = Generator[Question, Answer, T]


class _Attempt(NamedTuple):
    doctags: str
    failure: str | None

    def score(self, layer: str) -> float:
        """With no text layer, nonsense is known by its few different words."""
        text = doctags.plain_text(self.doctags)
        return text_layer.f1(layer, text) if layer.strip() else len(text_layer.words(text))


def _best(attempts: list[_Attempt], layer: str) -> int:
    """Its index. One that came to its end is preferred, unless it has much less than another."""
    scores = [attempt.score(layer) for attempt in attempts]
    close = [i for i, score in enumerate(scores) if score >= _NEARLY * max(scores)]
    return max(close, key=lambda i: (not attempts[i].failure, scores[i]))


class PageReader:
    def __init__(self, model: VLM, max_new_tokens: int | None) -> None:
        self._model, self._prompt = model, model.document_prompt
        # Greedy whatever the checkpoint says, so that a page has one reading.
        self._options: dict[str, Any] = {"temperature": 0.0}
        if max_new_tokens is not None:
            self._options["max_new_tokens"] = max_new_tokens

    def read(self, page: Page) -> Steps[Reading]:
        image, text = page.image, "" if page.turn is None else page.text
        reading = Reading("", image.size, [x for x in page.warnings if x != page.flaw], page.flaw)
        if page.is_blank:
            return reading
        turn, found = (page.turn, None) if page.turn is not None else (yield from self._turn_of_scan(image))
        image = image.rotate(turn, expand=True) if turn else image
        found = found or (yield from self._in_pieces(image, text, ink.piece_count(image.size), _HALVES))
        reading.doctags, reading.size = found.doctags, image.size
        reading.warnings += text_layer.differences(page.text, found.doctags)
        if failure := found.failure or text_layer.omission(page.text, found.doctags):
            reading.error = f"it is incomplete: {failure}"
        return reading

    def _turn_of_scan(self, image: Image.Image) -> Steps[tuple[int, _Attempt | None]]:
        """And its reading, if that is whole. Upside down, the model mostly falls into a loop.

        A page that looks upright and reads so is taken as it is. Any other is read each way.
        """
        attempts: dict[int, _Attempt] = {}
        for turn in likely_turns(image):
            turned = image.rotate(turn, expand=True)
            attempts[turn] = yield from self._in_pieces(turned, "", ink.piece_count(turned.size), _ONCE)
            if list(attempts) == [0] and not attempts[0].failure:
                break
        best = list(attempts)[_best(list(attempts.values()), "")]
        return (next(iter(attempts)), None) if attempts[best].failure else (best, attempts[best])

    def _in_pieces(self, image: Image.Image, text: str, count: int, effort: int) -> Steps[_Attempt]:
        if count == 1:
            return (yield from self._with_retries(image, text, effort, is_whole=True))
        found, failure = "", None
        for box in ink.pieces(image, count):
            marks = ink.marks_on(piece := image.crop(box))
            if marks is ink.Marks.FAINT:
                failure = failure or f"in one part, {ink.TOO_FAINT}"
            elif marks is ink.Marks.CLEAR:
                own = yield from self._with_retries(piece, text, effort, is_whole=False)
                found, failure = found + _placed(own.doctags, box, image.size), failure or own.failure
        return _Attempt(found, failure)

    def _with_retries(self, image: Image.Image, text: str, effort: int, is_whole: bool) -> Steps[_Attempt]:
        model = self._model
        request = model.request(model.fitted(image), self._prompt, draft=model.draft(text), **self._options)
        attempts = [(yield from self._attempt(request, text))]
        if effort >= _SAMPLING and attempts[0].failure == _FAILURES["loop"]:
            attempts.append((yield from self._attempt(replace(request, **_RETRY), text)))
        lacks_text = is_whole and text_layer.missing_share(text, attempts[-1].doctags)
        if effort >= _HALVES and (attempts[-1].failure or lacks_text):
            attempts.append((yield from self._in_pieces(image, text, 2, _SAMPLING)))
        return attempts[_best(attempts, text)]

    def _attempt(self, request: Request, text: str) -> Steps[_Attempt]:
        answer = yield Question(request, text)
        failure = None if answer.finish == "stop" else _FAILURES.get(answer.finish, "the model gave a NaN")
        return _Attempt(doctags.mended(self._model.decode(answer.tokens), text), failure)


def _placed(found: str, piece: Box, size: tuple[int, int]) -> str:
    """With boxes on the whole page, in place of those on a piece of it."""

    def on_the_page(box: Box) -> Box:
        a, b, c, d = (
            (piece[i % 2] * GRID + x * (piece[i % 2 + 2] - piece[i % 2])) // size[i % 2]
            for i, x in enumerate(box)
        )
        return a, b, max(c, a + 1), max(d, b + 1)

    return doctags.with_boxes(found, on_the_page)
