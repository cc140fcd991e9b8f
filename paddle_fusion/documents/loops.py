"""Detects repetition loops in generated output, token by token.

The comparison ignores bounding boxes, and numbers that change by a constant step, as in "1/80", "1/81". Real
pages also repeat themselves, so a repetition is allowed while it is consistent with the page's layout or text
layer.
"""

from __future__ import annotations

import re
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from paddle_fusion.documents import doctags, text_layer
from paddle_fusion.documents.doctags import CELL, GRID, Box

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_RUN = 144  # tokens that repeat earlier ones
_THIRD_TIME = 16  # items of a long period that must have come a third time
_MAX_PERIOD = 1024
_MAX_DIGITS = 9  # a longer number is taken as several
_LOOK_EVERY = 8  # tokens, once a repetition has been let through
_COUNTS = {"hundred": 999, "thousand": 9999}
_NUMBER = -1  # the kind of every number
_ROW_HEIGHT, _CELL_WIDTH = 3, 5  # the least that can be read, in 500ths of the page


class LoopDetector:
    """An item is a token, or the tokens of one number. `page_text` is the text layer, if there is one.

    A `prompt` may ask for a repetition, so one is let through as often as the largest number in it.
    """

    def __init__(self, tokenizer: Tokenizer, page_text: str = "", prompt: str = "") -> None:
        self._tokenizer, self._page_words = tokenizer, text_layer.words(page_text)
        self._tokens: list[int] = []
        self._starts: list[int] = []  # of the items, among the tokens
        self._digits, self._digits_start, self._recent = "", 0, ""
        self._next_look = 0
        # By period, from 1: the kind and value of the item that far back, and how many items have matched.
        self._kinds, self._values = np.full(_MAX_PERIOD, -2), np.zeros(2 * _MAX_PERIOD, "int64")
        self._runs, periods = np.zeros(_MAX_PERIOD, "int64"), np.arange(1, _MAX_PERIOD + 1)
        numbers = re.findall(r"[0-9]{1,9}|hundred|thousand", prompt.lower().replace(",", ""))
        asked = max((_COUNTS.get(x) or int(x) for x in numbers), default=0)
        self._least_runs = np.maximum(periods + np.minimum(periods, _THIRD_TIME), asked * periods)

    def add(self, token: int) -> int | None:
        """None, or if this token shows a loop, how many tokens came before the repetition."""
        text, place = self._tokenizer.id_to_token(token) or "", len(self._tokens)
        self._tokens.append(token)
        is_digits = text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS
        if self._digits and not (is_digits and len(self._digits + text) <= _MAX_DIGITS):
            self._add_item(
                self._digits_start, _NUMBER, 0 if self._recent.endswith("loc_") else int(self._digits)
            )
            self._digits = self._recent = ""
        if is_digits:
            self._digits_start = self._digits_start if self._digits else place
            self._digits += text
        else:
            self._recent = (self._recent + text)[-4:]
            self._add_item(place, token, 0)
        if len(self._tokens) < self._next_look or not self._starts:
            return None
        run = int((self._runs * (self._runs >= self._least_runs)).max())
        if not run or len(self._tokens) - (start := self._starts[-run]) < _RUN:
            return None
        self._next_look = len(self._tokens) + _LOOK_EVERY
        return None if self._is_on_the_page(start) else start

    def _add_item(self, start: int, kind: int, value: int) -> None:
        before, before_that = self._values[:_MAX_PERIOD], self._values[1::2]
        matches = (self._kinds == kind) & ((value == before) | (value - before == before - before_that))
        self._runs = (self._runs + 1) * matches
        self._kinds[1:], self._values[1:] = self._kinds[:-1], self._values[:-1]
        self._kinds[0], self._values[0] = kind, value
        self._starts.append(start)

    def _is_on_the_page(self, start: int) -> bool:
        answer = self._tokenizer.decode(self._tokens, skip_special_tokens=False)
        run = self._tokenizer.decode(self._tokens[max(start, len(self._tokens) - _MAX_PERIOD) :], False)
        repeated, said = (text_layer.words(doctags.plain_text(text)) for text in (run, answer))
        # PaddleOCR-VL writes a table's cells with no tag around them.
        if answer.rfind("<otsl>") >= answer.rfind("</otsl>") and re.search(CELL, run):
            overused = sum(0 < 4 * self._page_words[word] < said[word] for word in repeated)
            return 2 * overused <= len(repeated) and _fits_its_box(answer.rpartition("<otsl>")[2])
        if boxes := doctags.boxes(run)[-12:]:
            return len(set(boxes)) == len(boxes) and _lie_apart(boxes)
        return 2 * sum(max(said[word], 1) <= self._page_words[word] for word in repeated) > len(repeated)


def _fits_its_box(table: str) -> bool:
    left, top, right, bottom = [*doctags.boxes(table), (0, 0, GRID, GRID)][0]
    rows = table.split("<nl>")
    cells = len(re.findall(CELL, rows[-1]))
    if len(rows) > 1 and cells > 2 * len(re.findall(CELL, rows[0])):
        return False
    return (len(rows) - 1) * _ROW_HEIGHT <= bottom - top and cells * _CELL_WIDTH <= right - left


def _lie_apart(boxes: list[Box]) -> bool:
    """Whether all are on the page, and none covers half of another."""

    def area(left: int, top: int, right: int, bottom: int) -> int:
        return max(right - left, 0) * max(bottom - top, 0)

    return all(area(*box) > 0 and max(box) <= GRID for box in boxes) and all(
        2 * area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])) <= min(area(*a), area(*b))
        for a, b in combinations(boxes, 2)
    )
