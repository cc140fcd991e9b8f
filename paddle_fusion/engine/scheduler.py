"""The scheduler: chooses the sequences and tokens of the next forward pass."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from paddle_fusion.engine.sequence import Sequence
from paddle_fusion.nn.paged_cache import PagedKVCache

# What one more token adds to the time of a step of one token, which is mostly spent reading the weights. It
# was 0.1 with AVX-512 and up to 0.3 with AVX2. In a mixture it also reads experts of its own.
_TOKEN_COST, _MIXTURE_TOKEN_COST = 0.25, 0.6


class Work(NamedTuple):
    """A sequence's tokens from `start` up to `stop`, and after them the guesses to check."""

    start: int
    stop: int
    guesses: list[int]


class Scheduler:
    """Sequences enter in the order in which they came, and take blocks of the KV cache as they grow.

    When the cache is full, the newest is preempted: it gives its blocks back and waits. Its tokens are then
    computed again just as they were at first, the prompt in chunks and the answer one by one, so no bit
    changes.
    """

    def __init__(self, cache: PagedKVCache, batch_size: int, chunk_size: int, has_experts: bool) -> None:
        self._token_cost = _MIXTURE_TOKEN_COST if has_experts else _TOKEN_COST
        self._cache, self._batch_size, self._chunk_size = cache, batch_size, chunk_size
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, seq: Sequence) -> None:
        self._waiting.append(seq)

    def has_room(self) -> bool:
        """Whether the next step could use one more sequence."""
        if len(self) >= self._batch_size:
            return False
        self._admit()
        pending = (len(seq) - self._cache.length(seq) for seq in self._running)
        return not self._waiting and sum(count for count in pending if count > 1) < self._chunk_size

    def next_step(self, with_guesses: bool) -> dict[Sequence, Work]:
        """A token of each sequence that is decoding, and up to a chunk of prefill tokens in all.

        A prompt is cut only at multiples of the chunk size, so that its bits do not depend on its batch.
        """
        self._grow()
        self._admit()
        batch, budget = {}, self._chunk_size
        for seq in self._running:
            start = self._cache.length(seq)
            stop = min(len(seq), start + self._chunk_size)
            if stop - start <= max(budget, 1):
                batch[seq] = Work(start, stop, [])
                budget -= stop - start if stop - start > 1 else 0
        if with_guesses:
            self._add_guesses(batch)
        return batch

    def release_unused(self) -> None:
        """Frees the blocks of finished sequences, and of wrong guesses."""
        for seq in self._running:
            if seq.is_over:
                self._cache.release(seq)
            elif self._cache.length(seq) >= len(seq):
                self._cache.truncate(seq, len(seq) - 1)
        self._running = [seq for seq in self._running if not seq.is_over]
        while self._waiting and self._waiting[0].is_over:
            self._cache.release(self._waiting.popleft())  # it has blocks if memory ran out as it entered

    def _missing_blocks(self, seq: Sequence, length: int) -> int:
        return self._cache.pages_for(length) - self._cache.pages_held(seq)

    def _grow(self) -> None:
        """Gives each running sequence room for its tokens. The oldest always fits, so all finish in turn."""
        for seq in list(self._running):
            while (missing := self._missing_blocks(seq, len(seq))) > 0 and seq in self._running:
                if missing <= self._cache.free_pages:
                    self._cache.reserve({seq: len(seq)})
                else:
                    self._cache.release(self._running[-1])
                    self._waiting.appendleft(self._running.pop())

    def _admit(self) -> None:
        """A spare block for each that can still grow keeps a sequence from being preempted as it enters."""
        while self._waiting:
            seq = self._waiting[0]
            if not seq.is_over:
                if len(self._running) >= self._batch_size:
                    return
                spare = sum(self._missing_blocks(x, x.max_length - 1) > 0 for x in self._running)
                if self._missing_blocks(seq, len(seq)) + spare > self._cache.free_pages:
                    return
                self._cache.reserve({seq: len(seq)})
                self._running.append(seq)
            self._waiting.popleft()

    def _add_guesses(self, batch: dict[Sequence, Work]) -> None:
        """A guess costs the time of a token, and if it is right saves its sequence's share of a step.

        So it must be likelier in a fuller batch. It takes only blocks that are free.
        """
        cache, cost = self._cache, self._token_cost
        least_chance = cost * len(batch) / (1 + cost * (len(batch) - 1))
        for seq, work in batch.items():
            if seq.prompt_length < work.stop == len(seq) and (guesses := seq.guesses(least_chance)):
                room = (cache.pages_held(seq) + cache.free_pages) * cache.page_size - work.stop
                work.guesses.extend(guesses[:room])
                cache.reserve({seq: work.stop + len(work.guesses)})
