"""Incremental detokenisation, for streaming output."""

from __future__ import annotations

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """It never gives half a character, nor with `strips` white space at the start."""

    def __init__(self, tokenizer: Tokenizer, strips: bool) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream()
        self._held: list[int] = []  # the tokens whose text has not been given yet
        self._fed = 0  # how many of those the stream has had
        self._has_begun = not strips

    def add(self, token: int) -> str:
        # The stream holds back text that ends in U+FFFD, which may be half a character, and decodes it again
        # at each step. Steps that grow with what it holds keep a long run of them linear.
        self._held.append(token)
        if len(self._held) - self._fed <= self._fed // 8:
            return ""
        try:
            piece = self._stream.step(self._tokenizer, self._held[self._fed :])
        except Exception:  # with byte fallback, an invalid byte changes the text that came before it
            self._stream = DecodeStream()
            piece = self._stream.step(self._tokenizer, self._held)
        self._fed = len(self._held)
        return "" if piece is None else self._given(piece)

    def end(self) -> str:
        """What was held back."""
        return self._given(self._tokenizer.decode(self._held, skip_special_tokens=False))

    def _given(self, piece: str) -> str:
        piece = piece if self._has_begun else piece.lstrip()
        self._held, self._fed, self._has_begun = [], 0, self._has_begun or bool(piece)
        return piece
