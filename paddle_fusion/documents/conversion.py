"""Runs a conversion job: yields each page's output in order, without holding all pages in memory."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from paddle_fusion.core import checks
from paddle_fusion.documents.files import Document, Selection, StrPath, digest, page_ranges, selected
from paddle_fusion.documents.inputs import Input, assign_outputs, find_inputs
from paddle_fusion.documents.journal import Journal, written_whole
from paddle_fusion.documents.local import LocalReaders, Readers, Settings
from paddle_fusion.documents.page import Reading
from paddle_fusion.nn.packed import dtypes_named

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
SUFFIXES = {"markdown": ".md", "html": ".html", "text": ".txt", "json": ".json", "doctags": ".doctags"}
_BATCHES_AHEAD = 4  # how far later pages may run ahead of a slow one


@dataclass(frozen=True)
class Result:
    """One page or, with a `page` of None, a file that cannot be read or written.

    A document's output is its pages' `text`, joined. A page with an `error` is incomplete, and keeps
    what was read.
    """

    input: str
    page: int | None
    text: str = ""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    output: Path | None = None  # on a document's last page: the file that has now been written


def convert(
    paths: StrPath | Iterable[StrPath],
    *,
    to: str = "markdown",
    output: StrPath | None = None,
    pages: Selection = None,
    password: str | None = None,
    model: StrPath = DEFAULT_MODEL,
    weight_dtype: str | None = None,
    compute_dtype: str | None = None,
    batch_size: int = 8,
    max_new_tokens: int | None = None,
    ray: str | None = None,
    on_start: Callable[[int], object] | None = None,
) -> Iterator[Result]:
    """Reads files, folders or "-" with a model, as `paddle-fusion convert` does, while its results are taken.

    `on_start` is told how many results there will be.
    """
    checks.choice("to", to, tuple(SUFFIXES))
    checks.sizes(batch_size=batch_size, max_new_tokens=1 if max_new_tokens is None else max_new_tokens)
    names = [os.fspath(x) for x in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    settings = Settings(os.fspath(model), *dtypes_named(weight_dtype, compute_dtype), max_new_tokens)
    folder = None if output is None else Path(output).expanduser()
    return _Job(names, to, folder, page_ranges(pages), password, settings, batch_size, ray).run(on_start)


@dataclass
class _Slot:
    """A page's place in the output."""

    source: Input
    number: int | None
    is_last: bool
    reading: Reading | None = None


@dataclass
class _Job:
    paths: list[str]
    to: str
    output: Path | None
    ranges: list[range] | None
    password: str | None
    settings: Settings
    batch_size: int
    ray: str | None

    def run(self, on_start: Callable[[int], object] | None) -> Iterator[Result]:
        import paddle_fusion.documents.export  # noqa: F401 (now, if a package is missing)

        self._journal = Journal(self.paths, self.output, (self.to, self.ranges))
        with ExitStack() as self._stack:
            inputs = find_inputs(self.paths, self.ranges, self.password, self._stack)
            if self.output is not None:
                self.output.mkdir(parents=True, exist_ok=True)
                assign_outputs(inputs, self.output, SUFFIXES[self.to])
            if on_start:
                on_start(sum(x.pages or bool(x.error) for x in inputs))
            try:
                for _, slots in groupby(self._in_order(inputs), lambda slot: id(slot.source)):
                    yield from self._results(slots)
            except GeneratorExit:  # the caller has had enough
                if self.output is None:
                    self._journal.delete()
                raise
        self._journal.delete()

    @cached_property
    def _readers(self) -> Readers:
        if self.ray is None:
            return LocalReaders(self.settings, self.batch_size)
        from paddle_fusion.documents.cluster import ClusterReaders

        return self._stack.enter_context(closing(ClusterReaders(self.settings, self.ray)))

    def _in_order(self, inputs: list[Input]) -> Iterator[_Slot]:
        """Each page as soon as it and all before it are read."""
        queue: deque[_Slot] = deque()

        def is_full() -> bool:
            capacity = self._readers.capacity
            return len(self._readers) >= capacity or len(queue) >= _BATCHES_AHEAD * capacity

        def finished(must_wait: Callable[[], bool]) -> Iterator[_Slot]:
            while queue and (queue[0].reading or must_wait()):
                if queue[0].reading:
                    yield queue.popleft()
                else:
                    self._readers.advance()

        for source in inputs:
            for slot in self._started(source):
                queue.append(slot)
                yield from finished(is_full)
        yield from finished(lambda: True)

    def _started(self, source: Input) -> Iterator[_Slot]:
        """Its pages, each taken from the journal or handed to the readers."""
        with ExitStack() as stack:
            try:
                if source.error:
                    raise ValueError(source.error)
                file = stack.enter_context(source.open())
                state, content = _state(file), digest(file)
                document = Document(file, self.password)
                numbers = selected(self.ranges, len(document))
            except ValueError as error:
                yield _Slot(source, None, True, Reading(error=f"it cannot be read: {error}"))
                return
            for number in numbers:
                key = self._readers.identity, content, number
                slot = _Slot(source, number, number == numbers[-1], self._journal.load(key))
                if slot.reading is None:
                    try:
                        page = document.page(number)
                        if _state(file) != state:
                            raise ValueError("the file has changed meanwhile")
                    except ValueError as error:
                        slot.reading = Reading(error=f"it cannot be read: {error}")
                    else:
                        self._readers.submit(page, partial(self._keep, slot, key))
                        del page
                yield slot

    def _keep(self, slot: _Slot, key: object, reading: Reading) -> None:
        if self.output is not None:
            self._journal.save(key, reading)
        elif not self.password:  # a locked file's text goes only where it was sent
            with suppress(OSError):  # a job that writes no file needs no home to write in
                self._journal.save(key, reading)
        slot.reading = reading

    def _results(self, slots: Iterator[_Slot]) -> Iterator[Result]:
        """Of one document."""
        from paddle_fusion.documents.export import Exporter

        with ExitStack() as stack:
            exporter, file = None, None
            for slot in slots:
                source, reading = slot.source, slot.reading or Reading()
                if slot.number is None:
                    yield Result(source.name, None, error=reading.error)
                    return
                if exporter is None:
                    exporter = Exporter(
                        self.to, os.fsencode(Path(source.relative).stem).decode(errors="replace")
                    )
                    file = source.output and stack.enter_context(
                        written_whole(source.output, self._journal.folder)
                    )
                text = exporter.add(slot.number, reading) + (exporter.end() if slot.is_last else "")
                error, written = reading.error, source.output if slot.is_last else None
                if file:
                    file.write(text)
                if written:
                    try:
                        stack.close()
                    except OSError as cause:
                        error, written = f"{written} cannot be written: {cause.strerror}", None
                yield Result(source.name, slot.number, text, reading.warnings, error, written)


def _state(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
