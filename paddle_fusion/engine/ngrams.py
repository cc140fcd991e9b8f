"""Tracks the n-grams in a sequence, to implement `no_repeat_ngram_size`."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence


class NGrams:
    """A `size` of 0 bans nothing."""

    def __init__(self, size: int, tokens: Iterable[int]) -> None:
        self._size = size
        self._last: deque[int] = deque(maxlen=max(size - 1, 0))
        self._followers: dict[tuple[int, ...], set[int]] = {}
        for token in tokens if size else ():
            self.add(token)

    def add(self, token: int) -> None:
        if len(self._last) == self._size - 1:
            self._followers.setdefault(tuple(self._last), set()).add(token)
        self._last.append(token)

    def banned(self, guesses: Sequence[int] = ()) -> Collection[int]:
        """The tokens that may not come next, if `guesses` were added first."""
        if not (guesses and self._size):
            return self._followers.get(tuple(self._last), ())
        recent = NGrams(self._size, [*self._last, *guesses])
        return {*recent.banned(), *self._followers.get(tuple(recent._last), ())}
