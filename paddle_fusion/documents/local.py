"""Converts pages on this machine, batching several pages on one engine."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from paddle_fusion import models
from paddle_fusion.core.device import get_env_device
from paddle_fusion.core.dispatch import current_scope
from paddle_fusion.core.version import __version__
from paddle_fusion.documents.files import digest
from paddle_fusion.documents.loops import LoopDetector
from paddle_fusion.documents.page import Page, Reading
from paddle_fusion.documents.reading import Answer, PageReader, Question, Steps
from paddle_fusion.engine import Engine, Generation
from paddle_fusion.models.folder import model_folder
from paddle_fusion.native import loader

OnDone = Callable[[Reading], None]


@dataclass(frozen=True)
class Settings:
    model: str
    weight_dtype: str | None
    compute_dtype: str | None
    max_new_tokens: int | None


class Readers(Protocol):
    """What takes pages, and in time calls back with the reading of each."""

    @property
    def identity(self) -> str:
        """A digest of all that a reading depends on, besides its page."""

    @property
    def capacity(self) -> int:
        """How many pages it takes at once."""

    def __len__(self) -> int: ...

    def submit(self, page: Page, on_done: OnDone) -> None: ...

    def advance(self) -> None:
        """Does or awaits some of the work."""

    def close(self) -> None: ...


@dataclass
class _Job:
    steps: Steps[Reading]
    on_done: OnDone
    generation: Generation
    loops: LoopDetector
    seen: int = 0  # tokens that `loops` has had


class LocalReaders:
    def __init__(self, settings: Settings, batch_size: int) -> None:
        if reason := models.family_of(settings.model).cannot_convert:
            raise ValueError(reason)
        self._settings, self._batch_size = settings, batch_size
        self._jobs: list[_Job] = []
        self._finished = 0

    @cached_property
    def identity(self) -> str:
        settings, files = self._settings, []
        for path in sorted(model_folder(settings.model).iterdir()):
            if path.suffix in (".json", ".jinja", ".safetensors"):
                with path.open("rb") as file:
                    files.append((path.name, digest(file)))
        arithmetic = get_env_device(), current_scope()[0], loader.isa(), loader.matrix_units()
        options = settings.weight_dtype, settings.compute_dtype, settings.max_new_tokens
        return hashlib.sha256(repr((__version__, files, options, arithmetic)).encode()).hexdigest()

    @property
    def capacity(self) -> int:
        """It doubles, so that the first pages do not wait for a whole batch to be encoded."""
        return min(self._batch_size, 1 + self._finished)

    def __len__(self) -> int:
        return len(self._jobs)

    def submit(self, page: Page, on_done: OnDone) -> None:
        self._go_on(PageReader(self._model, self._settings.max_new_tokens).read(page), None, on_done)

    def advance(self) -> None:
        self._engine.step()
        for job in list(self._jobs):
            if answer := self._answer_of(job):
                self._jobs.remove(job)
                self._go_on(job.steps, answer, job.on_done)

    def close(self) -> None:
        self._jobs.clear()

    @cached_property
    def _model(self) -> models.VLM:
        settings = self._settings
        return models.load(
            settings.model, weight_dtype=settings.weight_dtype, compute_dtype=settings.compute_dtype
        )

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._model.spec, self._model.weights, batch_size=self._batch_size)

    def _answer_of(self, job: _Job) -> Answer | None:
        generation = job.generation
        while job.seen < len(generation.tokens) - (generation.finish == "stop"):
            job.seen += 1
            if (start := job.loops.add(generation.tokens[job.seen - 1])) is not None:
                self._engine.cancel(generation)
                return Answer(generation.tokens[:start], "loop")
        return Answer(generation.tokens, generation.finish) if generation.finish else None

    def _go_on(self, steps: Steps[Reading], answer: Answer | None, on_done: OnDone) -> None:
        try:
            question: Question = next(steps) if answer is None else steps.send(answer)
            generation = self._engine.submit(question.request)
        except StopIteration as end:
            reading = end.value
        except ValueError as error:  # its tiles do not fit the context, for one
            reading = Reading(error=f"it cannot be answered: {error}")
        else:
            self._jobs.append(
                _Job(steps, on_done, generation, LoopDetector(self._model.chat.tokenizer, question.page_text))
            )
            return
        self._finished += answer is not None
        on_done(reading)
