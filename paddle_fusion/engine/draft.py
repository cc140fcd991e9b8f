"""Proposes draft tokens for speculative decoding, by n-gram lookup in `Request.draft` and in the output.

A cursor tracks the current match in each of the two sources. Every generated token is compared with what both
cursors would have proposed, so the acceptance rate is learnt online, without verifying any wrong drafts.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_MATCH = 2  # tokens of the answer's end that are looked up
_MAX_GUESSES = 15
# The chance that a guess is right after a run of 0, 1, ... matching tokens, until the answer shows its own.
_PRIORS = (0.1, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9)
_PRIOR_WEIGHT = 2  # as of so many guesses
_LONG_RUN = 4
_NEAR, _NEAR_BONUS = 8, 2  # a match within so many tokens after the anchor counts as so many tokens longer


class _Cursor(NamedTuple):
    place: int  # of the token that it guesses
    run: int  # how many tokens before it match the answer's end
    anchor: int  # where its last long run ended


class _Text:
    """Tokens, with the places that follow each short run of them."""

    def __init__(self, tokens: Sequence[int], is_draft: bool) -> None:
        self.tokens: list[int] = []
        self.is_draft = is_draft
        self._places: dict[tuple[int, ...], list[int]] = {}
        self._tries: Counter[tuple[int, ...]] = Counter()
        self._hits: Counter[tuple[int, ...]] = Counter()
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        place = len(self.tokens)
        for length in range(1, min(_LONGEST_MATCH, place) + 1):
            self._places.setdefault(tuple(self.tokens[-length:]), []).append(place)
        self.tokens.append(token)

    def guess(self, cursor: _Cursor, last: int) -> tuple[float, int]:
        """The chance of the cursor's token, and that token."""
        if cursor.place >= len(self.tokens):
            return 0.0, 0
        chance = _PRIORS[cursor.run]
        for case in self._cases(cursor, last):
            chance = (self._hits[case] + _PRIOR_WEIGHT * chance) / (self._tries[case] + _PRIOR_WEIGHT)
        return chance, self.tokens[cursor.place]

    def score(self, cursor: _Cursor, last: int, token: int) -> None:
        if cursor.place < len(self.tokens):
            for case in self._cases(cursor, last):
                self._tries[case] += 1
                self._hits[case] += self.tokens[cursor.place] == token

    def _cases(self, cursor: _Cursor, last: int) -> tuple[tuple[int, ...], ...]:
        """What the chance is learnt for: the run, and with it the token before the guess, and the guess."""
        return (cursor.run,), (cursor.run, 0, last), (cursor.run, 1, self.tokens[cursor.place])

    def moved(self, cursor: _Cursor, recent: tuple[int, ...]) -> _Cursor:
        """The cursor after one more token, the last of `recent`.

        After a miss it goes to a match: in the answer the latest, and in the draft the next after the anchor.
        With none, it steps over a token of the answer, as over another number, or waits at the draft's anchor
        for the markup to end.
        """
        place, run, anchor = cursor
        if place < len(self.tokens) and self.tokens[place] == recent[-1]:
            run = min(run + 1, len(_PRIORS) - 1)
            return _Cursor(place + 1, run, place + 1 if run >= _LONG_RUN else anchor)
        for length in range(len(recent), 0, -1):
            if places := self._places.get(recent[-length:]):
                if not self.is_draft:
                    return _Cursor(places[-1], length, anchor)
                found = places[bisect_left(places, anchor) % len(places)]
                return _Cursor(found, length + _NEAR_BONUS * (0 <= found - anchor < _NEAR), anchor)
        return _Cursor(anchor if self.is_draft else place + 1, 0, anchor)


class Drafter:
    def __init__(self, draft: Sequence[int]) -> None:
        self._answer = _Text((), is_draft=False)
        self._texts = [self._answer, *[_Text(draft, is_draft=True)] * bool(draft)]
        self._cursors = [_Cursor(0, 0, 0)] * len(self._texts)
        self._recent: tuple[int, ...] = (-1,)

    def add(self, token: int) -> None:
        """The answer's next token."""
        for text, cursor in zip(self._texts, self._cursors, strict=True):
            text.score(cursor, self._recent[-1], token)
        self._cursors, self._recent = self._after(self._cursors, self._recent, token)
        self._answer.append(token)

    def guesses(self, limit: int, least_chance: float) -> list[int]:
        """At most `limit` tokens, as long as the chance that all are right is at least `least_chance`."""
        cursors, recent, chance = self._cursors, self._recent, 1.0
        found: list[int] = []
        while len(found) < min(limit, _MAX_GUESSES):
            best, token = max(
                [text.guess(x, recent[-1]) for text, x in zip(self._texts, cursors, strict=True)]
            )
            if (chance := chance * best) < least_chance:
                break
            found.append(token)
            cursors, recent = self._after(cursors, recent, token)
        return found

    def _after(
        self, cursors: list[_Cursor], recent: tuple[int, ...], token: int
    ) -> tuple[list[_Cursor], tuple[int, ...]]:
        recent = (*recent[1 - _LONGEST_MATCH :], token)
        return [text.moved(x, recent) for text, x in zip(self._texts, cursors, strict=True)], recent
