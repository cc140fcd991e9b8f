"""The state of one request inside the engine, through prefill and decode."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.engine.draft import Drafter
from paddle_fusion.engine.ngrams import NGrams
from paddle_fusion.engine.prompt import CheckedPrompt
from paddle_fusion.engine.request import Generation, LibraryRequest, Request
from paddle_fusion.ops.sample import NO_TOKEN, Filters, seeded_draw


class Sequence:
    """Its tokens are the prompt's and then the generated ones, and are numbered together.

    A step may give it several tokens. The caller's `generation` gets them through `publish`.
    """

    def __init__(self, request: Request, prompt: CheckedPrompt, vocab_size: int, max_length: int) -> None:
        self.generation = Generation()
        self.answer = Generation()  # which may be ahead of `generation`
        self.is_streamed = False  # a stream publishes its tokens, one at a time
        self.drafter: Drafter | None = None
        self.prompt, self.prompt_length = prompt, len(prompt.ids)
        self.max_length = min(max_length, self.prompt_length + (request.max_new_tokens or max_length))
        self.filters = Filters(request.temperature, request.top_k, request.top_p, request.min_p).checked()
        self.penalty = float(request.repetition_penalty)
        self.as_library = isinstance(request, LibraryRequest)
        history = np.asarray(request.ids) if self.as_library else prompt.ids
        self.seen = set(history[history < vocab_size].tolist()) if self.penalty != 1 else set()
        self.prompt_logits: list[np.ndarray] | None = None  # a list asks for those of every token
        self.with_scores = request.with_scores
        self.ngrams = NGrams(request.no_repeat_ngram_size, history.tolist())
        self._stop_tokens = frozenset(request.stop_tokens)
        self._next_position = int(prompt.positions.max()) + 1
        self._seed = request.seed
        if self._seed is None and self.filters.temperature > 0:
            self._seed = paddle.randint(0, 2**31 - 1, [1], dtype="int64").item()

    def __len__(self) -> int:
        return self.prompt_length + len(self.answer.tokens)

    @property
    def is_over(self) -> bool:
        return bool(self.answer.finish or self.generation.finish)

    @property
    def widens_top_p(self) -> bool:
        """Whether its `top_p` is a share of more tokens than the kernel's, which follows `top_k`."""
        filters = self.filters
        return self.as_library and filters.temperature > 0 and filters.top_k > 1 and filters.top_p < 1

    def inputs(self, start: int, stop: int, first_embedding: int) -> tuple[list[int], Tensor | None]:
        """The ids of these tokens, with -1 - i for a step's embedding i, and their own embeddings."""
        decoded = slice(max(start - self.prompt_length, 0), max(stop - self.prompt_length, 0))
        if start >= self.prompt_length:
            return self.answer.tokens[decoded], None
        ids, embedded, embeddings, *_ = self.prompt
        before, own = int(embedded[:start].sum()), embedded[start:stop]
        marked = np.where(own, -first_embedding - own.cumsum(), ids[start:stop])
        rows = embeddings[before : before + int(own.sum())] if embeddings is not None and own.any() else None
        return marked.tolist() + self.answer.tokens[decoded], rows

    def positions(self, start: int, stop: int) -> list[list[int]]:
        """[tokens][axes]"""
        positions, offset = self.prompt.positions, self._next_position - self.prompt_length
        decoded = [[offset + i] * len(positions) for i in range(max(start, self.prompt_length), stop)]
        return decoded if start >= self.prompt_length else positions[:, start:stop].T.tolist() + decoded

    def types(self, start: int, stop: int) -> list[int]:
        own = self.prompt.types[start:stop].tolist()
        return own + [0] * (stop - start - len(own))

    def guesses(self, least_chance: float) -> list[int]:
        """The tokens that may come next. The last token of an answer is never fed, so it is not guessed."""
        return self.drafter.guesses(self.max_length - len(self) - 1, least_chance) if self.drafter else []

    def draw(self, ahead: int) -> float:
        """For the next token, or the one that many places after it."""
        return 0.0 if self._seed is None else seeded_draw(self._seed, len(self.answer.tokens) + ahead)

    def accept(self, token: int, score: float) -> None:
        answer = self.answer
        if token == NO_TOKEN:
            answer.error = f"the logits after token {len(self)} hold a NaN, or only -inf"
            answer.finish = "error"
            return
        if self.penalty != 1:
            self.seen.add(token)
        self.ngrams.add(token)
        if self.drafter:
            self.drafter.add(token)
        if self.with_scores:
            answer.scores.append(score)
        answer.tokens.append(token)
        if token in self._stop_tokens:
            answer.finish = "stop"
        elif len(self) >= self.max_length:
            answer.finish = "length"

    def publish(self) -> bool:
        """Gives `generation` one more token, and with the last one the finish. False if it has them all."""
        answer, generation = self.answer, self.generation
        finish = answer.finish  # first, since another thread may be in a step
        shown, known = len(generation.tokens), len(answer.tokens)
        if generation.finish or (shown == known and not finish):
            return False
        generation.scores += answer.scores[shown : shown + 1]
        generation.tokens += answer.tokens[shown : shown + 1]
        generation.steps = answer.steps
        if finish and shown + 1 >= known:
            generation.error, generation.finish = answer.error, finish
        return True
