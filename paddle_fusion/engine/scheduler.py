"""Which sequences take part in the next step, and with how many tokens."""

from __future__ import annotations

from collections import deque

from paddle_fusion.engine.sequence import Sequence
from paddle_fusion.nn.paged_cache import PagedKVCache


class Scheduler:
    """Sequences enter in the order in which they came, and take pages of the KV cache as they grow.

    None is ever evicted, since computing it again would round differently. Instead a sequence waits for a
    page if taking it could starve a running one: each must be able to reach its limit with the pages that
    those before it will free. That is the banker's algorithm.
    """

    def __init__(self, cache: PagedKVCache, batch_size: int, chunk_size: int) -> None:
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
        pending = (self._pending(seq) for seq in self._running)
        return not self._waiting and sum(count for count in pending if count > 1) < self._chunk_size

    def next_step(self) -> dict[Sequence, int]:
        """A token of each sequence that is decoding, and up to a chunk of prefill tokens in all.

        A prompt is cut only at multiples of the chunk size, so that its bits do not depend on its batch.
        """
        self._admit()
        counts, budget = {}, self._chunk_size
        for seq in self._running:
            count = min(self._pending(seq), self._chunk_size)
            if count == 1:
                if self._grant(seq, len(seq), self._running):
                    counts[seq] = 1
            elif count <= budget and self._grant(seq, len(seq), self._running):
                counts[seq] = count
                budget -= count
        return counts

    def remove_finished(self) -> None:
        for seq in self._running:
            if seq.generation.finish:
                self._cache.release(seq)
        self._running = [seq for seq in self._running if not seq.generation.finish]
        while self._waiting and self._waiting[0].generation.finish:
            self._cache.release(self._waiting.popleft())  # it has pages if memory ran out as it entered

    def _pending(self, seq: Sequence) -> int:
        return len(seq) - self._cache.length(seq)

    def _admit(self) -> None:
        while self._waiting:
            seq = self._waiting[0]
            if not seq.generation.finish:
                seqs = [*self._running, seq]
                if len(seqs) > self._batch_size or not self._grant(seq, len(seq), seqs):
                    return
                self._running = seqs
            self._waiting.popleft()

    def _grant(self, seq: Sequence, length: int, seqs: list[Sequence]) -> bool:
        """Gives `seq` the pages for `length`, if all of `seqs` can still finish in turn."""
        cache = self._cache
        if (more := cache.pages_for(length) - cache.pages_held(seq)) <= 0:
            return True
        free = cache.free_pages - more
        for other in seqs:
            held = cache.pages_held(other) + more * (other is seq)
            if cache.pages_for(other.max_length - 1) - held > free:  # the last token is never stored
                return False
            free += held
        cache.reserve({seq: length})
        return True
