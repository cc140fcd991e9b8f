"""Which rows take part in the next step, and with how many tokens."""

from __future__ import annotations

from collections import deque

from paddle_fusion.engine.row import Row
from paddle_fusion.nn.paged_cache import PagedKVCache


class Scheduler:
    """Rows enter in the order in which they came, and take pages as they grow.

    No row is ever evicted, since computing it again would round differently. Instead a row waits for a page
    unless every running row could then still reach its limit, each with the pages of those before it: the
    banker's algorithm.
    """

    def __init__(self, cache: PagedKVCache, batch_size: int, chunk_size: int) -> None:
        self._cache, self._batch_size, self._chunk_size = cache, batch_size, chunk_size
        self._waiting: deque[Row] = deque()
        self._running: list[Row] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def has_room(self) -> bool:
        """Whether the next step could use one more row."""
        if len(self) >= self._batch_size:
            return False
        self._admit()
        pending = (self._pending(row) for row in self._running)
        return not self._waiting and sum(count for count in pending if count > 1) < self._chunk_size

    def next_step(self) -> dict[Row, int]:
        """Every row that is answering, and up to a chunk of prompt tokens in all.

        A prompt is cut only at multiples of the chunk size, so that its bits do not depend on its batch.
        """
        self._admit()
        counts, budget = {}, self._chunk_size
        for row in self._running:
            count = min(self._pending(row), self._chunk_size)
            if count == 1:
                if self._grant(row, len(row), self._running):
                    counts[row] = 1
            elif count <= budget and self._grant(row, len(row), self._running):
                counts[row] = count
                budget -= count
        return counts

    def remove_finished(self) -> None:
        for row in self._running:
            if row.generation.finish:
                self._cache.release(row)
        self._running = [row for row in self._running if not row.generation.finish]
        while self._waiting and self._waiting[0].generation.finish:
            self._cache.release(self._waiting.popleft())  # it has pages if memory ran out as it entered

    def _pending(self, row: Row) -> int:
        return len(row) - self._cache.length(row)

    def _admit(self) -> None:
        while self._waiting:
            row = self._waiting[0]
            if not row.generation.finish:
                rows = [*self._running, row]
                if len(rows) > self._batch_size or not self._grant(row, len(row), rows):
                    return
                self._running = rows
            self._waiting.popleft()

    def _grant(self, row: Row, length: int, rows: list[Row]) -> bool:
        """Gives `row` the pages for `length`, if all of `rows` can still finish in turn."""
        cache = self._cache
        if (more := cache.pages_for(length) - cache.pages_held(row)) <= 0:
            return True
        free = cache.free_pages - more
        for other in rows:
            held = cache.pages_held(other) + more * (other is row)
            if cache.pages_for(other.max_length - 1) - held > free:  # the last token is never stored
                return False
            free += held
        cache.reserve({row: length})
        return True
